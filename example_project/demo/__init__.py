"""Several cycles of both pipelines in one process, with a report of what each run read."""
