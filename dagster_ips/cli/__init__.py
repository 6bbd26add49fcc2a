"""The `dagster-ips` command line."""

from dagster_ips.cli.commands import main

__all__ = ["main"]
