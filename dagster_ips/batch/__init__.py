"""Plan a batch and run it: read, compute, stage, audit, publish. Knows nothing of Dagster."""
