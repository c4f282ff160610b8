site_name: bayesopt_optax
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
            separate_signature: true
            docstring_options:
              returns_multiple_items: false
nav:
  - index.md
  - choosing.md
  - switching.md
  - laplace.md
  - estimators.md
  - prediction.md
  - diagnostics.md
  - recipes.md
  - compatibility.md
  - pytorch.md
  - equations.md
  - benchmarks.md
  - speed.md
  - api.md
  - reference.md
  - contributing.md
