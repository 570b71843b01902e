- insert:
    - id: lookups
      name: benchmarks.agents.plugin
