site_name: mti_jax
use_directory_urls: false
strict: true
exclude_docs: "*.py*"
validation: {anchors: warn, omitted_files: warn}
theme: {name: readthedocs, highlightjs: false}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., models]
          options:
            preload_modules: [mti_models]
            extensions: [docs/fields.py]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            members_order: source
            docstring_options: {warnings: false}
            filters: ["!^_"]
            show_labels: false
nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Guides:
      - calls.md
      - attacks.md
      - attribution.md
      - robustness.md
      - perturbations.md
      - defenses.md
      - integrity.md
      - lossy.md
      - eviction.md
      - compression.md
      - reuse.md
      - tasks.md
      - harness.md
      - retrieval.md
      - agents.md
      - chat.md
      - conversations.md
      - persistence.md
      - audit.md
      - experiments.md
      - vision.md
      - encoders.md
      - devices.md
      - research.md
      - extending.md
  - Reference: [api.md, semantics.md, models.md, data.md, formats.md, architecture.md]
  - Results: [reproduction.md, reproduction-pvmi.md, results.md, bounds.md, performance.md]
