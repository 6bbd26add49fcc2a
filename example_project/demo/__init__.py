"""Several cycles of the pipelines in one process, with a report of what each run read."""
