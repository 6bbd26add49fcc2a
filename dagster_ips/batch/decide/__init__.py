"""Find the pending work, and decide from metadata alone whether a batch is incremental. Needs no JVM."""
