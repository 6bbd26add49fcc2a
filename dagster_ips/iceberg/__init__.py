"""Iceberg metadata: history, manifests, ranges, ICDC tables, cursors, pins and commits. Starts no JVM."""
