site_name: hookrl
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: |
  *.py
  __pycache__/
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }
nav:
  - index.md
  - tutorial.md
  - Guides:
      - guides/environments.md
      - guides/choosing.md
      - guides/customise.md
      - guides/debugging.md
      - guides/plugins.md
      - guides/goals.md
      - guides/images.md
      - guides/spaces.md
      - guides/memory.md
      - guides/many-agents.md
      - guides/offline.md
      - guides/live.md
      - guides/runs.md
      - guides/experiments.md
      - guides/baseline.md
      - guides/tuning.md
      - guides/callbacks.md
      - guides/deployment.md
      - guides/scaling.md
      - guides/not-learning.md
  - Coming from:
      - Stable-Baselines3: stable-baselines3.md
      - RLlib: rllib.md
      - TF-Agents: tf-agents.md
  - How it works:
      - hooks.md
      - config.md
      - units.md
      - execution.md
      - architecture.md
  - Algorithms:
      - algorithms/simple_q.md
      - algorithms/dqn.md
      - algorithms/pqn.md
      - algorithms/a2c.md
      - algorithms/ppo.md
      - algorithms/impala.md
      - algorithms/sac.md
      - algorithms/tqc.md
      - algorithms/crossq.md
      - algorithms/simba.md
      - algorithms/tdmpc2.md
      - algorithms/td3.md
      - algorithms/ddpg.md
      - algorithms/bc.md
      - algorithms/iql.md
      - extensions.md
  - Reference:
      - Python:
          - reference/python.md
          - reference/python-policies.md
          - reference/python-training.md
          - reference/python-experiments.md
          - reference/python-logs.md
          - reference/python-plugins.md
          - reference/python-replay.md
          - reference/python-ops.md
          - reference/python-distributions.md
          - reference/python-testing.md
      - reference/hooks.md
      - reference/config.md
      - reference/commands.md
      - reference/other-libraries.md
  - Results:
      - learning.md
      - speed.md
  - limits.md
  - compatibility.md
