"""The one way to advance a cursor: pin the sources, then commit the cursor along with any staged rows."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from dagster_ips.batch import pins
from dagster_ips.batch.decide.spans import SourceSpan
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.environment import Environment
from dagster_ips.errors import ConflictError, CursorError
from dagster_ips.fault_points import FaultPoint, reach
from dagster_ips.iceberg import cursor_lookup, retries
from dagster_ips.iceberg.commits import Publication, create_empty
from dagster_ips.iceberg.cursor import Cursor
from dagster_ips.iceberg.table import TableState
from dagster_ips.phases import Phase

_MAX_ATTEMPTS = 20


def advance_cursor(
    env: Environment,
    definition: Definition,
    sources: Sequence[SourceSpan],
    target: TableState,
    cursor: Cursor,
    staged: Publication | None = None,
    *,
    drop_branches: Collection[str] = (),
    properties: Mapping[str, str] | None = None,
) -> int:
    """Returns the snapshot that holds the cursor. Raises `ConflictError` if the target has moved.

    With nothing `staged`, the cursor's own commit drops `drop_branches` and sets `properties`.
    """
    reach(FaultPoint.STAGED)
    with env.stopwatch.timing(Phase.PUBLISH):
        # Before pinning: if only Spark can commit, this starts the session that the pins need too.
        committer = env.committer(target, changes_schema=bool(staged and staged.drop_columns))
        pins.pin(env, definition, sources)
        reach(FaultPoint.PINNED)
        env.before_publish()
        if staged:
            committer.publish(target, staged)
            snapshot = staged.snapshot
        else:
            snapshot = committer.commit_cursor_only(
                target, definition.owner, cursor, drop_branches, properties
            )
    reach(FaultPoint.PUBLISHED)
    return snapshot


def advance_shared_cursor(
    env: Environment,
    definition: Definition,
    sources: Sequence[SourceSpan],
    cursor: Cursor,
    expected: int | None,
) -> tuple[TableState, int]:
    """Advance a cursor in a table that others write too, unless this cursor has moved meanwhile.

    `expected` is the snapshot that held the cursor. A missing cursor is not a conflict, because the function
    may have replaced the table that stores it.
    """

    def attempt() -> tuple[TableState, int] | None:
        target = env.lake.find(definition.table) or create_empty(env.lake, definition.table)
        try:
            if cursor_lookup.find_latest(target, definition.owners).snapshot not in (expected, None):
                return None
        except CursorError as error:
            if not error.is_corrupt:
                raise
        placed = cursor.model_copy(update={"target_uuid": target.uuid, "base": target.head})
        return target, advance_cursor(env, definition, sources, target, placed)

    if advanced := retries.for_conflict(lambda error: isinstance(error, ConflictError), _MAX_ATTEMPTS)(
        attempt
    ):
        return advanced
    raise ConflictError(
        f"{definition.table}: the cursor of {definition.owner} has moved since this change was captured, "
        "so it was left alone. Capture again."
    )
