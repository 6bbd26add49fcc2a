"""Test your own incremental assets on a throwaway lake."""

from dagster_ips.testing.clock import clock_at
from dagster_ips.testing.lake import CheckResult, ThrowawayLake

__all__ = ["CheckResult", "ThrowawayLake", "clock_at"]
