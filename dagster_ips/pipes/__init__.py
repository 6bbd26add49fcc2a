"""Run batches in a Spark driver outside the step, through Dagster Pipes."""
