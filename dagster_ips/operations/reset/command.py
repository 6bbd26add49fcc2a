"""Move or forget an asset's cursor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from dagster_ips.batch.decide.decision import changed_definition, lossy_rebuild
from dagster_ips.batch.decide.spans import SourceSpan
from dagster_ips.errors import IPSError
from dagster_ips.iceberg import history
from dagster_ips.operations.project import Defs, Key, Project
from dagster_ips.operations.reset.new_cursor import CursorChange, Point, commit, plan_forget, plan_move

_ON_NEW_SCHEMA = (
    "A source's columns have changed, and stored rows are not recomputed: a new or renamed output column "
    "will be NULL in them, and a removed column stays. Only a full refresh fills in the values."
)


@dataclass(frozen=True)
class CursorMove:
    """What a reset does to the cursor on one source."""

    name: str
    table: str
    from_snapshot: int | None
    to_snapshot: int | None
    effect: str
    """`stays`, `skips`, `replays`, `forgotten`, or `jumps` if neither snapshot descends from the other."""
    snapshots: int | None = None
    """How many snapshots are skipped or replayed."""


@dataclass(frozen=True)
class Reset:
    """What a reset did or, until `is_applied`, would do."""

    asset_key: str
    table: str
    sources: tuple[CursorMove, ...]
    warnings: tuple[str, ...]
    is_applied: bool = False


def reset(
    defs: Defs,
    asset_key: Key | None = None,
    *,
    to: Point | Mapping[str, Point] | None = None,
    forget: bool = False,
    confirm: Callable[[Reset], bool] | None = None,
) -> Reset:
    """Move or forget one asset's cursor, and its pins. No row of the target changes.

    Args:
        defs: The definitions, or a list of several code locations'.
        asset_key: The asset's key. Optional if there is only one incremental asset.
        to: The last snapshot that counts as consumed: an id, a `datetime` (UTC if naive), `"latest"` or
            `"current"`. A mapping moves only the sources that it names.
        forget: Make the next run a first run. This works on a cursor that cannot be read, too.
        confirm: Called with the proposed reset. Nothing changes unless it returns `True`.

    Returns:
        Each cursor's move, with warnings of rows that will be skipped or applied twice.

    Raises:
        IPSError: If not exactly one of `to` and `forget` is given, the key selects no asset or several, the
            target does not exist, or `to` is not in a source's history.
        ConflictError: If the target moved during the reset. Nothing was changed.

    Example:
        ```python
        from my_project import defs

        import dagster_ips as ips

        # Skip the backlog. Its rows reach the target only in a backfill or a full refresh.
        result = ips.reset(defs, "playback/totals", to="latest")
        assert result.is_applied
        ```
    """
    if forget == (to is not None):
        raise IPSError("reset either moves a cursor or forgets it. Give exactly one of --to and --forget.")
    with Project(defs) as project:
        assets = project.select(asset_key)
        if len(assets) != 1:
            raise IPSError(
                f"reset takes one asset, but found {[a.key for a in assets]}. Name one by its key."
            )
        definition, env = assets[0].definition, project.environment(assets[0])
        if to is None:
            change = plan_forget(env, definition)
        else:
            change = plan_move(
                env, definition, to if isinstance(to, Mapping) else dict.fromkeys(definition.sources, to)
            )
        moves = tuple(_move(source, forget) for source in change.sources)
        warnings = [_on_forgetting(change)] if forget else [*_on_moving(change, moves)]
        if not forget and any(source.has_new_schema for source in change.sources):
            warnings.insert(0, _ON_NEW_SCHEMA)
        result = Reset(definition.owner, definition.table, moves, tuple(warnings))
        if confirm and not confirm(result):
            return result
        commit(env, change)
        return replace(result, is_applied=True)


def _move(source: SourceSpan, forget: bool) -> CursorMove:
    old, new = source.position.snapshot if source.position else None, source.to_snapshot
    move = CursorMove(source.name, source.table.name, old, new, "forgotten" if forget else "jumps")
    if forget or source.lost_position:
        return move
    if old == new:
        return replace(move, effect="stays")
    for effect, start, end in (("skips", old, new), ("replays", new, old)):
        if steps := history.between(source.table, start, end):
            return replace(move, effect=effect, snapshots=len(steps))
    return move


def _on_forgetting(change: CursorChange) -> str:
    definition = change.definition
    if definition.starts_late:
        return (
            "The next run begins at each source's start, and keeps the target's rows. Changes before that "
            "point are skipped, and those after it are applied even if the target has them. That is your "
            "choice: no run will repair it."
        )
    if definition.ignores_deletes or change.new.keeps_history:
        return (
            "The target may hold more than its sources can rebuild, so runs are refused until `reset --to` "
            f"places the cursor again. {lossy_rebuild(definition)}"
        )
    return "The next run is a full refresh: it replaces all the target's rows with what the sources give now."


def _on_moving(change: CursorChange, moves: tuple[CursorMove, ...]) -> Iterator[str]:
    consequences = {
        "skips": "the changes that are skipped will not reach the target",
        "replays": "the replayed changes are applied again, which can duplicate rows or double sums",
        "jumps": "changes up to the new cursor are skipped, and later ones may be applied twice",
    }
    moved = [move for move in moves if move.effect in consequences]
    for move in moved:
        yield f"{move.table}: {consequences[move.effect]}."
    if reason := changed_definition(change.definition, change.old, change.new.definition.time_zone):
        yield f"The stored rows are kept as they are, though {reason.text}."
    if moved and change.new.states:
        yield f"The state tables {', '.join(change.new.states)} skip or replay the same changes."
    for name, position in change.old.states.items() if change.old else ():
        if position.role and name not in change.new.states:
            yield f"The state table {name} is lost, and later batches go on without the rows that it held."
    if moved or reason:
        yield (
            "Skipped or replayed rows are your choice, and no run will repair them by itself. "
            "`dagster-ips verify` shows the difference; a backfill or a full refresh fixes it."
        )
