"""The loop of a run: batch after batch until caught up, then any backfill, then any lingering."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from dagster_ips.batch import pins
from dagster_ips.batch.attempt import attempt
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.external import attempt_external
from dagster_ips.batch.outcome import Outcome
from dagster_ips.batch.plan import Plan, Request, SourcePlan
from dagster_ips.batch.work import Function
from dagster_ips.errors import (
    ConflictError,
    DefinitionError,
    FallbackError,
    IPSError,
    LostExecutorError,
    StrategyError,
)
from dagster_ips.iceberg import history, retries
from dagster_ips.spark.audits import AuditError
from dagster_ips.spark.partitions import Partitions
from dagster_ips.strategies.base import NeedsFallback

# Each conflict means that another writer got through, so this is also how many can race and all finish.
_MAX_REDOS = 50
_MAX_LOST_EXECUTOR_RETRIES = 3
_LINGER_PIN_SECONDS = 60
_POLL_SECONDS = (0.02, 0.25)
# A pause is this share of the wait so far: frequent commits are seen at once, and a quiet catalog is spared.
_POLL_SHARE = 0.02
_LASTING = (DefinitionError, FallbackError, StrategyError)


def run(
    env: Environment,
    definition: Definition,
    function: Function,
    request: Request,
    partitions: Partitions | None = None,
) -> Iterator[tuple[Outcome, bool]]:
    """Yields each batch once it is published, and whether it is the run's last."""
    if partitions and definition.ignores_deletes:
        env.log.warning(
            f"{definition.table}: with deletes='ignore' the source cannot rebuild these partitions, so the "
            "run only catches up."
        )
        partitions = None
    lingers = definition.linger_seconds > 0
    for outcome in _catch_up(env, definition, function, request):
        if outcome.plan.mode == "full":
            partitions = None
        is_last = not (outcome.plan.is_cut or partitions or lingers)
        if is_last or outcome.plan.mode != "noop":
            yield outcome, is_last
    while partitions:
        outcome, is_backfill = _batch(env, definition, function, _staying_at(outcome), partitions)
        if is_backfill or outcome.plan.mode == "full":
            partitions = None
        yield outcome, not (partitions or lingers)
    if lingers:
        lingering = replace(env, pin_interval_seconds=_LINGER_PIN_SECONDS)
        try:
            while _wait_for_work(lingering, definition):
                for outcome in _catch_up(lingering, definition, function, Request()):
                    if outcome.plan.mode != "noop":
                        yield outcome, False
        finally:
            with suppress(IPSError):
                pins.pin_cursor(env, env.plan(definition))
        done = replace(outcome.plan, mode="noop", reason="nothing more arrived while the run lingered")
        yield (
            replace(
                Outcome.of_nothing(done),
                target=outcome.target,
                snapshot=outcome.snapshot,
                cursor=outcome.cursor,
            ),
            True,
        )


def _staying_at(outcome: Outcome) -> Request:
    return Request(up_to={source.name: source.goal for source in outcome.plan.sources})


def _catch_up(
    env: Environment, definition: Definition, function: Function, request: Request
) -> Iterator[Outcome]:
    while True:
        outcome, _ = _batch(env, definition, function, request)
        yield outcome
        if not outcome.plan.is_cut:
            return
        left = sum(len(history.between(s.table, s.to_snapshot, s.goal) or ()) for s in outcome.plan.sources)
        env.log.info(f"{definition.table}: published a batch; {left} snapshots to go.")
        request = _staying_at(outcome)


def _wait_for_work(env: Environment, definition: Definition) -> bool:
    start, (shortest, longest) = time.monotonic(), _POLL_SECONDS
    while (plan := env.plan(definition)).mode == "noop":
        if not any(pins.is_throttled(env, source.table) for source in plan.sources):
            pins.pin_cursor(env, plan)
        waited = time.monotonic() - start
        if waited >= definition.linger_seconds:
            return False
        time.sleep(min(max(waited * _POLL_SHARE, shortest), longest))
    return True


def _batch(
    env: Environment,
    definition: Definition,
    function: Function,
    request: Request,
    partitions: Partitions | None = None,
) -> tuple[Outcome, bool]:
    """Plan and apply one batch, and redo it whenever the world moved under it.

    Also returns whether it recomputed `partitions`. Work that is pending comes first, as a batch of its own.
    """
    plan: Plan | None = None
    lost_executors = 0

    def once() -> tuple[Outcome, bool]:
        nonlocal plan
        plan = None
        plan = env.plan(definition, request)
        if plan.found.outside_writes and not definition.is_external:
            env.warn_once(
                "outside",
                f"{definition.table}: snapshots {list(plan.found.outside_writes)} changed its rows from "
                "outside. They are left alone; `dagster-ips verify` shows how the table now differs.",
            )
        selected = partitions if plan.mode == "noop" else None
        with env.translating_errors(definition.table):
            return _apply(env, plan, function, selected), selected is not None

    def should_retry(error: BaseException) -> bool:
        nonlocal request, lost_executors
        if plan is None:
            return False
        if isinstance(error, AuditError):
            if request.uncut or not plan.is_cut:
                return False
            env.log.warning(
                f"{definition.table}: a cut batch failed its audit; a later snapshot may mend it."
            )
            request = replace(request, uncut=True)
            return True
        cause = None
        if isinstance(error, ConflictError):
            cause = "another writer came first"
        elif isinstance(error, LostExecutorError):
            lost_executors += 1
            cause = "an executor was lost" if lost_executors <= _MAX_LOST_EXECUTOR_RETRIES else None
        elif isinstance(error, IPSError | FileNotFoundError) and not isinstance(error, _LASTING):
            cause = _overtaken(env, plan)
        if cause:
            env.log.info(f"{definition.table}: {cause}, so the batch is planned again.")
        return cause is not None

    return retries.for_conflict(should_retry, _MAX_REDOS + 1)(once)


def _apply(env: Environment, plan: Plan, function: Function, partitions: Partitions | None) -> Outcome:
    if plan.mode == "refused":
        raise FallbackError(plan.reason)
    if plan.mode == "noop" and partitions is None:
        pins.pin(env, plan)
        return Outcome.of_nothing(plan)
    if partitions:
        count = len(partitions.keys)
        plan = replace(plan, mode="incremental", reason=f"backfill of {count} partition{'s' * (count > 1)}")
    if plan.mode == "full":
        env.log.info(f"{plan.definition.table}: full refresh, because: {plan.reason}.")
    if plan.definition.is_external:
        return attempt_external(env, plan, function)
    try:
        return attempt(env, plan, function, partitions)
    except NeedsFallback as needed:
        cause = str(needed)
    return _apply(env, plan.fall_back(cause), function, None)


def _snapshots_read(source: SourcePlan) -> set[int]:
    steps = history.between(source.table, source.from_snapshot, source.to_snapshot) or ()
    return {
        s for s in (source.from_snapshot, source.to_snapshot, *(step.id for step in steps)) if s is not None
    }


def _overtaken(env: Environment, plan: Plan) -> str | None:
    """Why a failed attempt deserves another: what it relied on is no longer there."""
    try:
        read = [(s.name, s.table, _snapshots_read(s)) for s in plan.sources]
        read += [(name, table, set(table.refs.values())) for name, table in env.lookups.items()]
        for name, before, needed in read:
            if not needed & before.snapshots.keys() <= env.lake.load(before.name).snapshots.keys():
                env.lookups.pop(name, None)
                return f"snapshots of {before.name} expired while they were read"
        target = env.lake.find(plan.definition.table)
    except IPSError:
        return None
    if target and not plan.definition.is_external and target.head != (plan.target and plan.target.head):
        return "the target moved"
    return None
