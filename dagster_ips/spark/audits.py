"""Audits: checks on a staged batch, made before any reader can see it."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

from pyspark.sql import Column, DataFrame, functions as F

from dagster_ips.arguments import validate
from dagster_ips.errors import DefinitionError, IPSError
from dagster_ips.spark.row_counts import PartitionValues
from dagster_ips.spark.rows import Sample, sample


@dataclass(frozen=True)
class Audit:
    """A check on the staged batch, shown as an asset check.

    Args:
        name: The check's name: letters, digits and underscores.
        expect: A SQL condition that each row must meet. A row for which it is NULL does not meet it.
        violations: In place of `expect`, a function that takes the rows and returns those that fail.
        blocking: Whether a failure stops the batch from being published. Otherwise it warns.
        scope: `"batch"` sees the rows that the batch wrote, and `"table"` the whole staged table.
        on_failure: With `expect`, publish the batch without the rows that fail, and warn. `"drop"` leaves
            them out, and `"quarantine"` moves them to the asset's `quarantine_table`. `blocking` is then
            `False`.

    Raises:
        DefinitionError: If an argument is invalid, or not exactly one of `expect` and `violations` is given.
        IPSError: In a run, if a blocking audit fails. Nothing is published, and the message names the
            branch that holds the batch.

    Example:
        ```python
        from pyspark.sql import DataFrame

        import dagster_ips as ips

        @ips.incremental_asset(
            "analytics.checked_plays",
            sources={"plays": ips.iceberg_source("raw.plays")},
            strategy=ips.AppendRows(),
            audits=[ips.Audit("is_not_negative", expect="seconds >= 0")],
        )
        def checked_plays(plays: DataFrame) -> DataFrame:
            return plays
        ```
    """

    name: str
    _: KW_ONLY
    expect: str | None = None
    violations: Callable[[DataFrame], DataFrame] | None = None
    blocking: bool = True
    scope: Literal["batch", "table"] = "batch"
    on_failure: Literal["drop", "quarantine"] | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9_]+", self.name):
            raise DefinitionError(f"Audit {self.name!r}: name it with letters, digits and underscores only.")
        if bool(self.expect) == (self.violations is not None):
            raise DefinitionError(f"Audit {self.name}: give either expect= or violations=, and not both.")
        validate(f"Audit {self.name}", Audit, **vars(self))
        if self.on_failure and (self.violations or self.scope == "table"):
            raise DefinitionError(
                f"Audit {self.name}: on_failure applies to single rows, so it needs expect=. Remove "
                "violations= and scope='table'."
            )
        if self.on_failure:
            object.__setattr__(self, "blocking", False)


@dataclass(frozen=True)
class AuditResult:
    audit: Audit
    violations: int
    sample: Sample
    quarantine_table: str | None = None
    rows_taken_out: int | None = None
    """The rows that `on_failure` dropped or quarantined.

    A row that fails several audits counts for the first.
    """

    def __add__(self, later: AuditResult) -> AuditResult:
        taken_out = (
            None if later.rows_taken_out is None else later.rows_taken_out + (self.rows_taken_out or 0)
        )
        return replace(
            later,
            rows_taken_out=taken_out,
            violations=self.violations + later.violations,
            sample=later.sample or self.sample,
        )

    @property
    def blocks(self) -> bool:
        return self.audit.blocking and self.violations > 0


class AuditError(IPSError):
    """A blocking audit failed. Nothing was published, and the staged branch is kept."""

    def __init__(
        self,
        catalog: str,
        table: str,
        branch: str,
        results: tuple[AuditResult, ...],
        changed_values: PartitionValues | None = None,
        snapshot: int | None = None,
    ) -> None:
        """`snapshot` is the branch's head, given if the batch has other columns than the table."""
        version = snapshot or f"'{branch}'"
        failed = ", ".join(f"{r.audit.name} ({r.violations} rows)" for r in results if r.blocks)
        super().__init__(
            f"{table}: the batch failed the audit {failed}, so nothing was published. Inspect it with "
            f"SELECT * FROM {catalog}.{table} VERSION AS OF {version}, fix the source or the function, "
            "and run again."
        )
        self.branch = branch
        self.results = results
        self.changed_values = changed_values


def meets(audit: Audit) -> Column:
    """Whether a row meets the audit's `expect`. It is never NULL."""
    return F.coalesce(F.expr(audit.expect or ""), F.lit(False))


def run_audit(audit: Audit, rows: DataFrame) -> AuditResult:
    offending = audit.violations(rows) if audit.violations else rows.where(~meets(audit))
    count = offending.count()
    return AuditResult(audit, count, sample(offending) if count else ())
