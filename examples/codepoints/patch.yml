- insert:
    - id: codepoints
      name: ./codepoints.py
