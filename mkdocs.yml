site_name: lossform
theme: readthedocs
nav:
  - Start: index.md
  - Choosing a method: methods.md
  - Losses, penalties and constraints: terms.md
  - Formulas and tables: formulas.md
  - Intervals, tests and quantiles: inference.md
  - Data and errors: data.md
  - Solvers: solvers.md
  - What "optimal" means: certificate.md
  - The workbench: workbench.md
  - Coming from other libraries: migrating.md
  - Data larger than memory: dask.md
  - Examples: examples.md
  - Benchmarks: benchmarks.md
  - API reference: api.md
  - Architecture: architecture.md
markdown_extensions:
  - tables
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
