site_name: axnt
theme: readthedocs
nav:
  - Tour: index.md
  - State and composition: state.md
  - Transforms: transforms.md
  - Export: export.md
  - Recipes: recipes.md
  - Real models: models.md
  - Core ML: coreml.md
  - Core AI: coreai.md
  - quax: quax.md
  - hijax: hijax.md
  - Errors: errors.md
  - Export errors: export-errors.md
  - Migrating: migrating.md
  - API: api.md
  - Performance: performance.md
  - Architecture: architecture.md
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            inherited_members: true
            show_bases: false
            show_root_heading: true
            show_source: false
