# Installing a package loads nothing. This row does.
- insert:
    - id: word-count
      name: word-count
