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
      - Concepts: concepts.md
      - Run the example project: example.md
  - Build:
      - Use today's date: clock.md
      - Outlive a source's retention: retention.md
      - Partition and backfill: backfills.md
      - Audit a batch: audits.md
      - Test and verify: testing.md
      - Change an asset: editing.md
      - Use YAML and SQL: yaml.md
      - Bring a dbt project: dbt.md
  - Special cases:
      - Replace a lookback job: from-lookback.md
      - Keep rows that the sources lack: partial-targets.md
      - Apply a change feed: change-feeds.md
      - Declare a strategy: strategies.md
      - Run Spark through Pipes: pipes.md
      - Use another engine or scheduler: any-engine.md
      - Land a stream: landing.md
      - Run with low latency: streaming.md
  - Operate:
      - Schedule runs: scheduling.md
      - Compact and expire: maintenance.md
      - Make batches cheaper: tuning.md
      - Troubleshoot: troubleshooting.md
  - Reference:
      - Python API: api.md
      - Command line: cli.md
      - Metadata, run tags and run config: runs.md
      - Catalogs and storage: catalogs.md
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
