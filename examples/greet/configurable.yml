- insert:
    - id: greet
      name: ./configurable.py
      config:
        greeting: Ahoy
