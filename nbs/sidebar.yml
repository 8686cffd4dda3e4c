# `auto` sorts pages by their `order` field, then by title. site_generator/results.py writes the pages in results/.
website:
  sidebar:
    contents:
      - text: Home
        href: index.ipynb
      - section: Guides
        contents:
          - auto: "guides/*.ipynb"
      - section: Results
        href: results.qmd
        contents:
          - section: Real data
            contents:
              - auto: "results/real/*.qmd"
          - section: Demo
            contents:
              - auto: "results/demo/*.qmd"
          - section: Speed
            contents:
              - auto: "results/speed/*.qmd"
      - section: Reference
        contents:
          - reference.qmd
          - configuration.qmd
      - section: Internals
        contents:
          - section: Core # listed by name, because Quarto's `*.ipynb` also matches subdirectories
            contents:
              - config.ipynb
              - profiles.ipynb
              - settings.ipynb
              - losses.ipynb
              - distributed.ipynb
              - devices.ipynb
              - rng.ipynb
              - serialization.ipynb
              - files.ipynb
              - errors.ipynb
              - escaping.ipynb
              - logging_utils.ipynb
              - plots.ipynb
              - notebook_engine.ipynb
          - section: Data
            contents:
              - auto: "data/**/*.ipynb"
          - section: Occlusion
            contents:
              - auto: "occlusion/*.ipynb"
          - section: Models
            contents:
              - auto: "models/*.ipynb"
          - section: Methods
            contents:
              - auto: "methods/*.ipynb"
          - section: Retrieval
            contents:
              - auto: "retrieval/*.ipynb"
          - section: Inference
            contents:
              - auto: "inference/*.ipynb"
          - section: Tracking
            contents:
              - auto: "tracking/*.ipynb"
          - section: Hub
            contents:
              - auto: "hub/*.ipynb"
          - section: Training
            contents:
              - auto: "training/*.ipynb"
          - section: Experiments
            contents:
              - auto: "experiments/*.ipynb"
          - section: Analysis
            contents:
              - auto: "analysis/*.ipynb"
          - section: Reporting
            contents:
              - auto: "reporting/*.ipynb"
          - section: Figures
            contents:
              - auto: "figures/*.ipynb"
          - section: Benchmarks
            contents:
              - auto: "benchmarks/*.ipynb"
          - section: Command line
            contents:
              - auto: "cli/*.ipynb"
          - section: Run notebooks
            contents:
              - auto: "run_*.ipynb"
