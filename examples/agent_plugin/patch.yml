- insert:
    - id: plugin-tools
      name: snaffle.plugins.plugin_tools
