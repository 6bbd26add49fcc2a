"""Check the promise: the target equals the function over the sources at the cursors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import dagster as dg

from dagster_ips.assets.op_builder import parameter_hints
from dagster_ips.assets.partitions import selected
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.inputs import Function
from dagster_ips.errors import IPSError
from dagster_ips.operations.project import Asset, Defs, Key, Project, explain
from dagster_ips.operations.verify import recompute as verification
from dagster_ips.spark.partitions import Partitions
from dagster_ips.spark.rows import Sample

_RANGE = "..."


@dataclass(frozen=True)
class Verification:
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
    """
    keys = [partitions] if isinstance(partitions, str) else list(partitions)
    if samples < 0:
        raise IPSError(f"samples is {samples}. Give 0 or more.")
    results = []
    with Project(defs) as project:
        for asset in project.select(asset_key):
            blank = Verification(asset.key, asset.definition.table, "skipped")
            try:
                if keys and asset_key is None and asset.assets_def.partitions_def is None:
                    results.append(replace(blank, reason="it is not partitioned"))
                else:
                    check = _Check(asset, blank, _partitions(asset, keys), samples, progress)
                    results.append(check.run(project.environment(asset), config))
            except Exception as error:
                results.append(replace(blank, result="error", reason=project.describe(asset, error)))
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


@dataclass(frozen=True)
class _Check:
    asset: Asset
    blank: Verification
    partitions: Partitions | None
    samples: int
    progress: Callable[[str, str], None] | None

    def _tell(self, step: str) -> None:
        if self.progress:
            self.progress(self.asset.key, step)

    def run(self, env: Environment, config: Mapping[str, Any] | None) -> Verification:
        incremental = self.asset.incremental
        if incremental.definition.output is None:
            return replace(self.blank, reason="under ExternalWrite the function writes by itself")
        if not incremental.other_parameters:
            return self._compare(env, incremental.bind({}))
        return _as_in_a_run(self.asset, config, lambda given: self._compare(env, incremental.bind(given)))

    def _compare(self, env: Environment, function: Function) -> Verification:
        self._tell("reading cursors")
        plan = env.plan(self.asset.definition)
        if plan.stored.lost:
            raise IPSError(
                f"{self.blank.table}: it cannot be verified, as {plan.stored.lost}. Run the asset first."
            )
        if plan.cursor is None or plan.target is None:
            return replace(self.blank, reason="it has no cursor yet")
        found = verification.verify(
            env, plan, function, self.partitions, samples=self.samples, progress=self._tell
        )
        rows = found.difference
        differs = rows.missing_rows or rows.extra_rows or found.missing_columns or found.extra_columns
        return replace(
            self.blank,
            result="different" if differs else "equal",
            target_snapshot=plan.target.head,
            partitions=tuple(self.partitions.keys) if self.partitions else (),
            missing_columns=found.missing_columns,
            extra_columns=found.extra_columns,
            exceptions=tuple(verification.exceptions(plan, env.sessions.time_zone())),
            **asdict(rows),
        )


def _as_in_a_run(
    asset: Asset, config: Mapping[str, Any] | None, use: Callable[[Mapping[str, Any]], Verification]
) -> Verification:
    """Dagster makes a context, config and resources only for a run, so one is held on a scratch instance."""
    op, names = asset.assets_def.op, asset.incremental.other_parameters
    spec = next(iter(asset.assets_def.specs))
    ended: list[Verification | Exception] = []

    def body(context: dg.AssetExecutionContext, **given: Any) -> Iterator[dg.MaterializeResult[None]]:
        resources = {
            name: getattr(context.resources, name) for name in names if name in op.required_resource_keys
        }
        try:
            ended.append(use({**resources, **given, "context": context}))
        except Exception as error:
            ended.append(error)
        yield dg.MaterializeResult()

    hints: dict[str, Any] = {"context": dg.AssetExecutionContext}
    if "config" in names:
        hints["config"] = parameter_hints(asset.incremental.function)["config"]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind, annotation=hint) for name, hint in hints.items()]
    body.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    body.__annotations__ = hints
    schema: Any = None if "config" in names else op.config_schema.as_field()
    stand_in = dg.multi_asset(
        name=op.name,
        specs=[
            dg.AssetSpec(spec.key, metadata=spec.metadata, code_version=spec.code_version, tags=spec.tags)
        ],
        required_resource_keys=set(op.required_resource_keys),
        config_schema=schema,
    )(body)
    run_config: dict[str, Any] = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
    if config is not None:
        run_config["ops"] = {op.name: {"config": dict(config)}}
    try:
        dg.materialize([stand_in], resources=asset.resources, run_config=run_config)
    except dg.DagsterError as error:
        raise IPSError(
            f"{asset.definition.table}: the function's config or resources could not be set up: "
            f"{explain(error)} Give verify the config and the environment variables that runs have."
        ) from None
    if isinstance(ended[0], Exception):
        raise ended[0]
    return ended[0]
