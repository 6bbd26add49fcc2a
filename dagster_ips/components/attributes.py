"""The nested mappings of an incremental asset's `defs.yaml`, each of which builds a Python argument."""

import dataclasses
import datetime as dt
from pathlib import Path
from typing import Any, Literal

import dagster as dg
from pydantic import Field, field_validator

from dagster_ips.assets.catalog import IcebergCatalog
from dagster_ips.assets.source import AssetLike, Source
from dagster_ips.assets.sql.functions import audit_function
from dagster_ips.assets.sql.text import SqlText
from dagster_ips.components.base import Attributes
from dagster_ips.components.catalog import CatalogAttributes
from dagster_ips.components.generated_fields import with_fields_of
from dagster_ips.engine.strategies.append_rows import AppendRows
from dagster_ips.engine.strategies.apply_changes import ApplyChanges
from dagster_ips.engine.strategies.auto import Auto
from dagster_ips.engine.strategies.base import Strategy
from dagster_ips.engine.strategies.external_write import ExternalWrite
from dagster_ips.engine.strategies.merge_aggregates import MergeAggregates
from dagster_ips.engine.strategies.merge_rows import MergeRows
from dagster_ips.engine.strategies.recompute_keys import RecomputeKeys
from dagster_ips.engine.strategies.recompute_range import RecomputeRange
from dagster_ips.errors import DefinitionError
from dagster_ips.spark.audits import Audit

_STRATEGIES: dict[str, type[Strategy]] = {
    each.__name__: each
    for each in (
        Auto,
        AppendRows,
        MergeRows,
        RecomputeKeys,
        RecomputeRange,
        MergeAggregates,
        ApplyChanges,
        ExternalWrite,
    )
}
# Each type's class, and the offsets that the class takes.
_WINDOWS: dict[str, tuple[Any, list[str]]] = {
    "hourly": (dg.HourlyPartitionsDefinition, ["minute_offset"]),
    "daily": (dg.DailyPartitionsDefinition, ["minute_offset", "hour_offset"]),
    "weekly": (dg.WeeklyPartitionsDefinition, ["minute_offset", "hour_offset", "day_offset"]),
    "monthly": (dg.MonthlyPartitionsDefinition, ["minute_offset", "hour_offset", "day_offset"]),
}


def _check_fields(label: str, given: dict[str, Any], *, required: list[str], optional: list[str]) -> None:
    if missing := [name for name in required if name not in given]:
        raise DefinitionError(f"{label} needs {missing}. Add it beside `type`.")
    if extra := [name for name in given if name not in (*required, *optional)]:
        raise DefinitionError(f"{label} takes no {extra}; it takes {[*required, *optional]}. Remove it.")


@with_fields_of(*_STRATEGIES.values())
class StrategyAttributes(Attributes):
    """A strategy's name, and its arguments under their Python names."""

    type: Literal[tuple(_STRATEGIES)]  # type: ignore[valid-type]

    @field_validator("type", mode="before")
    @classmethod
    def _ignore_letter_case(cls, given: object) -> object:
        return next((name for name in _STRATEGIES if name.lower() == str(given).lower()), given)

    def build(self, origin: str) -> Strategy:
        strategy, given = _STRATEGIES[self.type], self.given("type")
        fields = dataclasses.fields(strategy)
        required = [field.name for field in fields if field.default is dataclasses.MISSING]
        given = {name: value for name, value in given.items() if value is not None or name not in required}
        optional = [field.name for field in fields if field.name not in required]
        _check_fields(self.type, given, required=required, optional=optional)
        for name in ("delete_when", "truncate_when"):
            if given.get(name):
                given[name] = str(SqlText.parse(given[name], f"{origin} ({name})"))
        if isinstance(given.get("unchanged"), dict):
            given["unchanged"] = {
                column: str(SqlText.parse(test, f"{origin} (unchanged)"))
                for column, test in given["unchanged"].items()
            }
        return strategy(**given)


@with_fields_of(Source, only=["branch"])
class LookupAttributes(Attributes):
    """A table that the query reads."""

    table: str
    """`namespace.table`, without the catalog."""
    asset: str | None = None
    """The key of the table's asset, as `raw/playback`. Needed unless exactly one component declares it."""
    catalog: CatalogAttributes | None = None
    """The catalog that holds the table, if that is not the IO manager's and no component names it."""

    def build(self, asset: AssetLike, catalog: IcebergCatalog | None) -> Source:
        return Source(asset, catalog=catalog, **self.given("asset", "catalog"))


@with_fields_of(Source)
class SourceAttributes(LookupAttributes):
    """A table whose changes are processed incrementally, with the options of `Source`."""

    start: str | int = "full"
    """`full`, `latest`, a snapshot id or an ISO 8601 time."""

    def build(self, asset: AssetLike, catalog: IcebergCatalog | None) -> Source:
        options = self.given("asset", "catalog", "start")
        return Source(asset, catalog=catalog, start=self._parse_start(), **options)

    def _parse_start(self) -> Any:
        text = str(self.start).strip()
        if text.lstrip("-").isdigit():
            return int(text)
        try:
            return dt.datetime.fromisoformat(text.replace("Z", "+00:00"))
        except ValueError:
            return text.lower()


@with_fields_of(Audit)
class AuditAttributes(Attributes):
    """A check on each staged batch, with the arguments of `Audit`."""

    name: str
    violations: str | None = None
    """A query over the view `staged`, inline or a `.sql` file, that returns the offending rows."""

    def build(self, table: str, folder: Path, origin: str) -> Audit:
        origin, given = f"{origin} (audit {self.name})", self.given("violations")
        if given.get("on_failure") and given.get("blocking"):
            raise DefinitionError(
                f"Audit {self.name}: an audit with on_failure never blocks a batch. Remove `blocking`."
            )
        if given.get("expect"):
            given["expect"] = str(SqlText.parse(given["expect"], origin))
        if self.violations:
            given["violations"] = audit_function(table, SqlText.load(self.violations, folder, origin))
        return Audit(**given)


class PartitionsAttributes(Attributes):
    """Dagster's partitions, with the arguments of its definition of that type."""

    type: Literal["hourly", "daily", "weekly", "monthly", "time_window", "static"]
    start_date: str | None = None
    end_date: str | None = None
    timezone: str | None = None
    fmt: str | None = None
    end_offset: int = 0
    minute_offset: int = 0
    hour_offset: int = 0
    day_offset: int | None = None
    cron_schedule: str | None = None
    partition_keys: list[str | int] = Field(default=[])

    def build(self) -> dg.PartitionsDefinition[str]:
        given = self.model_dump(exclude_unset=True, exclude_none=True, exclude={"type"})
        label, shared = f"A partitions_def of type {self.type}", ["end_date", "timezone", "fmt", "end_offset"]
        if self.type == "static":
            _check_fields(label, given, required=["partition_keys"], optional=[])
            return dg.StaticPartitionsDefinition([str(key) for key in self.partition_keys])
        if self.type == "time_window":
            _check_fields(label, given, required=["start_date", "cron_schedule", "fmt"], optional=shared)
            return dg.TimeWindowPartitionsDefinition(
                start=given.pop("start_date"), end=given.pop("end_date", None), **given
            )
        definition, offsets = _WINDOWS[self.type]
        _check_fields(label, given, required=["start_date"], optional=[*shared, *offsets])
        windows: dg.PartitionsDefinition[str] = definition(**given)
        return windows


class RetryAttributes(Attributes):
    """Dagster's `RetryPolicy`."""

    max_retries: int = 1
    delay: float | None = None
    backoff: Literal["linear", "exponential"] | None = None
    jitter: Literal["full", "plus_minus"] | None = None

    def build(self) -> dg.RetryPolicy:
        backoff = dg.Backoff[self.backoff.upper()] if self.backoff else None
        jitter = dg.Jitter[self.jitter.upper()] if self.jitter else None
        return dg.RetryPolicy(max_retries=self.max_retries, delay=self.delay, backoff=backoff, jitter=jitter)


class BackfillAttributes(Attributes):
    """Dagster's `BackfillPolicy`."""

    type: Literal["single_run", "multi_run"] = "single_run"
    max_partitions_per_run: int = 1

    def build(self) -> dg.BackfillPolicy:
        if self.type == "single_run":
            if "max_partitions_per_run" in self.model_fields_set:
                raise DefinitionError("max_partitions_per_run needs `type: multi_run`. Set that type.")
            return dg.BackfillPolicy.single_run()
        return dg.BackfillPolicy.multi_run(self.max_partitions_per_run)
