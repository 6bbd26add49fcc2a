"""An incremental asset from `defs.yaml` and a SQL query."""

from typing import Any, Literal

import dagster as dg
from pydantic import Field

from dagster_ips.assets.incremental import DEFINITION
from dagster_ips.assets.sql.asset import sql_asset
from dagster_ips.assets.sql.text import SqlText
from dagster_ips.batch.definition import ExistingRows
from dagster_ips.components.attributes import (
    AuditAttributes,
    BackfillAttributes,
    LookupAttributes,
    RetryAttributes,
    SourceAttributes,
    StrategyAttributes,
)
from dagster_ips.components.base import Scalar
from dagster_ips.components.scaffolding import AssetScaffolder
from dagster_ips.components.schedule import SCHEDULED_TAG, ScheduleAttributes, VerifyAttributes
from dagster_ips.components.tables import TableComponent
from dagster_ips.components.view import build_inputs


@dg.scaffold_with(AssetScaffolder)
class IncrementalAssetComponent(TableComponent):
    """An Iceberg table that is maintained incrementally as the result of a Spark SQL query.

    The YAML form of `incremental_asset`. `table`, `sources` and `query` are required. Each table that the
    query reads needs a component of its own, or the key of its asset as `asset`.

    Raises:
        DefinitionError: At load, if an attribute is invalid, no component declares a table, or the SQL is
            not one statement that reads every source. The message names the file and line.
        IPSError: In a run, if Spark rejects the SQL. The message names the line of the query.

    Example:
        ```yaml
        type: dagster_ips.IcebergSourceComponent
        attributes:
          table: raw.plays
        ---
        type: dagster_ips.IncrementalAssetComponent
        attributes:
          table: analytics.totals
          sources: {plays: raw.plays}
          query: SELECT account, sum(seconds) AS seconds FROM plays GROUP BY account
        ```
    """

    sources: dict[str, str | SourceAttributes]
    """The tables and views whose changes trigger a batch, by name in the query. A table may have options."""
    strategy: StrategyAttributes = Field(default=StrategyAttributes(type="Auto"))
    """How the target is updated. By default the incremental plan is derived from the query."""
    query: str
    """Spark SQL over the views, or the name of a `.sql` file beside this one."""
    lookups: dict[str, str | LookupAttributes] = Field(default={})
    """Reference tables, by view name. A change to a lookup does not update existing rows."""
    partition_by: str | list[str] = Field(default=[])
    """The target's Iceberg partitioning, as in Spark DDL: `days(ts)`."""
    partition_expr: str | None = None
    """With `partitions_def`, the column or SQL expression that gives a row's partition."""
    frozen: str | None = None
    """A SQL condition on the target's columns. Only a backfill changes or removes the rows that meet it."""
    table_properties: dict[str, Scalar] = Field(default={})
    audits: list[AuditAttributes] = Field(default=[])
    quarantine_table: str | None = None
    """Where audits with `on_failure: quarantine` put rows. By default `table` followed by `_quarantine`."""
    fallback: Literal["full_refresh", "fail"] = "full_refresh"
    existing_rows: ExistingRows = "refuse"
    """What the first run does if another program has filled the table."""
    linger_seconds: float = 0
    clock_interval_seconds: float = 3600
    """How old a value that moves all the time, such as `now()`, may get before the sensor launches a run."""
    previous_keys: str | list[str] = Field(default=[])
    """The asset's keys before a rename, as `a/b`. The asset keeps the cursor and pins stored under them."""
    code_version: str | int | None = None
    """Changing it rebuilds the target. If it is not set, so does an edit of the query other than comments."""
    schedule: str | ScheduleAttributes | None = None
    """A cron expression, or `cron` with options. The sensor then skips this asset."""
    verify: str | VerifyAttributes | None = None
    """A cron expression on which an asset check runs `verify`, or `cron` with options such as a sample."""
    automation_condition: Any = None
    """A template that gives an `AutomationCondition`."""
    retry_policy: RetryAttributes | None = None
    backfill_policy: BackfillAttributes | None = None
    op_tags: dict[str, Any] = Field(default={})
    pool: str | None = None

    def upstream_spec(self) -> dg.AssetSpec:
        # This metadata tells a downstream asset that it can inherit a watermark from this one.
        return super().upstream_spec().merge_attributes(metadata={DEFINITION: self.strategy.type})

    def definitions(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        origin = self.origin(context)
        arguments = self.asset_arguments()
        if self.schedule:
            arguments["tags"][SCHEDULED_TAG] = "true"
        if self.backfill_policy:
            arguments["backfill_policy"] = self.backfill_policy.build()
        asset = sql_asset(
            self.table,
            SqlText.load(self.query, context.path, f"{origin} (query)"),
            sources=build_inputs(self.sources, SourceAttributes, context),
            lookups=build_inputs(self.lookups, LookupAttributes, context),
            strategy=self.strategy.build(origin),
            partition_by=self.partition_by,
            partition_expr=self.partition_expr,
            table_properties=self.table_properties,
            audits=[audit.build(self.table, context.path, origin) for audit in self.audits],
            quarantine_table=self.quarantine_table,
            frozen=self.frozen,
            fallback=self.fallback,
            existing_rows=self.existing_rows,
            linger_seconds=self.linger_seconds,
            clock_interval_seconds=self.clock_interval_seconds,
            previous_keys=self.previous_keys,
            code_version=None if self.code_version is None else str(self.code_version),
            automation_condition=self.template_value("automation_condition", dg.AutomationCondition),
            retry_policy=self.retry_policy.build() if self.retry_policy else None,
            op_tags=self.op_tags,
            pool=self.pool,
            **arguments,
        )
        schedule = ScheduleAttributes(cron=self.schedule) if isinstance(self.schedule, str) else self.schedule
        verify = VerifyAttributes(cron=self.verify) if isinstance(self.verify, str) else self.verify
        schedules = [schedule.build(asset, has_verify_check=verify is not None)] if schedule else []
        own = dg.Definitions(assets=[asset], schedules=schedules)
        return dg.Definitions.merge(own, verify.build(asset)) if verify else own
