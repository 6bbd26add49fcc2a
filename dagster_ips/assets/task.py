"""What a run asks of one asset, and the reports on that work. They are plain data, which Pipes can carry."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import dagster as dg

from dagster_ips.assets import partitions, run_tags, summary
from dagster_ips.assets.metadata import batch_metadata
from dagster_ips.assets.whole_table import read_whole
from dagster_ips.batch.capture.inputs import Function
from dagster_ips.batch.decide.decision import FULL_REFRESH_TAG, Mode, Plan
from dagster_ips.batch.decide.request import Request
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.outcome import Outcome
from dagster_ips.batch.run import run
from dagster_ips.errors import IPSError
from dagster_ips.spark.audits import AuditError, AuditResult, run_audit
from dagster_ips.spark.partitions import Partitions
from dagster_ips.spark.row_counts import PartitionValues


@dataclass(frozen=True)
class SourceConfig:
    """The run config of one source. An incremental asset's input loads as this, and not as a table."""

    to_snapshot: int | None = None
    icdc_table: str | None = None
    from_snapshot: str | None = None
    has_ranges: bool = False
    full_refresh: bool = False
    discard_history: bool = False

    @classmethod
    def parse(cls, name: str, config: Mapping[str, Any]) -> SourceConfig:
        start, bound = config.get("from_snapshot"), config.get("to_snapshot")
        try:
            return cls(
                to_snapshot=None if bound in (None, "") else int(str(bound)),
                icdc_table=config.get("icdc_table"),
                from_snapshot=None if start in (None, "") else str(start),
                has_ranges=bool(config.get("ranges")),
                full_refresh=bool(config.get("full_refresh")),
                discard_history=bool(config.get("discard_history")),
            )
        except ValueError:
            raise IPSError(
                f"{name}: to_snapshot is {bound!r} in the run config. Give a snapshot id, or none."
            ) from None


@dataclass(frozen=True)
class Task:
    configs: Mapping[str, SourceConfig]
    """The run config of each source, by the source's name."""
    tags: Mapping[str, str]
    partition_keys: Sequence[str] = ()
    """The partitions to backfill."""
    only_audits: Sequence[str] | None = None
    """The names of the audits to run, if the run selects only checks and not the asset."""

    @classmethod
    def of(
        cls, context: dg.AssetExecutionContext, spec: dg.AssetSpec, configs: Mapping[str, SourceConfig]
    ) -> Task:
        """The task for one asset of the context's run, which need not be the asset of this step."""
        task = cls(configs, dict(context.run.tags))
        has_keys = context.has_partition_key or context.has_partition_key_range
        if spec.partitions_def and has_keys and task.is_manual:
            keys = spec.partitions_def.get_partition_keys_in_range(context.partition_key_range)
            return replace(task, partition_keys=keys)
        return task

    @property
    def is_manual(self) -> bool:
        return run_tags.BATCH_TAG not in self.tags

    def arguments(
        self, definition: Definition, spec: dg.AssetSpec
    ) -> tuple[Definition, Request, Partitions | None]:
        """The definition, request and backfill with which to plan the run's first batch."""
        table, configs = definition.table, self.configs.values()
        if any(c.discard_history for c in configs) or run_tags.may_discard_history(table, self.tags):
            definition = replace(definition, may_discard_history=True)
        request = Request(
            full_refresh=run_tags.wants_full_refresh(table, self.tags)
            or any(c.full_refresh for c in configs),
            up_to={name: c.to_snapshot for name, c in self.configs.items() if c.to_snapshot is not None},
            ignores_clock_interval=True,
        )
        if spec.partitions_def and self.partition_keys:
            return definition, request, partitions.selected(spec.partitions_def, self.partition_keys)
        return definition, request, None


@dataclass(frozen=True)
class BatchReport:
    """A batch that was published, or that found nothing to do."""

    mode: Mode
    snapshot: int | None
    metadata: Mapping[str, Any]
    changed_values: PartitionValues | None
    is_idle: bool
    """Whether the batch changed nothing, or only the cursor."""
    is_last: bool
    is_logged: bool = False
    """Whether Dagster has the batch's materializations already."""

    @classmethod
    def of(cls, outcome: Outcome, spec: dg.AssetSpec, *, is_last: bool) -> BatchReport:
        values = outcome.changed_values
        changed = len(partitions.changed_keys(spec.partitions_def, values)) if spec.partitions_def else None
        metadata, is_idle = batch_metadata(outcome, changed), summary.is_idle(outcome)
        return cls(outcome.plan.mode, outcome.snapshot, metadata, values, is_idle, is_last)


@dataclass(frozen=True)
class AuditReport:
    """The audits' results over all of a task's batches. It is the task's last report."""

    results: Sequence[AuditResult] = ()
    blocked_branch: str | None = None
    """The branch that holds a batch that an audit stopped. `blocked_values` are that batch's partitions."""
    blocked_values: PartitionValues | None = None


Report = BatchReport | AuditReport


@runtime_checkable
class Driver(Protocol):
    """Runs a step's task in another process."""

    def perform(
        self, context: dg.AssetExecutionContext, env: Environment, definition: Definition, task: Task
    ) -> Iterator[Report]: ...

    def forget(self, run_id: str) -> None:
        """Drop what was kept for a run that has ended."""


def perform(
    env: Environment, definition: Definition, spec: dg.AssetSpec, function: Function, task: Task
) -> Iterator[Report]:
    """Run an asset's batches in this process, or only its audits."""
    with env.sessions.using(definition.spark_settings):
        if task.only_audits is None:
            yield from _run_batches(env, definition, spec, function, task)
            return
        _, request, _ = task.arguments(definition, spec)
        if request.full_refresh:
            env.log.warning(
                f"{definition.table}: {FULL_REFRESH_TAG} is ignored, because the run selects only checks."
            )
        yield AuditReport(_audit_published(env, definition, task.only_audits))


def _run_batches(
    env: Environment, definition: Definition, spec: dg.AssetSpec, function: Function, task: Task
) -> Iterator[Report]:
    definition, request, backfill = task.arguments(definition, spec)
    # A prefix outside the ICDC namespace would hide the table from `clean`.
    prefixes = {name: c.icdc_table.rpartition(".")[2] for name, c in task.configs.items() if c.icdc_table}
    env = replace(
        env, icdc_prefixes={name: f"{env.icdc_namespace}.{each}" for name, each in prefixes.items()}
    )
    unchecked = task.configs if task.is_manual else {}
    results: list[AuditResult] = []
    try:
        for outcome, is_last in run(env, definition, function, request, backfill):
            _warn_of_unused_config(env, outcome.plan, unchecked)
            unchecked = {}  # The config describes the first batch only.
            results = _summed([*results, *outcome.audits])
            yield BatchReport.of(outcome, spec, is_last=is_last)
    except AuditError as failure:
        yield AuditReport(_summed([*results, *failure.results]), failure.branch, failure.changed_values)
        raise
    yield AuditReport(results)


def _summed(results: Sequence[AuditResult]) -> list[AuditResult]:
    by_name: dict[str, AuditResult] = {}
    for result in results:
        earlier = by_name.get(result.audit.name)
        by_name[result.audit.name] = earlier + result if earlier else result
    return list(by_name.values())


def _warn_of_unused_config(env: Environment, plan: Plan, configs: Mapping[str, SourceConfig]) -> None:
    """Warn of run config that has no effect. A re-execution replays stale config, so this must not raise."""
    for source in (source for source in plan.sources if source.name in configs):
        config, unused = configs[source.name], []
        if config.to_snapshot not in (None, source.latest):
            unused.append(f"to_snapshot {config.to_snapshot} is not between the cursor and the head")
        if config.from_snapshot not in (None, str(source.from_snapshot)):
            unused.append("from_snapshot does not move the cursor; use `dagster-ips reset` for that")
        if config.has_ranges:
            unused.append("ranges are always computed from the changed files")
        namespace = (config.icdc_table or "").rpartition(".")[0]
        if namespace not in ("", env.icdc_namespace, f"{env.lake.name}.{env.icdc_namespace}"):
            unused.append(f"icdc_table must be in the namespace {env.icdc_namespace}")
        for cause in unused:
            env.log.warning(f"{plan.definition.table}: run config for {source.name} is not used: {cause}.")


def _audit_published(env: Environment, definition: Definition, names: Sequence[str]) -> list[AuditResult]:
    """With only checks selected there is no batch, so the audits read the whole published table."""
    with env.translating_errors(definition.table):
        rows = read_whole(env, definition.table)
        audits = definition.output.audits if definition.output else ()
        return [run_audit(audit, rows) for audit in audits if audit.name in names]
