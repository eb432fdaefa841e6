site_name: stook
site_description: Fast array kernels for irregular data, for NumPy and PyTorch
site_dir: build/site
use_directory_urls: false  # so that it can be read from the disk, with no server
exclude_docs: "*.py"

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # Pygments colours the code, with no network

markdown_extensions:
  - tables
  - pymdownx.superfences
  - pymdownx.highlight: {noclasses: true}
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as GitHub's

hooks: [docs/reference/hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/reference/hooks.py]
            filters: ["!^_", "^__(call|getitem|array_namespace_info)__$"]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            docstring_options: {warnings: false}  # tests/test_docs.py checks the parameters
            docstring_section_style: list
            separate_signature: true
            show_signature_annotations: true
            show_root_heading: true
            show_root_members_full_path: true
            show_bases: false
            show_source: false
            show_overloads: false

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - README: readme.md
      - equivalents.md
  - Guide:
      - gather.md
      - scatter.md
      - groups.md
      - fusion.md
      - compile.md
      - embeddings.md
      - ragged.md
      - sparse.md
      - sampling.md
      - dense.md
      - schedules.md
      - arithmetic.md
      - array_api.md
      - shapley.md
      - pytorch.md
      - devices.md
      - rules.md
  - Reference:
      - reference/stook.md
      - reference/sparse.md
      - reference/random.md
      - reference/shapley.md
      - reference/torch.md
      - reference/torch_scatter.md
      - reference/array_api.md
  - Project:
      - benchmarks.md
      - architecture.md
      - kernels.md
      - changelog.md
