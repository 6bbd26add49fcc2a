site_name: dagster-ips
site_description: Incremental processing of Iceberg tables for Dagster and Spark
# Pages link to files, so that the site also opens from disk.
use_directory_urls: false

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Concepts: concepts.md
  - Tasks:
      - Write the query: queries.md
      - Declare a strategy: strategies.md
      - Apply a change feed: change-feeds.md
      - Replace a lookback job: from-lookback.md
      - Test an asset: testing.md
      - Schedule runs: scheduling.md
      - Partition and backfill: backfills.md
      - Audit a batch: audits.md
      - Rename an asset: renames.md
      - Compact and expire: maintenance.md
      - Make batches cheaper: tuning.md
      - Land a stream: landing.md
      - Run with low latency: streaming.md
      - Write with another engine: any-engine.md
      - Read changes outside Dagster: capture-api.md
      - Use YAML and SQL: yaml.md
      - Deploy: deployment.md
      - Read another team's catalog: other-catalogs.md
      - Troubleshoot: troubleshooting.md
      - Run the example project: example.md
  - Reference:
      - Python API: api.md
      - Command line: cli.md
      - YAML components: components.md
      - Metadata, run tags and run config: runs.md
      - Catalog and storage properties: catalogs.md
      - Guarantees and limits: guarantees.md
      - What is written to a source: source-writes.md
      - Stored formats: formats.md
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
