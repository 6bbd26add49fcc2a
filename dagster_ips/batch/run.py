"""The loop of a run: batch after batch until caught up, then any backfill, then any lingering."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from dagster_ips.batch import pins, upkeep
from dagster_ips.batch.capture.inputs import Function, Inputs
from dagster_ips.batch.capture.reading import TableReader
from dagster_ips.batch.compile.compilation import compile_batch, needs_function
from dagster_ips.batch.compile.query_reader import QueryReader
from dagster_ips.batch.compute.computation import Computed, compute
from dagster_ips.batch.compute.takeover import require_rows_reproduced
from dagster_ips.batch.decide.decision import Mode, Plan, decide
from dagster_ips.batch.decide.request import Request
from dagster_ips.batch.definition import Definition, Output
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.outcome import Outcome
from dagster_ips.batch.write.execution import execute, execute_external
from dagster_ips.errors import (
    ConflictError,
    DefinitionError,
    FallbackError,
    IPSError,
    LostExecutorError,
    StrategyError,
)
from dagster_ips.fault_points import FaultPoint, reach
from dagster_ips.iceberg import history, polling, retries
from dagster_ips.iceberg.table import TableState
from dagster_ips.phases import Phase
from dagster_ips.reasons import Cause, NeedsFallback, Reason
from dagster_ips.spark.audits import AuditError
from dagster_ips.spark.partitions import Partitions

# Each conflict means that another writer got through, so this is also how many can race and all finish.
_MAX_CONFLICT_RETRIES = 50
_MAX_LOST_EXECUTOR_RETRIES = 3
_LINGER_PIN_SECONDS = 60
_PERMANENT_ERRORS = (DefinitionError, FallbackError, StrategyError)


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
    while True:
        outcome = _run_batch(env, definition, function, request)
        if _has_rebuilt_every_row(outcome.plan):
            partitions = None
        is_last = not (outcome.plan.is_capped or partitions or lingers)
        if is_last or outcome.plan.mode is not Mode.NOOP:
            yield outcome, is_last
        request = Request(up_to={source.name: source.goal for source in outcome.plan.sources})
        if not outcome.plan.is_capped:
            break
        left = sum(len(history.between(s.table, s.to_snapshot, s.goal) or ()) for s in outcome.plan.sources)
        env.log.info(f"{definition.table}: published a batch; {left} snapshots to go.")
    has_refreshed = False
    while partitions:
        outcome = _run_batch(env, definition, function, request, partitions)
        if outcome.plan.backfill or _has_rebuilt_every_row(outcome.plan):
            partitions = None
        elif outcome.plan.mode is Mode.FULL:
            if has_refreshed:
                raise FallbackError(
                    f"{definition.table}: the backfill needs a full refresh, as {outcome.plan.reason.text}, "
                    "and that leaves frozen rows alone. To recompute those, move the boundary of frozen back."
                )
            has_refreshed = True
        yield outcome, not (partitions or lingers)
    if lingers:
        yield from _linger(env, definition, function)


def require_agreeing_sources(plan: Plan, partitions: Partitions | None) -> None:
    """An ordinary batch may wait for its sources. A first run, a full refresh and a backfill fail instead."""
    if (
        plan.wait
        and plan.wait.is_blocked
        and (plan.cursor is None or plan.request.full_refresh or partitions)
    ):
        raise FallbackError(
            f"{plan.definition.table}: no versions of its sources agree, so nothing was changed. It is "
            f"{plan.wait.text}. Run those assets first, or give one of the sources align=False."
        )


def _has_rebuilt_every_row(plan: Plan) -> bool:
    return plan.mode is Mode.FULL and not (plan.definition.frozen and plan.has_stored_rows)


def _linger(env: Environment, definition: Definition, function: Function) -> Iterator[tuple[Outcome, bool]]:
    """Run each batch that arrives, until none has for `linger_seconds`."""
    lingering = replace(env, pin_interval_seconds=_LINGER_PIN_SECONDS)
    try:
        while True:
            for _ in polling.polls(definition.linger_seconds, env.catalogs.are_all_sql):
                plan = lingering.plan(definition)
                if plan.mode is not Mode.NOOP:
                    break
                if not any(pins.is_throttled(lingering, source.table) for source in plan.sources):
                    pins.pin_cursor(lingering, plan)
                reach(FaultPoint.POLLED)
            if plan.mode is Mode.NOOP:
                break
            outcome = _run_batch(lingering, definition, function, Request())
            if outcome.plan.mode is not Mode.NOOP:
                yield outcome, False
    finally:
        with suppress(IPSError):
            pins.pin_cursor(env, env.plan(definition))
    reason = Reason(Cause.NOTHING_PENDING, "nothing more arrived while the run lingered")
    yield Outcome.of_nothing(replace(plan, reason=reason)), True


def _run_batch(
    env: Environment,
    definition: Definition,
    function: Function,
    request: Request,
    partitions: Partitions | None = None,
) -> Outcome:
    """Plan and apply one batch, and retry it if a table or the cluster changed under it."""
    plan: Plan | None = None
    lookups: dict[str, TableState] = {}
    lost_executors = 0
    tidied: list[str] | None = None

    def attempt() -> Outcome:
        nonlocal plan, tidied
        plan = None  # A failure to plan is not retried.
        plan = env.plan(definition, request, partitions)
        if definition.output:
            env.lake.require_branches(definition.table)
            if plan.target is None:
                env.lake.require_no_catalog_prefix(definition.table)
        if tidied is None and (tidied := upkeep.before_batch(env, plan)):
            plan = env.plan(definition, request, partitions)
        if plan.stored.outside_writes and definition.output:
            env.warn_once(
                "outside",
                f"{definition.table}: snapshots {list(plan.stored.outside_writes)} changed its rows from "
                "outside. They are left alone; `dagster-ips verify` shows how the table now differs.",
            )
        require_agreeing_sources(plan, partitions)
        if plan.mode is Mode.NOOP:
            pins.pin(env, definition, plan.sources)
            return Outcome.of_nothing(plan)
        with (
            env.translating_errors(definition.table),
            TableReader(env, definition.owner, definition.table) as reader,
        ):
            inputs = Inputs(reader, _accepted(env, plan))
            lookups.update(inputs.lookup_tables)
            with env.stopwatch.timing(Phase.COMPUTE):
                return _apply(inputs, function)

    def should_retry(error: BaseException) -> bool:
        nonlocal request, lost_executors
        cause = None
        if plan is None or isinstance(error, _PERMANENT_ERRORS):
            return False
        if isinstance(error, AuditError):
            if plan.is_capped and not request.ignore_limits:
                request = replace(request, ignore_limits=True)
                cause = "a batch capped by a limit failed its audit, and a later commit may fix its rows"
        elif isinstance(error, ConflictError):
            cause = "another writer came first"
        elif isinstance(error, LostExecutorError):
            lost_executors += 1
            cause = "an executor was lost" if lost_executors <= _MAX_LOST_EXECUTOR_RETRIES else None
        elif isinstance(error, IPSError | FileNotFoundError):
            cause = _concurrent_change(env, plan, lookups)
        if cause:
            log = env.log.warning if isinstance(error, AuditError) else env.log.info
            log(f"{definition.table}: {cause}, so the batch is planned again.")
        return cause is not None

    env.stopwatch.reset()
    with env.stopwatch.timing(Phase.CAPTURE):
        outcome = retries.for_conflict(should_retry, _MAX_CONFLICT_RETRIES + 1)(attempt)
    for text in outcome.warnings:
        env.warn_once(text, f"{definition.table}: {text}")
    return replace(outcome, upkeep=tidied or (), seconds=dict(env.stopwatch.seconds))


def _apply(inputs: Inputs, function: Function) -> Outcome:
    """Compile, compute and write a batch. If it cannot be incremental, it is decided again, once."""
    env, plan, output = inputs.env, inputs.plan, inputs.plan.definition.output
    if output is None:
        return execute_external(inputs, function)
    if not needs_function(inputs):
        return execute(inputs, output, Computed.cursor_only(plan))
    queries = QueryReader(inputs.reader, plan.definition, inputs.tables, function, plan.cursor, plan.clock)
    result = _compile_and_compute(inputs, output, queries)
    if isinstance(result, Reason):
        fallback = decide(plan, env.sessions.time_zone(), obstacle=result)
        inputs = Inputs(inputs.reader, _accepted(env, fallback), earlier=inputs)
        result = _compile_and_compute(inputs, output, queries)
    if isinstance(result, Reason):
        raise FallbackError(
            f"{plan.definition.table}: the batch needs a full refresh, as {inputs.plan.reason.text}. "
            f"But that cannot be done either, as {result.text}. Nothing was changed."
        )
    require_rows_reproduced(inputs, output, result)
    return execute(inputs, output, result)


def _compile_and_compute(inputs: Inputs, output: Output, queries: QueryReader) -> Computed | Reason:
    compiled = compile_batch(inputs, output, queries)
    if isinstance(compiled, Reason):
        return compiled
    try:
        return compute(inputs, output, compiled)
    except NeedsFallback as needed:
        return needed.reason


def _accepted(env: Environment, plan: Plan) -> Plan:
    """Raise if the plan is a refusal, and log a full refresh."""
    if plan.mode is Mode.REFUSED:
        raise FallbackError(plan.explanation)
    if plan.mode is Mode.FULL:
        log = env.log.warning if plan.reason.cause is Cause.LIBRARY_FAULT else env.log.info
        log(f"{plan.definition.table}: full refresh: {plan.reason.text}.")
    return plan


def _concurrent_change(env: Environment, plan: Plan, lookups: Mapping[str, TableState]) -> str | None:
    """A change to the batch's tables that explains its failure, if there was one."""
    read = [(table, set(table.refs.values())) for table in lookups.values()]
    for source in plan.sources:
        steps = history.between(source.table, source.from_snapshot, source.to_snapshot) or ()
        ends = (end for end in (source.from_snapshot, source.to_snapshot) if end is not None)
        read.append((source.table, {*ends, *(step.id for step in steps)}))
    try:
        for before, needed in read:
            if not needed & before.snapshots.keys() <= env.lake_of(before).load(before.name).snapshots.keys():
                return f"snapshots of {before.name} expired while they were read"
        target = env.lake.find(plan.definition.table)
    except IPSError:
        return None
    if target and plan.definition.output and target.head != (plan.target and plan.target.head):
        return "the target moved"
    return None
