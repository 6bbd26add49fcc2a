"""An incremental asset from `defs.yaml` and a SQL query."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import dagster as dg
from pydantic import Field

from dagster_ips.assets.decorator import incremental_asset
from dagster_ips.assets.incremental import DEFINITION
from dagster_ips.assets.source import Source
from dagster_ips.components.attributes import (
    AuditAttributes,
    BackfillAttributes,
    LookupAttributes,
    RetryAttributes,
    SourceAttributes,
    StrategyAttributes,
)
from dagster_ips.components.base import Scalar
from dagster_ips.components.query import asset_function
from dagster_ips.components.scaffolding import AssetScaffolder
from dagster_ips.components.schedule import SCHEDULED_TAG, ScheduleAttributes, VerifyAttributes
from dagster_ips.components.sql_text import SqlText
from dagster_ips.components.tables import TableComponent
from dagster_ips.engine.strategies.external_write import ExternalWrite
from dagster_ips.errors import DefinitionError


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
    """The tables whose changes trigger a batch, by view name. Each is a name, or `table` with options."""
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
    table_properties: dict[str, Scalar] = Field(default={})
    audits: list[AuditAttributes] = Field(default=[])
    quarantine_table: str | None = None
    """Where audits with `on_failure: quarantine` put rows. By default `table` followed by `_quarantine`."""
    fallback: Literal["full_refresh", "fail"] = "full_refresh"
    linger_seconds: float = 0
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
        strategy = self.strategy.build(origin)
        tables = context.component_tree.get_all_components(TableComponent)  # type: ignore[type-abstract]
        sources = _build_sources(self.sources, SourceAttributes, tables, context.project_root)
        lookups = _build_sources(self.lookups, LookupAttributes, tables, context.project_root)
        text = SqlText.load(self.query, context.path, f"{origin} (query)")
        ranges = {name: source.range_columns for name, source in sources.items()}
        arguments = self.asset_arguments()
        # Under any other strategy, a batch notices an edit by the query's plan.
        version = text.version if isinstance(strategy, ExternalWrite) else None
        if self.schedule:
            arguments["tags"][SCHEDULED_TAG] = "true"
        if self.backfill_policy:
            arguments["backfill_policy"] = self.backfill_policy.build()
        asset = incremental_asset(
            self.table,
            sources=sources,
            lookups=lookups,
            strategy=strategy,
            partition_by=self.partition_by,
            partition_expr=self.partition_expr,
            table_properties=self.table_properties,
            audits=[audit.build(self.table, context.path, origin) for audit in self.audits],
            quarantine_table=self.quarantine_table,
            fallback=self.fallback,
            linger_seconds=self.linger_seconds,
            previous_keys=self.previous_keys,
            code_version=version if self.code_version is None else str(self.code_version),
            automation_condition=self.template_value("automation_condition", dg.AutomationCondition),
            retry_policy=self.retry_policy.build() if self.retry_policy else None,
            op_tags=self.op_tags,
            pool=self.pool,
            **arguments,
        )(asset_function(self.table, text, strategy, sources=ranges, lookups=list(lookups)))
        schedule = ScheduleAttributes(cron=self.schedule) if isinstance(self.schedule, str) else self.schedule
        verify = VerifyAttributes(cron=self.verify) if isinstance(self.verify, str) else self.verify
        schedules = [schedule.build(asset, has_verify_check=verify is not None)] if schedule else []
        own = dg.Definitions(assets=[asset], schedules=schedules)
        return dg.Definitions.merge(own, verify.build(asset)) if verify else own


def _build_sources(
    given: Mapping[str, str | LookupAttributes],
    model: type[LookupAttributes],
    components: Sequence[TableComponent],
    root: Path,
) -> dict[str, Source]:
    tables = {}
    for name, entry in given.items():
        table = model(table=entry) if isinstance(entry, str) else entry
        found = [
            component
            for component in components
            if component.table == table.table and table.asset in (None, component.asset_key.to_user_string())
        ]
        if table.asset is None and not found:
            raise DefinitionError(
                f"{table.table}: no component declares this table, which the query reads as {name!r}. The "
                f"declared tables are {sorted({each.table for each in components})}. Correct the name, add "
                "an IcebergSourceComponent for the table, or give the key of its asset as `asset`."
            )
        catalogs = [component.own_catalog(root) for component in found]
        if len({catalog and catalog.name for catalog in catalogs}) > 1:
            raise DefinitionError(
                f"{table.table}: components declare it in several catalogs. Say which one {name!r} reads, by "
                f"giving one of {[each.asset_key.to_user_string() for each in found]} as `asset`."
            )
        catalog = table.catalog.build(root) if table.catalog else catalogs[-1] if found else None
        tables[name] = table.build(table.asset or found[-1].upstream_spec(), catalog)
    return tables
