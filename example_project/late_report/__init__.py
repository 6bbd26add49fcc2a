"""A report on late events, written by a separate process that is reached through Dagster Pipes."""
