site_name: lossform
theme: readthedocs
nav:
  - Start: index.md
  - Fit:
      - Choosing a method: methods.md
      - Losses, penalties and constraints: terms.md
      - Formulas and tables: formulas.md
      - Data and errors: data.md
      - Data larger than memory: dask.md
  - Study:
      - Intervals, tests and quantiles: inference.md
      - Groups, paths, tuning and plots: workbench.md
      - Comparing solvers: comparing.md
      - Examples: examples.md
  - Look up:
      - Coming from other libraries: migrating.md
      - Solvers: solvers.md
      - What "optimal" means: certificate.md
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
