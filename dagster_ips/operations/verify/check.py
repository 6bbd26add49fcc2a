"""`verify` as a Dagster asset check, with a schedule."""

from collections.abc import Mapping, Sequence
from typing import Any

import dagster as dg

from dagster_ips.assets.incremental import VERIFY_CHECK, incremental_assets
from dagster_ips.assets.metadata import markdown_table, snapshot_text
from dagster_ips.assets.op_builder import op_name
from dagster_ips.assets.step import io_manager
from dagster_ips.errors import DefinitionError
from dagster_ips.operations.project import Asset
from dagster_ips.operations.verify.command import Verification, verify_asset
from dagster_ips.operations.verify.options import Options


def build_verify_check(
    asset: dg.AssetsDefinition,
    *,
    cron_schedule: str | None = None,
    execution_timezone: str | None = None,
    default_status: dg.DefaultScheduleStatus = dg.DefaultScheduleStatus.RUNNING,
    name: str = "verify",
    ignore: Sequence[str] = (),
    tolerance: float = 0,
    sample_keys: int | None = None,
    sample_partitions: int | None = None,
    config: Mapping[str, Any] | None = None,
) -> dg.Definitions:
    """Build an asset check that runs `verify`, and shows the rows that differ. The sensor's runs skip it.

    Args:
        asset: An incremental asset that does not use `ExternalWrite`.
        cron_schedule: When the check runs. With `None` it runs only when it is launched.
        execution_timezone: The schedule's time zone. By default UTC.
        default_status: Whether the schedule runs before someone turns it on.
        name: The check's name.
        ignore: Columns to leave out, as for `verify`.
        tolerance: By how much floating-point numbers may differ, as for `verify`.
        sample_keys: Compare only this many keys, which are drawn again in each run.
        sample_partitions: Compare only this many partitions, which are drawn again in each run.
        config: The function's config, as in a run's `ops.<op>.config`.

    Returns:
        The check, a job that runs it alone, and any schedule. Merge them into your `Definitions`.

    Raises:
        DefinitionError: If the asset cannot be verified, an audit has the name, or an argument is out of
            range.

    Example:
        ```python
        import dagster as dg
        from pyspark.sql import DataFrame

        import dagster_ips as ips

        plays = ips.iceberg_source("raw.plays")

        @ips.incremental_asset("analytics.listeners", sources={"plays": plays})
        def listeners(plays: DataFrame) -> DataFrame:
            return plays.select("account").distinct()

        manager = ips.IPSIOManager(catalog=ips.IcebergCatalog.local("warehouse"))
        defs = dg.Definitions.merge(
            dg.Definitions(assets=[plays, listeners], resources={"ips": manager}),
            ips.build_verify_check(listeners, cron_schedule="0 5 * * *", sample_keys=1000),
        )
        ```
    """
    found = incremental_assets([asset]) if isinstance(asset, dg.AssetsDefinition) else {}
    if not found or not found[asset.key][1].definition.output:
        raise DefinitionError(
            f"{getattr(asset, 'key', asset)}: only an incremental asset that returns a DataFrame can be "
            "verified. Pass the object that @incremental_asset returns."
        )
    incremental, keys = found[asset.key][1], set(asset.op.required_resource_keys)
    table = incremental.definition.table
    options = Options(
        ignore=ignore, tolerance=tolerance, sample_keys=sample_keys, sample_partitions=sample_partitions
    )
    if sample_partitions and asset.partitions_def is None:
        raise DefinitionError(f"{table}: it has no partitions_def to sample. Use sample_keys.")
    if name in (key.name for key in asset.check_keys):
        raise DefinitionError(f"{table}: an audit is named {name!r} too. Give the check another name.")
    if cron_schedule is None and execution_timezone:
        raise DefinitionError(f"{table}: execution_timezone does nothing without cron_schedule. Remove it.")

    @dg.asset_check(
        asset=asset.key,
        name=name,
        description=f"{'A sample of the' if options.is_sample else 'The'} table equals the function over its "
        "sources at the cursors.",
        required_resource_keys=keys,
        resource_defs=dict(asset.resource_defs) or None,
        metadata={VERIFY_CHECK: True},
    )
    def check(context: dg.AssetCheckExecutionContext) -> dg.AssetCheckResult:
        given = {key: getattr(context.resources, key) for key in keys}
        resources = {key: _as_it_is(value) for key, value in given.items()}
        manager = io_manager(table, incremental.io_manager_key, given)
        with manager.environment(context.log, context.run.run_id) as env:
            chosen = Asset(asset, incremental, resources)
            return _check_result(verify_asset(env, chosen, options, config, context.log.info))

    stem = f"{op_name(asset.key)}_{name}"
    job = dg.define_asset_job(
        f"{stem}_job", dg.AssetSelection.checks(check), description=f"Verifies {table}."
    )
    if cron_schedule is None:
        return dg.Definitions(asset_checks=[check], jobs=[job])
    schedule = dg.ScheduleDefinition(
        name=f"{stem}_schedule",
        job=job,
        cron_schedule=cron_schedule,
        execution_timezone=execution_timezone,
        default_status=default_status,
    )
    return dg.Definitions(asset_checks=[check], jobs=[job], schedules=[schedule])


def _as_it_is(resource: object) -> dg.ResourceDefinition:
    """Wrap an initialized resource, for the inner run that gives the function its context."""
    if isinstance(resource, dg.IOManager):
        return dg.IOManagerDefinition.hardcoded_io_manager(resource)
    return dg.ResourceDefinition.hardcoded_resource(resource)


def _check_result(found: Verification) -> dg.AssetCheckResult:
    if found.result == "skipped":
        description = f"Nothing was compared, as {found.reason}."
        return dg.AssetCheckResult(passed=False, severity=dg.AssetCheckSeverity.WARN, description=description)
    facts: dict[str, Any] = {
        name: getattr(found, name) for name in ("stored_rows", "expected_rows", "missing_rows", "extra_rows")
    }
    optional = {
        "missing_sample": found.missing_sample and markdown_table(found.missing_sample),
        "extra_sample": found.extra_sample and markdown_table(found.extra_sample),
        "missing_columns": ", ".join(found.missing_columns),
        "extra_columns": ", ".join(found.extra_columns),
        "exceptions": " ".join(found.exceptions),
        "target_snapshot": snapshot_text(found.target_snapshot),
    }
    facts |= {name: value for name, value in optional.items() if value}
    return dg.AssetCheckResult(
        passed=found.result == "equal",
        description=f"{found.result.capitalize()}: {found.scope}.",
        metadata={f"dagster_ips/{name}": value for name, value in facts.items()},
    )
