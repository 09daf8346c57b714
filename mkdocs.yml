site_name: shieldkit
site_description: A runtime safety shield between any policy and any Gymnasium environment
site_dir: build/site
strict: true
use_directory_urls: false  # so that the built site opens from a folder, with no server
hooks: [docs/hooks.py]
exclude_docs: "*.py"

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # the site fetches nothing from elsewhere
  navigation_depth: 3
extra_css: [style.css]

markdown_extensions:
  - tables
  - pymdownx.highlight: {noclasses: true, pygments_style: friendly}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., plugins, adapters, policies]
          options:
            extensions: [docs/examples_first.py]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_labels: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}

nav:
  - Home: index.md
  - Guide:
      - guide/first-shield.md
      - guide/choosing.md
      - guide/plant.md
      - guide/robot.md
      - guide/from-logs.md
      - guide/auditing.md
      - guide/plugin.md
      - guide/deploying.md
      - guide/training.md
  - Reference:
      - Shields:
          - reference/shield.md
          - reference/wrapping.md
          - reference/running.md
          - reference/config.md
          - reference/commands.md
      - Constraints:
          - reference/rules.md
          - reference/corrections.md
          - reference/grids.md
          - reference/look-ahead.md
          - reference/simulators.md
          - reference/compiling.md
          - reference/plugins.md
      - Logs and models:
          - reference/transitions.md
          - reference/models.md
      - Tools:
          - reference/checking.md
          - reference/audit.md
          - reference/audit-format.md
          - reference/export.md
      - Learning:
          - reference/learners.md
          - reference/adapters.md
          - reference/environments.md
          - reference/warehouse.md
      - Inside:
          - reference/formats.md
          - reference/architecture.md
  - Results:
      - results/speed.md
      - results/plants.md
      - results/corrections.md
      - results/grids.md
      - results/look-ahead.md
      - results/simulators.md
      - results/from-logs.md
      - results/models.md
      - results/learning.md
      - results/warehouse.md
      - results/gpu.md
