# `make docs` builds this. The site fetches nothing from the internet, not even fonts.
site_name: apex-replay
site_description: Prioritized experience replay, from one process to a cluster
site_dir: build/site
use_directory_urls: false  # every page is at the top, which the hooks rely on
hooks: [docs/_site/hooks.py]
extra_css: [_site/extra.css]
exclude_docs: |
  _site/*.py
  __pycache__/
not_in_nav: |
  /source/
watch: [README.md, CONTRIBUTING.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [core, proto, server, client, adapters]
          options:
            extensions: [docs/_site/docstrings.py]
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            group_by_category: false
            merge_init_into_class: true
            preload_modules: [apex_replay_core]  # where the errors are defined
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Writing an agent:
      - guide.md
      - processes.md
      - agents.md
      - recipes.md
      - simulators.md
      - robots.md
  - More kinds of data:
      - windows.md
      - write_back.md
      - choosing.md
      - data.md
      - tables.md
      - import.md
  - Other libraries:
      - sb3.md
      - torchrl.md
      - minari.md
      - pettingzoo.md
      - moving.md
      - Comparison: comparison.md
  - Operations:
      - operations.md
      - monitoring.md
      - storage.md
      - checkpoints.md
      - growing.md
      - container.md
      - cluster.md
      - changelog.md
  - Looking things up:
      - reference.md
      - edge_cases.md
      - api.md
      - guarantees.md
      - benchmarks.md
      - protocol.md
  - Working on the code:
      - architecture.md
      - contributing.md
