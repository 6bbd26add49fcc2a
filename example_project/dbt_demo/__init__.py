"""A dbt project that dagster-ips maintains: `make demo-dbt`."""
