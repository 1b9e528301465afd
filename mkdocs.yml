# `make docs` copies the pages to docs_dir as they lie in the checkout, so each link works in both.
site_name: hyperfuse
site_description: Fused mHC and HSTU operators for PyTorch
docs_dir: build/site-pages
site_dir: build/site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]

extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search:
      separator: '[\s\-.,()/]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false
            extensions: [tools/docs/docstrings.py]
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 1
            inherited_members: true
            line_length: 88
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Overview: README.md
  - Tutorials:
      - docs/tutorials/recommender.md
      - docs/tutorials/one_line.md
      - docs/tutorials/language_model.md
      - examples/README.md
  - Models:
      - docs/integrations.md
      - docs/layers.md
      - docs/ranking.md
      - docs/serving.md
      - docs/deployment.md
      - docs/distributed.md
      - docs/moving.md
  - Operators:
      - docs/mhc.md
      - docs/hstu.md
      - docs/time_bias.md
      - docs/layer_operators.md
      - docs/jagged.md
      - docs/retrieval.md
      - docs/behaviour.md
      - docs/cpp.md
  - API reference:
      - Overview: docs/reference/README.md
      - nn: docs/reference/nn.md
      - mhc: docs/reference/mhc.md
      - hstu: docs/reference/hstu.md
      - jagged: docs/reference/jagged.md
      - retrieval: docs/reference/retrieval.md
      - distributed: docs/reference/distributed.md
      - integrations: docs/reference/integrations.md
      - compat: docs/reference/compat.md
  - The project:
      - docs/installing.md
      - docs/benchmarks.md
      - docs/kernels.md
      - docs/cpu_kernels.md
      - docs/development.md
      - CHANGELOG.md
