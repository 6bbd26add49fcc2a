"""The work done in Spark: changed rows, strategies, staged writes and audits."""
