# Zensical's configuration.
site_name: mlkernels
site_description: Drop-in PyTorch vision heads and losses on fused kernels
use_directory_urls: false # So that site/index.html works without a server.
strict: true

# `make docs` copies the pages there in the repository's layout, so links work in both.
docs_dir: build/docs

theme:
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Overview: README.md
  - Install: docs/install.md
  - Guides:
      - docs/replace-head.md
      - docs/data.md
      - docs/train.md
      - docs/evaluate.md
      - docs/predict.md
      - docs/save-and-share.md
      - docs/serve.md
      - docs/compatibility.md
      - docs/sharding.md
      - docs/tune.md
      - docs/troubleshoot.md
  - Heads and losses:
      - docs/ml-decoder.md
      - docs/zero-shot.md
      - docs/ctran.md
      - docs/ace.md
      - docs/transfg.md
      - docs/yolos.md
      - docs/detection-loss.md
  - Measurements:
      - docs/speed.md
      - docs/accuracy.md
  - Reference:
      - docs/api.md
      - docs/reference/mlkernels.md
      - docs/reference/ops.md
      - docs/reference/recipes.md
      - docs/reference/sharding.md
      - docs/reference/viz.md
  - Development:
      - docs/architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md

validation:
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_source: false
