site_name: rl-engine
theme:
  name: material
  font: false
extra_css: [wide.css]
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # The site builds from the source, with no torch.
            filters: public
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
nav:
  - Start:
      - index.md
      - install.md
      - troubleshooting.md
      - guides/from-trl.md
      - guides/from-sb3.md
  - Write your own:
      - guides/custom-reward.md
      - guides/custom-env.md
      - guides/multi-agent.md
      - guides/custom-algorithm.md
      - guides/custom-objective.md
      - guides/first-loop.md
  - Language models:
      - grpo.md
      - methods.md
      - data-and-rewards.md
      - models.md
      - images.md
      - memory.md
      - chat-templates.md
      - lora.md
      - tools.md
  - Training in envs:
      - algorithms.md
      - off-policy.md
      - multi-agent.md
      - self-play.md
      - offline.md
      - dreamer.md
      - policies.md
  - Parts for envs:
      - envs.md
      - guides/recurrent.md
      - entities.md
      - replay.md
      - exploration.md
  - Scaling up:
      - Overview: guides/distributed.md
      - distributed.md
      - vllm.md
      - ray.md
      - stores.md
  - Kernels:
      - ops.md
      - actor-critic-ops.md
      - backends.md
  - Reference:
      - commands.md
      - runs.md
      - benchmarks.md
  - API:
      - api/index.md
      - api/training.md
      - api/llm.md
      - api/algorithms.md
      - api/envs.md
      - api/nn.md
      - api/replay.md
      - api/ops.md
      - api/distributed.md
      - api/runs.md
  - Contributing:
      - architecture.md
      - testing.md
