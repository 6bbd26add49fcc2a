"""Check that a target equals the function over the sources at the cursors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from dagster_ips.assets.partitions import selected
from dagster_ips.batch.environment import Environment
from dagster_ips.errors import IPSError
from dagster_ips.operations.project import Asset, Defs, Key, Project
from dagster_ips.operations.run_context import as_in_a_run
from dagster_ips.operations.verify import recompute
from dagster_ips.spark.partitions import Partitions
from dagster_ips.spark.rows import Sample

_RANGE = "..."


@dataclass(frozen=True)
class Verification:
    """How one target compares with its function's result over the whole sources."""

    asset_key: str
    table: str
    result: str
    """`equal`, `different`, `skipped` or `error`."""
    reason: str = ""
    target_snapshot: int | None = None
    partitions: tuple[str, ...] = ()
    expected_rows: int = 0
    stored_rows: int = 0
    missing_rows: int = 0
    """In the function's result, and not in the target."""
    extra_rows: int = 0
    missing_sample: Sample = ()
    extra_sample: Sample = ()
    missing_columns: tuple[str, ...] = ()
    extra_columns: tuple[str, ...] = ()
    exceptions: tuple[str, ...] = ()
    """The user's own choices that can explain a difference."""


def verify(
    defs: Defs,
    asset_key: Key | None = None,
    *,
    partitions: Sequence[str] = (),
    config: Mapping[str, Any] | None = None,
    samples: int = 10,
    progress: Callable[[str, str], None] | None = None,
) -> tuple[Verification, ...]:
    """Compare each target with its function over the whole sources at the committed cursors.

    It costs as much as a full refresh, and changes no table. Runs may go on meanwhile.

    Args:
        defs: The definitions, or a list of several code locations'.
        asset_key: Such as `"analytics/playback_daily"`. By default every incremental asset.
        partitions: Compare only these partition keys. `"2026-01-01...2026-01-07"` is a range.
        config: The function's config, as in a run's `ops.<op>.config`.
        samples: How many missing rows, and how many extra ones, to return.
        progress: Called with an asset's key and what is being done for it.

    Returns:
        A result for each asset. One that cannot be compared has the result `error`, and hides no other.

    Raises:
        IPSError: If no incremental asset has the key, or `samples` is negative.

    Example:
        ```python
        from my_project import defs

        import dagster_ips as ips

        (totals,) = ips.verify(defs, "playback/totals")
        assert totals.result == "equal", (totals.missing_sample, totals.extra_sample)
        ```
    """
    keys = [partitions] if isinstance(partitions, str) else list(partitions)
    if samples < 0:
        raise IPSError(f"samples is {samples}. Give 0 or more.")
    report = progress or (lambda key, step: None)
    results = []
    with Project(defs) as project:
        for asset in project.select(asset_key):
            result = partial(Verification, asset.key, asset.definition.table)
            try:
                if keys and asset_key is None and asset.assets_def.partitions_def is None:
                    results.append(result("skipped", "it is not partitioned"))
                    continue
                chosen, env = _partitions(asset, keys), project.environment(asset)
                compare = partial(_compare, env, asset, chosen, samples, partial(report, asset.key))
                if asset.definition.output is None:
                    results.append(result("skipped", "under ExternalWrite the function writes by itself"))
                else:
                    results.append(as_in_a_run(asset, config, compare))
            except Exception as error:
                results.append(result("error", project.describe(asset, error)))
    return tuple(results)


def _partitions(asset: Asset, given: Sequence[str]) -> Partitions | None:
    partitions_def, table = asset.assets_def.partitions_def, asset.definition.table
    if not given:
        return None
    if partitions_def is None:
        raise IPSError(f"{table}: it has no partitions_def. Verify it whole.")
    known = list(partitions_def.get_partition_keys())
    keys = []
    for text in given:
        ends = [text] if text in known else text.split(_RANGE, 1)
        if not set(ends) <= set(known) or known.index(ends[0]) > known.index(ends[-1]):
            span = f"from {known[0]} to {known[-1]}" if known else "once it has some"
            raise IPSError(f"{table}: {text!r} is not a partition or a range of them. Use keys {span}.")
        keys += known[known.index(ends[0]) : known.index(ends[-1]) + 1]
    return selected(partitions_def, list(dict.fromkeys(keys)))


def _compare(
    env: Environment,
    asset: Asset,
    partitions: Partitions | None,
    samples: int,
    progress: Callable[[str], None],
    given: Mapping[str, Any],
) -> Verification:
    """Verify one asset. `given` holds the function's context, config and resources."""
    progress("reading cursors")
    plan, table = env.plan(asset.definition), asset.definition.table
    if plan.stored.lost:
        raise IPSError(f"{table}: it cannot be verified, as {plan.stored.lost}. Run the asset first.")
    if plan.cursor is None or plan.target is None:
        return Verification(asset.key, table, "skipped", "it has no cursor yet")
    function = asset.incremental.bind(given)
    found = recompute.compare_with_target(env, plan, function, partitions, samples=samples, progress=progress)
    differs = found.missing_rows or found.extra_rows or found.missing_columns or found.extra_columns
    return Verification(
        asset.key,
        table,
        "different" if differs else "equal",
        target_snapshot=plan.target.head,
        partitions=tuple(partitions.keys) if partitions else (),
        exceptions=tuple(recompute.exceptions(env, plan)),
        **asdict(found),
    )
