site_name: hookrl
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: "*.py"
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 2 }
hooks: [docs/generate.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/typed]
          options:
            filters: ["!^_"]
            heading_level: 2
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - tutorial.md
  - How to:
      - customise.md
      - plugins.md
      - environments.md
      - many-agents.md
      - debugging.md
      - runs.md
      - steering.md
      - tuning.md
      - export.md
      - offline.md
      - scaling.md
  - How it works:
      - hooks.md
      - config.md
      - execution.md
      - architecture.md
  - Plugins:
      - algorithms/simple_q.md
      - algorithms/dqn.md
      - algorithms/pqn.md
      - algorithms/a2c.md
      - algorithms/ppo.md
      - algorithms/impala.md
      - algorithms/sac.md
      - algorithms/tqc.md
      - algorithms/crossq.md
      - algorithms/td3.md
      - algorithms/ddpg.md
      - algorithms/bc.md
      - algorithms/iql.md
      - extensions.md
  - Reference:
      - reference/hooks.md
      - reference/config.md
      - reference/python.md
      - reference/commands.md
  - Coming from:
      - RLlib: rllib.md
      - Stable-Baselines3: stable-baselines3.md
  - Results:
      - learning.md
      - speed.md
  - limits.md
  - compatibility.md
