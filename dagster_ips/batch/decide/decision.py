"""Decide whether pending work is applied incrementally, in full or not at all. Needs no JVM."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from enum import Enum

from dagster_ips.batch.decide import renames
from dagster_ips.batch.decide.outside_changes import altered_columns
from dagster_ips.batch.decide.pending import PendingWork
from dagster_ips.batch.decide.spans import batch_id
from dagster_ips.batch.definition import Definition
from dagster_ips.iceberg import history
from dagster_ips.iceberg.cursor import Cursor
from dagster_ips.iceberg.fingerprint import Fingerprint
from dagster_ips.reasons import Cause, Reason
from dagster_ips.spark.partitions import Partitions

FULL_REFRESH_TAG = "ips/full_refresh"
DISCARD_HISTORY_TAG = "ips/discard_history"


class Mode(Enum):
    """The values are what metadata and commands show."""

    NOOP = "noop"
    INCREMENTAL = "incremental"
    FULL = "full"
    REFUSED = "refused"


@dataclass(frozen=True)
class Plan(PendingWork):
    """Pending work, and how to apply it. In a full refresh, each source's `from_snapshot` is `None`."""

    mode: Mode
    reason: Reason
    backfill: Partitions | None = None

    @property
    def batch_id(self) -> str:
        is_full = self.mode is Mode.FULL
        return batch_id(self.definition.owner, self.sources, is_full=is_full, replaces=self.stored.snapshot)

    @property
    def has_only_compactions(self) -> bool:
        """Whether the batch has new snapshots, and their metadata says that none of them changes a row."""
        return self.reason.cause is Cause.NEW_SNAPSHOTS and not any(
            history.segments(source.table, source.from_snapshot, source.goal) for source in self.sources
        )

    @property
    def explanation(self) -> str:
        """The reason and, for a refusal, its remedy."""
        if self.mode is not Mode.REFUSED:
            return self.reason.text
        definition, cause = self.definition, self.reason.cause
        refusal, reset = (
            f"{definition.table}: {self.reason.text}.",
            f"dagster-ips reset {definition.owner} --to",
        )
        if not self.refresh_loses_history:
            if cause is Cause.TARGET_HAS_OTHER_ROWS:
                return f"{refusal} To replace them instead, run with the tag {FULL_REFRESH_TAG}=true."
            rebuild = f"Rebuild with the run tag {FULL_REFRESH_TAG}=true"
            return f"{refusal} {rebuild}, or move the cursor with `dagster-ips reset`."
        if cause is Cause.REFRESH_REQUESTED:
            keep = "To keep that history, run without a full refresh, or build a new table beside this one"
        elif cause is Cause.STATE_LOST and self.query and self.query.state_tables:
            keep = "To keep the stored rows, restore the state table, or build a new table beside this one"
        elif cause in (Cause.CURSOR_LOST, Cause.SOURCE_HISTORY_LOST, Cause.TARGET_HAS_OTHER_ROWS):
            keep = f"To keep the stored rows, place the cursor with `{reset} <snapshot, time or latest>`"
        else:
            keep = f"To keep the stored rows, undo the change, or accept it with `{reset} current`"
        return f"{refusal} {keep}. {lossy_rebuild(definition)}"


def lossy_rebuild(definition: Definition) -> str:
    """The sentence that offers a rebuild. It comes last in an error, because it loses history."""
    return (
        f"A run with the tags {FULL_REFRESH_TAG}=true and {DISCARD_HISTORY_TAG}={definition.table} rebuilds "
        "the target, and loses what the sources no longer have."
    )


def decide(
    work: PendingWork,
    time_zone: str | None,
    *,
    obstacle: Reason | None = None,
    backfill: Partitions | None = None,
) -> Plan:
    """The one place where a batch gets its mode.

    Args:
        work: What is pending.
        time_zone: The Spark session's time zone, if it is known.
        obstacle: A reason for a full refresh that was found while compiling or computing the batch.
        backfill: Partitions to recompute. They wait for a batch in which nothing is pending.
    """
    mode, reason = _fall_back(work, obstacle) if obstacle else _choose(work, time_zone)
    is_idle = mode is Mode.NOOP or reason.cause is Cause.CLOCK
    if backfill and is_idle and not (work.wait and work.wait.is_blocked):
        if work.has_clock_moved and work.recorded_clock:  # All partitions must reflect one instant.
            work = replace(work, clock=work.recorded_clock.instant)
        count = len(backfill.keys)
        text = f"backfill of {count} {'partition' if count == 1 else 'partitions'}"
        mode, reason = Mode.INCREMENTAL, Reason(Cause.BACKFILL, text)
    else:
        backfill = None
    sources = work.sources
    if mode is Mode.FULL:
        sources = tuple(replace(s, from_snapshot=None, to_snapshot=s.shared_stop or s.goal) for s in sources)
    parts = {each.name: getattr(work, each.name) for each in fields(PendingWork)}
    return replace(Plan(**parts, mode=mode, reason=reason, backfill=backfill), sources=sources)


def _choose(work: PendingWork, time_zone: str | None) -> tuple[Mode, Reason]:
    definition, cursor = work.definition, work.cursor
    if work.wait and work.wait.is_blocked:
        return Mode.NOOP, Reason(Cause.WAITING, work.wait.text)
    if work.request.full_refresh:
        if work.refresh_loses_history and not definition.may_discard_history:
            text = (
                "the run asks for a full refresh, but the target may hold history that its sources no longer "
                "have, so nothing was changed"
            )
            return Mode.REFUSED, Reason(Cause.REFRESH_REQUESTED, text)
        return Mode.FULL, Reason(
            Cause.REFRESH_REQUESTED,
            f"the run requested a full refresh, by its config or the tag {FULL_REFRESH_TAG}",
        )
    if rename := renames.undeclared_rename(work):
        return Mode.REFUSED, Reason(Cause.KEY_CHANGED, rename)
    if work.stored.lost:
        return _fall_back(work, Reason(Cause.CURSOR_LOST, f"the cursor is gone: {work.stored.lost}"))
    if cursor is None:
        return _first_run(work)
    if (
        obstacle := changed_definition(definition, cursor, time_zone)
        or _lost_source(work)
        or altered_columns(work)
    ):
        return _fall_back(work, obstacle)
    if any(source.from_snapshot != source.to_snapshot for source in work.sources):
        return Mode.INCREMENTAL, Reason(Cause.NEW_SNAPSHOTS, "new snapshots")
    for source in work.sources:
        if source.has_new_schema or source.has_new_event_time:
            what = "schema" if source.has_new_schema else "event_time setting"
            return Mode.INCREMENTAL, Reason(
                Cause.NEW_SOURCE_SCHEMA, f"the {what} of {source.table.name} changed"
            )
    if cursor.definition.code_version not in (None, definition.code_version or ""):
        text = "the new code_version is only recorded, as the target cannot be rebuilt"
        return Mode.INCREMENTAL, Reason(Cause.NEW_CODE_VERSION, text)
    if work.has_new_code:
        return Mode.INCREMENTAL, Reason(
            Cause.NEW_CODE, "the function was edited, which rebuilds the target only if its query differs"
        )
    if work.has_new_row_audits:
        return Mode.INCREMENTAL, Reason(Cause.NEW_AUDITS, "the audits that drop or quarantine rows changed")
    if work.has_new_frozen:
        return Mode.INCREMENTAL, Reason(Cause.NEW_FROZEN, "the condition for frozen rows changed")
    if work.stored.owner != definition.owner:
        return Mode.INCREMENTAL, Reason(Cause.NEW_KEY, f"the cursor is carried over from {work.stored.owner}")
    if work.is_clock_unknown:
        return Mode.INCREMENTAL, Reason(Cause.CLOCK, "the cursor does not say if the query uses the clock")
    if work.is_clock_due:
        return Mode.INCREMENTAL, Reason(Cause.CLOCK, "a value that the query takes from the clock has moved")
    if work.wait:
        return Mode.NOOP, Reason(Cause.WAITING, work.wait.text)
    return Mode.NOOP, Reason(Cause.NOTHING_PENDING, "nothing is pending")


def _fall_back(work: PendingWork, obstacle: Reason) -> tuple[Mode, Reason]:
    if (
        work.definition.is_partial
        or work.keeps_history
        or (work.stored.cursor and work.stored.cursor.is_partial)
    ):
        why = "the target may hold more than its sources can rebuild"
    elif work.definition.fallback == "fail":
        why = "fallback is 'fail'"
    else:
        return Mode.FULL, obstacle
    text = f"{obstacle.text}. That needs a full refresh, but {why}, so nothing was changed"
    return Mode.REFUSED, Reason(obstacle.cause, text)


def _first_run(work: PendingWork) -> tuple[Mode, Reason]:
    definition, target = work.definition, work.target
    if definition.starts_late:
        return Mode.INCREMENTAL, Reason(Cause.FIRST_RUN, "first run, from the given start")
    if definition.output and target and target.may_have_files:
        if work.stored.cursor is None:
            may_replace = definition.frozen or definition.output.existing_rows != "refuse"
            if may_replace and not (definition.is_partial or renames.other_writers(work)):
                how = "which keeps the frozen" if definition.frozen else "over the"
                return Mode.FULL, Reason(Cause.FIRST_RUN, f"first run, {how} rows of another program")
            text = f"it has rows, and {definition.owner} never published to it. "
            if others := renames.other_writers(work):
                text += f"{renames.remedy(others[0].owner)}. Otherwise, to"
            else:
                text += "To"
            text += (
                " keep those rows, adopt the table with frozen=, or with Source(start='latest'), which skips "
                "older changes"
            )
            return Mode.REFUSED, Reason(Cause.TARGET_HAS_OTHER_ROWS, text)
        if definition.is_partial:
            return _fall_back(work, Reason(Cause.CURSOR_LOST, "the cursor was forgotten"))
    if work.refresh_loses_history:
        return _fall_back(work, Reason(Cause.CURSOR_LOST, "the cursor was forgotten"))
    return Mode.FULL, Reason(Cause.FIRST_RUN, "first run")


def changed_definition(definition: Definition, cursor: Cursor | None, time_zone: str | None) -> Reason | None:
    """How the definition differs from the one that the cursor records, if the stored rows depend on that."""
    if cursor is None:
        return None
    for part, difference in cursor.definition.differences(definition.fingerprint(time_zone)):
        if part != "code_version" or not definition.is_partial:
            return Reason(Cause.DEFINITION_CHANGED, f"the definition changed: {difference}")
    if cursor.is_partial and not definition.is_partial:
        return Reason(Cause.DEFINITION_CHANGED, "the definition changed: start is now 'full'")
    return None


def changed_time_zone(cursor: Cursor | None, time_zone: str | None) -> Reason | None:
    """The one part of `changed_definition` that may be unknown until Spark has started."""
    for _, difference in cursor.definition.differences(Fingerprint(time_zone=time_zone)) if cursor else ():
        return Reason(Cause.DEFINITION_CHANGED, f"the definition changed: {difference}")
    return None


def _lost_source(work: PendingWork) -> Reason | None:
    for source in work.sources:
        table, text = source.table, source.lost_position
        if not text and source.position and table.fields_for_digest(source.position.schema_digest) is None:
            text = f"the schema that {table.name} had at the cursor has expired"
        if not text and (redefined := source.evolution.redefined):
            text = f"the column {'.'.join(redefined[0])} of {table.name} now means another field"
        if text:
            return Reason(Cause.SOURCE_HISTORY_LOST, text)
    return None
