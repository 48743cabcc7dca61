site_name: safelayers
site_description: Keras parts that give the right number, or an error that names the fix.
site_dir: build/site
use_directory_urls: false  # The pages then also open from the file system. Search needs a server.
hooks: [tools/mkdocs_hooks.py]
extra_css: [site.css]
watch: [safelayers, examples, CHANGELOG.md]

theme:
  name: material
  font: false  # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.indexes]

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
not_in_nav: /examples/*

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            members: false
            merge_init_into_class: true
            docstring_options: { warn_missing_types: false, returns_multiple_items: false, returns_named_value: false }
            docstring_section_style: list
            separate_signature: true
            line_length: 80
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/classification.md
      - guides/regression.md
      - guides/sequences.md
      - guides/segmentation.md
      - guides/speech.md
      - guides/custom-steps.md
      - guides/language-models.md
      - guides/migration.md
  - Examples: examples/index.md
  - Reference:
      - reference/codes.md
      - reference/symptoms.md
      - reference/terms.md
      - reference/install.md
      - reference/check.md
      - reference/faults.md
      - reference/safe-model.md
      - reference/crossentropy.md
      - reference/metrics.md
      - reference/own-losses.md
      - reference/training-runs.md
      - reference/pretrained.md
      - reference/shapes-and-masks.md
      - reference/ctc.md
      - reference/images.md
      - reference/data.md
      - reference/gradients.md
      - reference/serving.md
      - reference/distribution.md
  - API:
      - api/index.md
      - api/check.md
      - api/models.md
      - api/losses.md
      - api/metrics.md
      - api/layers.md
      - api/ctc.md
      - api/images.md
      - api/gradients.md
      - api/data.md
  - Benchmarks: benchmarks.md
  - Architecture: architecture.md
  - Changelog: changelog.md
