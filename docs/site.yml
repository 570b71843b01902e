# Zensical's config for the manual. `make docs` runs build_site.py, which adds the API reference to it.
site_name: Snaffle
use_directory_urls: false

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight: {default_lang: python}
  - pymdownx.superfences
  - tables
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../../src]
          options:
            docstring_style: null
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_labels: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Home: index.md
  - Tutorials: [tutorials.md, 中文教程: tutorials.zh.md, migrating.md]
  - Guides:
      - Embed it: [embedding.md, programs.md, pausing.md, budgets.md]
      - Swap a service: [swapping.md, middleware.md]
      - Property-test a plugin: [testing.md, why-not-called.md]
  - Reference:
      - Front ends: [cli.md, web.md, http-api.md, acp.md, undo-and-plans.md]
      - Models: [providers.md, requests.md, local-model.md]
      - Tools: [tools.md, policy.md, workspace.md, sandbox.md, web-fetch.md, mcp.md, mcp-reference.md, tool-search.md, code-mode.md]
      - Conversations: [agents.md, context.md, sessions.md]
      - Plugins: [kernel.md, config.md, asyncio-plugins.md, runtimes.md]
      - At scale: [batch.md, evaluations.md, cluster.md, telemetry.md]
  - API: [api.md]
  - Project: [architecture.md, performance.md, CONTRIBUTING.md, CHANGELOG.md]
