"""The Dagster side: the decorator, the step, the sensor, the IO manager and the catalog resource."""
