- insert:
    - id: weather
      name: ./weather.py
