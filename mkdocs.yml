site_name: jaxens
site_description: Ensembles as pure functions in JAX
site_dir: build/site
use_directory_urls: false  # so that links also work when the pages are opened as files
exclude_docs: /site/
hooks: [docs/site/pages.py]
watch: [README.md, jaxens]

theme:
  name: material
  font: false  # the theme's default fonts come from a CDN
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search:
      separator: '[\s\-,.:()=]+'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/site/docstrings.py, unpack_typeddict]
            docstring_style: google
            docstring_options: {returns_multiple_items: false, warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_root_heading: true
            show_bases: false  # base classes and source files are not part of the public interface
            show_source: false

# docs/site/pages.py generates index.md and the pages under api/.
nav:
  - Home: index.md
  - Getting started:
      - installing.md
      - tutorial.md
      - choosing.md
      - auto.md
      - migrating.md
  - User guide:
      - guide.md
      - tables.md
      - learners.md
      - combining.md
      - losses.md
      - metrics.md
      - ranking.md
      - uncertainty.md
      - explaining.md
      - saving.md
      - importing.md
      - onnx.md
      - transforms.md
      - differentiable.md
      - refitting.md
      - scaling.md
      - limits.md
      - performance.md
  - API reference:
      - Index: reference.md
      - jaxens: api/jaxens.md
      - jaxens.losses: api/jaxens.losses.md
      - jaxens.metrics: api/jaxens.metrics.md
      - jaxens.sampling: api/jaxens.sampling.md
      - jaxens.explain: api/jaxens.explain.md
      - jaxens.plot: api/jaxens.plot.md
      - jaxens.sklearn: api/jaxens.sklearn.md
  - Development:
      - extending.md
      - architecture.md
