"""Run one planned batch: read, compute, stage, audit, publish."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from dagster_ips.batch import pins
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.outcome import Outcome, Reading
from dagster_ips.batch.plan import Plan, changed_definition
from dagster_ips.batch.reading import Reader
from dagster_ips.batch.work import BatchWork, Function
from dagster_ips.iceberg import icdc, refs
from dagster_ips.iceberg.commits import Publication
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark import netting
from dagster_ips.spark.audits import AuditError, AuditResult, run_audit
from dagster_ips.spark.edit import Edit
from dagster_ips.spark.partitions import Partitions, Touched, touched
from dagster_ips.spark.staging import Stage
from dagster_ips.strategies.backfill import backfill
from dagster_ips.strategies.base import NeedsFallback


def attempt(
    env: Environment, plan: Plan, function: Function, partitions: Partitions | None = None
) -> Outcome:
    """Apply the plan or, with `partitions` and nothing pending, recompute those."""
    definition = plan.definition
    with Reader(env, definition.owner, definition.table, {icdc.BATCH_ID: plan.batch_id}) as reader:
        work = BatchWork(reader, plan, function)
        edit = _compute(work, partitions)
        readings = {source.name: Reading.of(source) for source in work.inputs}
        if edit.is_empty and partitions:
            return replace(Outcome.of_nothing(plan), readings=readings)
        cursor = work.cursor(work.target.uuid, work.base, work.layout)
        outcome = Outcome(plan, work.target, None, cursor, readings)
        # A branch that exists already belongs to a run that will lose to this one, or failed its audit.
        stale = [b.name for b in refs.staging_branches(work.target) if b.belongs_to(definition.owner)]
        committer = env.committer(work.target, changes_schema=bool(work.drop_columns))
        if edit.is_empty:
            pins.pin(env, plan)
            outcome = replace(
                outcome, snapshot=committer.commit_cursor_only(work.target, definition.owner, cursor, stale)
            )
        else:
            branch = refs.new_branch(definition.owner, env.run_id)
            stage = Stage(env.lake, reader.spark, committer, work.target, branch, work.stored_as)
            try:
                staged, snapshot = stage.write(edit, definition.owner, cursor)
                outcome = replace(
                    outcome,
                    target=staged,
                    snapshot=snapshot,
                    rows_written=staged.total(snapshot, "added-records"),
                    audits=_audit(work, edit, snapshot, branch),
                    touched=_touched(work, edit, staged, snapshot),
                )
                pins.pin(env, plan)
                changes = stale, work.drop_columns, work.renames
                committer.publish(staged, Publication(definition.owner, cursor, branch, snapshot, *changes))
            except AuditError:
                raise
            except BaseException:
                with suppress(Exception):
                    stage.discard()
                raise
        if edit.is_empty or work.drop_columns:
            with suppress(Exception):
                outcome = replace(outcome, target=env.lake.load(definition.table))
        return outcome


def _compute(work: BatchWork, partitions: Partitions | None) -> Edit:
    plan, definition = work.plan, work.definition
    strategy = definition.strategy
    if plan.mode == "full":
        return Edit(strategy.whole(work), is_computed=False, replaces_all=True)
    has_changes = any(source.changed_size for source in work.inputs)
    before, after = work.watermarks
    has_work = has_changes or (strategy.needs_watermark and before != after)
    needs_probe = work.layout is None or any(source.has_new_schema for source in plan.sources)
    edit = Edit()
    if partitions or has_work or needs_probe:
        work.env.sessions.get(work.table)
        if cause := changed_definition(plan, work.env.sessions.time_zone()):
            raise NeedsFallback(cause)
    if partitions:
        edit = backfill(work, strategy, f"({definition.partition_expr})", partitions)
    elif has_work:
        edit = strategy.increment(work)
    if needs_probe and work.output_schema is None:
        work.probe()
    if edit.add is not None and not edit.is_computed and (definition.audits or definition.partition_expr):
        return replace(edit, add=netting.materialize(edit.add))
    return edit


def _audit(work: BatchWork, edit: Edit, snapshot: int, branch: str) -> tuple[AuditResult, ...]:
    if not work.definition.audits:
        return ()
    table = work.as_output(work.reader.snapshot(work.table, snapshot), work.stored_as)
    batch = table if edit.replaces_all else table.limit(0) if edit.add is None else edit.add
    results = tuple(run_audit(a, batch if a.scope == "batch" else table) for a in work.definition.audits)
    if any(result.blocks for result in results):
        raise AuditError(work.env.lake.name, work.table, branch, results)
    return results


def _touched(work: BatchWork, edit: Edit, staged: TableState, snapshot: int) -> Touched | None:
    expression, by_time = work.definition.partition_expr, work.definition.is_partitioned_by_time
    rows = edit.add if edit.changed is None else edit.changed
    if expression is None or rows is None:
        return None
    if edit.replaces_all:
        rows = work.as_output(work.reader.snapshot(staged.name, snapshot), work.stored_as)
        if work.base is not None and not work.stored_as:
            rows = rows.unionByName(work.stored)
    return touched(rows, f"({expression})", by_time=by_time)
