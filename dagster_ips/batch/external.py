"""Hand a batch to code that writes by itself, and commit the cursor afterwards."""

from __future__ import annotations

from dagster_ips.batch import pins
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.outcome import Outcome, Reading
from dagster_ips.batch.plan import Plan
from dagster_ips.batch.reading import Reader
from dagster_ips.batch.work import Computation, Function
from dagster_ips.errors import ConflictError, CursorError, StrategyError
from dagster_ips.iceberg import cursor as cursors, icdc, retries
from dagster_ips.iceberg.commits import create_empty
from dagster_ips.iceberg.cursor import Cursor
from dagster_ips.iceberg.table import TableState

_TRIES = 20


def attempt_external(env: Environment, plan: Plan, function: Function) -> Outcome:
    definition = plan.definition
    with Reader(env, definition.owner, definition.table, {icdc.BATCH_ID: plan.batch_id}) as reader:
        work = Computation(reader, plan, function)
        # Made before the function runs, as it can fail: a misspelt event time must not follow a write.
        cursor = work.cursor("", None, None)
        if plan.mode == "full" or any(source.changed_size for source in work.inputs):
            result = work.invoke({})
            if result is not None:
                raise StrategyError(
                    f"{definition.table}: under ExternalWrite the function writes by itself, but it returned "
                    f"{type(result).__name__}. The cursor did not move. Return None, or choose another "
                    "strategy."
                )
        readings = {source.name: Reading.of(source) for source in work.inputs}
        pins.pin(env, plan)
        target, snapshot = commit_cursor(env, definition.table, definition.owner, cursor, plan.found.snapshot)
        return Outcome(plan, target, snapshot, cursor, readings)


def commit_cursor(
    env: Environment, table: str, owner: str, cursor: Cursor, expected: int | None
) -> tuple[TableState, int]:
    """Publish a cursor on whatever the table holds now, unless the owner's cursor has moved meanwhile.

    `expected` is the snapshot that held the cursor. One that is gone is no conflict: a writer may have
    replaced the very table that keeps it.
    """

    def seal() -> tuple[TableState, int] | None:
        target = env.lake.find(table) or create_empty(env.lake, table)
        if _stored_at(target, owner) not in (expected, None):
            return None
        placed = cursor.model_copy(update={"target_uuid": target.uuid, "base": target.head})
        return target, env.committer(target).commit_cursor_only(target, owner, placed, ())

    if sealed := retries.for_conflict(lambda error: isinstance(error, ConflictError), _TRIES)(seal):
        return sealed
    raise ConflictError(
        f"{table}: the cursor of {owner} has moved since this change was captured, so it was left alone. "
        "Capture again."
    )


def _stored_at(target: TableState, owner: str) -> int | None:
    try:
        return cursors.find(target, owner).snapshot
    except CursorError as error:
        if error.is_corrupt:
            return None
        raise
