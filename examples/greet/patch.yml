- insert:
    - id: greet
      name: ./greet.py
