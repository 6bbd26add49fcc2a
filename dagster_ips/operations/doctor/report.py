"""Collect the results of the checks of one catalog."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from dagster_ips.batch.environment import Environment
from dagster_ips.errors import IPSError
from dagster_ips.iceberg.lake import redact


@dataclass(frozen=True)
class Diagnosis:
    """The result of one check of the catalog, the storage or Spark."""

    catalog: str
    """The IO manager's catalog."""
    check: str
    result: str
    """`ok`, `failed` if a run would fail, or `warning` if only an optional feature is affected."""
    detail: str
    remedy: str = ""


class CheckWarning(IPSError):
    """A finding that is reported as a warning, since runs still succeed."""


@dataclass
class Report:
    env: Environment
    diagnoses: list[Diagnosis] = field(default_factory=list)

    def attempt(self, check: str, probe: Callable[[], str], remedy: str, *, is_needed: bool = True) -> bool:
        """Record what `probe` returns or raises. Returns whether it is `ok`."""
        lake, result = self.env.lake, "ok"
        try:
            detail, remedy = probe(), ""
        except Exception as error:
            detail = str(error) if isinstance(error, IPSError) else self.env.describe(error)
            result = "failed" if is_needed and not isinstance(error, CheckWarning) else "warning"
        self.diagnoses.append(Diagnosis(lake.name, check, result, redact(detail, lake.secrets), remedy))
        return result == "ok"
