"""Check that a target equals the function over the sources at the cursors."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from dagster_ips.assets.partitions import selected
from dagster_ips.batch.environment import Environment
from dagster_ips.errors import IPSError
from dagster_ips.iceberg import schema
from dagster_ips.operations.project import Asset, Defs, Key, Project
from dagster_ips.operations.run_context import as_in_a_run
from dagster_ips.operations.verify import recompute
from dagster_ips.operations.verify.options import Options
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
    ignored_columns: tuple[str, ...] = ()
    """The columns in `ignore`, and the non-deterministic columns."""
    sampled_keys: int | None = None
    sampled_by: tuple[str, ...] = ()
    """The key columns of the sample."""
    seed: int | None = None
    """Pass it to `verify` to draw the same sample again, as long as the tables have not changed."""
    frozen: str | None = None
    """The condition of the frozen rows, which were left out."""

    @property
    def scope(self) -> str:
        """What was compared, in words."""
        parts = [
            f"{self.stored_rows:,} row{'s' * (self.stored_rows != 1)} stored, {self.expected_rows:,} expected"
        ]
        if self.partitions:
            parts.append(f"in {len(self.partitions):,} partition{'s' * (len(self.partitions) != 1)}")
        if self.sampled_keys is not None:
            parts.append(f"for a sample of {self.sampled_keys:,} by {', '.join(self.sampled_by)}")
        if self.frozen:
            parts.append("without the frozen rows")
        if self.seed is not None:
            parts.append(f"seed {self.seed}")
        return ", ".join(parts + [f"ignoring {', '.join(self.ignored_columns)}"] * bool(self.ignored_columns))


def verify(
    defs: Defs,
    asset_key: Key | None = None,
    *,
    partitions: Sequence[str] = (),
    config: Mapping[str, Any] | None = None,
    samples: int = 10,
    progress: Callable[[str, str], None] | None = None,
    ignore: Sequence[str] = (),
    tolerance: float = 0,
    sample_keys: int | None = None,
    sample_partitions: int | None = None,
    seed: int | None = None,
) -> tuple[Verification, ...]:
    """Compare each target with its function over the whole sources at the committed cursors.

    With no sample it costs as much as a full refresh. It changes no table. Runs may go on meanwhile.

    Args:
        defs: The definitions, or a list of several code locations'.
        asset_key: Such as `"analytics/playback_daily"`. By default every incremental asset.
        partitions: Compare only these partition keys. `"2026-01-01...2026-01-07"` is a range.
        config: The function's config, as in a run's `ops.<op>.config`.
        samples: How many missing rows, and how many extra ones, to return.
        progress: Called with an asset's key and what is being done for it.
        ignore: Columns to leave out. Columns of the current time or random values are always left out.
        tolerance: By how much floating-point numbers may differ: relatively, or absolutely below 1.
        sample_keys: Compare only the rows of up to this many keys, drawn at random.
        sample_partitions: Compare only this many of Dagster's partitions, drawn at random.
        seed: The `seed` of an earlier result, to draw the same sample.

    Returns:
        A result for each asset. If one cannot be compared, its result is `error`, and the rest still run.

    Raises:
        IPSError: If no incremental asset has the key, or an argument is out of range.

    Example:
        ```python
        from my_project import defs

        import dagster_ips as ips

        (totals,) = ips.verify(defs, "playback/totals")
        assert totals.result == "equal", (totals.missing_sample, totals.extra_sample)
        ```
    """
    options = Options(
        partitions=partitions,
        ignore=ignore,
        tolerance=tolerance,
        sample_keys=sample_keys,
        sample_partitions=sample_partitions,
        seed=seed,
        samples=samples,
    )
    if seed is not None and not options.is_sample:
        raise IPSError("seed only chooses a sample. Give sample_keys or sample_partitions with it.")
    report = progress or (lambda key, step: None)
    results = []
    with Project(defs) as project:
        chosen = project.select(asset_key)
        present = {asset.key: _columns_of(project, asset, options.ignore) for asset in chosen}
        # An ignored column need not exist in every asset. If it exists in none, each reports an error.
        unknown = [name for name in options.ignore if not any(name in own for own in present.values())]
        for asset in chosen:
            result = partial(Verification, asset.key, asset.definition.table)
            by_partition = options.partitions or sample_partitions
            try:
                if by_partition and asset_key is None and asset.assets_def.partitions_def is None:
                    results.append(result("skipped", "it is not partitioned"))
                else:
                    own = replace(options, ignore=[*present[asset.key], *unknown])
                    env = project.environment(asset)
                    results.append(verify_asset(env, asset, own, config, partial(report, asset.key)))
            except Exception as error:
                results.append(result("error", project.describe(asset, error)))
    return tuple(results)


def _columns_of(project: Project, asset: Asset, names: Sequence[str]) -> list[str]:
    """The columns among `names` that the target has. `verify_asset` reports a failure to read the target."""
    with suppress(IPSError):
        if names and (target := project.environment(asset).lake.find(asset.definition.table)):
            return [name for name in names if schema.find(target.fields, name.strip())]
    return []


def verify_asset(
    env: Environment,
    asset: Asset,
    options: Options,
    config: Mapping[str, Any] | None,
    progress: Callable[[str], None],
) -> Verification:
    if options.is_sample and options.seed is None:
        options = replace(options, seed=random.randrange(2**31))
    chosen = _partitions(asset, options)
    if asset.definition.output is None:
        reason = "under ExternalWrite the function writes by itself"
        return Verification(asset.key, asset.definition.table, "skipped", reason)
    return as_in_a_run(env, asset, config, partial(_compare, env, asset, chosen, options, progress))


def _partitions(asset: Asset, options: Options) -> Partitions | None:
    partitions_def, table = asset.assets_def.partitions_def, asset.definition.table
    if not (options.partitions or options.sample_partitions):
        return None
    if partitions_def is None:
        raise IPSError(f"{table}: it has no partitions_def. Verify it whole, or by a sample of keys.")
    known = list(partitions_def.get_partition_keys())
    keys = [] if options.partitions else known
    for text in options.partitions:
        ends = [text] if text in known else text.split(_RANGE, 1)
        if not set(ends) <= set(known) or known.index(ends[0]) > known.index(ends[-1]):
            span = f"from {known[0]} to {known[-1]}" if known else "once it has some"
            raise IPSError(f"{table}: {text!r} is not a partition or a range of them. Use keys {span}.")
        keys += known[known.index(ends[0]) : known.index(ends[-1]) + 1]
    keys = list(dict.fromkeys(keys))
    if options.sample_partitions and options.sample_partitions < len(keys):
        drawn = set(random.Random(options.seed).sample(keys, options.sample_partitions))
        keys = [key for key in keys if key in drawn]
    return selected(partitions_def, keys) if keys else None


def _compare(
    env: Environment,
    asset: Asset,
    partitions: Partitions | None,
    options: Options,
    progress: Callable[[str], None],
    given: Mapping[str, Any],
) -> Verification:
    """Verify one asset. `given` holds the function's context, config and resources."""
    progress("reading cursors")
    plan, table = env.plan(asset.incremental.definition_for(given)), asset.definition.table
    if plan.stored.lost:
        raise IPSError(f"{table}: it cannot be verified, as {plan.stored.lost}. Run the asset first.")
    if plan.cursor is None or plan.target is None:
        return Verification(asset.key, table, "skipped", "it has no cursor yet")
    function = asset.incremental.bind(given)
    found = recompute.compare_with_target(env, plan, function, options, partitions, progress)
    return Verification(
        asset.key,
        table,
        "different" if found.difference.exists else "equal",
        target_snapshot=plan.target.head,
        partitions=tuple(partitions.keys) if partitions else (),
        exceptions=tuple(recompute.exceptions(env, plan)),
        ignored_columns=found.ignored_columns,
        sampled_keys=found.sample.keys.count if found.sample else None,
        sampled_by=tuple(found.sample.columns) if found.sample else (),
        seed=options.seed,
        frozen=plan.frozen.condition if plan.frozen else None,
        **asdict(found.difference),
    )
