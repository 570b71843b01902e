- insert:
    - id: greeter
      name: ./greeter.py
      config: {name: Ada}
