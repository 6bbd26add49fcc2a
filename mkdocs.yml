site_name: dagster-ips
site_description: Incremental processing of Iceberg tables for Dagster and Spark
# Pages link to files, so that the site also opens from disk.
use_directory_urls: false

nav:
  - Overview: index.md
  - Start:
      - Tutorial: tutorial.md
      - Write the query: queries.md
      - Deploy: deployment.md
      - Run the example project: example.md
  - Build:
      - Audit, test and verify: testing.md
      - Change an asset: editing.md
      - Keep history: history.md
      - Use YAML: yaml.md
      - Bring a dbt project: dbt.md
  - Special cases:
      - Declare a strategy: strategies.md
      - Run Spark through Pipes: pipes.md
      - Use another engine or scheduler: any-engine.md
      - Land a stream: landing.md
      - Run with low latency: streaming.md
  - Operate:
      - Schedule and backfill: scheduling.md
      - Compact, expire and pin: maintenance.md
      - Make batches cheaper: tuning.md
      - Inspect and repair: troubleshooting.md
  - Reference:
      - Python API: api.md
      - Metadata, run tags and run config: runs.md
      - Catalogs and storage: catalogs.md
      - Guarantees and limits: guarantees.md
      - Performance: performance.md
      - Architecture: architecture.md

# Under --strict, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_style: google
            # Dagster's resources are pydantic models, whose arguments are in no signature.
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
