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
  - Home: index.md
  - Start:
      - install.md
      - quick-start.md
      - troubleshooting.md
  - Guides:
      - guides/first-loop.md
      - guides/custom-env.md
      - guides/custom-reward.md
      - guides/recurrent.md
      - guides/multi-agent.md
      - guides/distributed.md
      - guides/from-trl.md
      - guides/from-sb3.md
  - Ops:
      - ops.md
      - actor-critic-ops.md
      - backends.md
  - Language models:
      - grpo.md
      - methods.md
      - data-and-rewards.md
      - chat-templates.md
      - lora.md
      - tools.md
      - vllm.md
      - distributed.md
  - Environments:
      - algorithms.md
      - off-policy.md
      - multi-agent.md
      - self-play.md
      - offline.md
      - gail.md
      - dreamer.md
      - envs.md
      - policies.md
      - entities.md
      - replay.md
      - exploration.md
      - ray.md
      - stores.md
  - Reference:
      - commands.md
      - runs.md
      - limits.md
  - API:
      - api/index.md
      - api/training.md
      - api/ops.md
      - api/llm.md
      - api/algorithms.md
      - api/envs.md
      - api/nn.md
      - api/replay.md
      - api/distributed.md
      - api/runs.md
  - benchmarks.md
  - architecture.md
