site_name: torchrl_safe
nav:
  - The guarantee: index.md
  - Moving from TorchRL: from-torchrl.md
  - Which losses are covered: losses.md
  - Write your own loss: own-loss.md
  - Trainers: trainers.md
  - Examples: examples.md
  - Games: games.md
  - Actions of several parts: actions.md
  - Offline RL: offline.md
  - Recurrent agents: recurrent.md
  - Multi-agent: multi-agent.md
  - Language models:
      - Training with GRPO: language-models.md
      - TorchRL's losses: llm-torchrl.md
      - Packed rows, tools and samplers: llm-rollouts.md
      - Fine-tuning and DPO: llm-fine-tuning.md
      - Large models and many processes: llm-scale.md
  - Deployment: deployment.md
  - The leak audit: audit.md
  - Benchmarks: benchmarks.md
  - Reference: reference.md
  - The code: code.md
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
            heading_level: 3
            docstring_options:
              warn_unknown_params: false
              warn_missing_types: false
