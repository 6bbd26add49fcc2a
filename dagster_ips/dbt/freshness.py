"""A check that warns when dbt has stopped building a table that a maintained model reads."""

import time
from collections.abc import Sequence

import dagster as dg

# A date spine needs a run each day. The extra hour lets a daily run be late.
_MAX_AGE_HOURS = 25


def freshness_check(key: dg.AssetKey, tables: Sequence[str], io_manager_key: str) -> dg.AssetChecksDefinition:
    """A check that dbt has built these tables lately.

    The asset shows as up to date once it has read the tables, however old they are.
    """

    @dg.asset_check(
        asset=key,
        name="dbt_inputs_are_fresh",
        description=f"dbt has built {', '.join(tables)} within {_MAX_AGE_HOURS} hours.",
        required_resource_keys={io_manager_key},
    )
    def check(context: dg.AssetCheckExecutionContext) -> dg.AssetCheckResult:
        oldest_ms, stale = (time.time() - _MAX_AGE_HOURS * 3600) * 1000, []
        with getattr(context.resources, io_manager_key).environment(context.log, context.run.run_id) as env:
            for name in tables:
                snapshots = table.snapshots.values() if (table := env.lake.find(name)) else ()
                if not any(s.timestamp_ms > oldest_ms and s.operation != "replace" for s in snapshots):
                    stale.append(name)
        problem = (
            f"dbt has not built {', '.join(stale)} for {_MAX_AGE_HOURS} hours, so this table may be stale "
            "too. Run the models that stay with dbt on a schedule."
        )
        return dg.AssetCheckResult(
            passed=not stale, severity=dg.AssetCheckSeverity.WARN, description=problem if stale else None
        )

    return check
