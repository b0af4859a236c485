site_name: torchrl_safe
validation:
  anchors: warn
nav:
  - The guarantee: index.md
  - Tutorial: tutorial.md
  - How a batch is read: batches.md
  - Check your masks: check-masks.md
  - Tasks:
      - Moving from TorchRL: from-torchrl.md
      - TorchRL's trainers: trainers.md
      - The example scripts: examples.md
      - Environments: environments.md
      - Teams with deaths: multi-agent.md
      - Benchmarking: benchmarking.md
      - Games: games.md
      - Actions of several parts: actions.md
      - Sets of units: unit-sets.md
      - Offline RL: offline.md
      - Recurrent agents: recurrent.md
      - Language models:
          - Training with GRPO: language-models.md
          - Recipes: llm-recipes.md
          - TorchRL's losses: llm-torchrl.md
          - Large models and many processes: llm-scale.md
      - Write your own loss: own-loss.md
      - The leak audit: audit.md
      - Deployment: deployment.md
  - Reference:
      - Which losses are covered: losses.md
      - Masks and limits: masks.md
      - Differences from TorchRL: differences.md
      - Every public name: reference.md
  - Benchmarks: benchmarks.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            heading_level: 2
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
