"""Compact a target's small files, and expire the snapshots that no cursor needs."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from dagster_ips.arguments import UPKEEP_SWITCH
from dagster_ips.batch import pins
from dagster_ips.batch.environment import Environment
from dagster_ips.errors import IPSError
from dagster_ips.iceberg import compaction, cursor as cursors, refs, retention, retries
from dagster_ips.iceberg.table import TableState
from dagster_ips.landing import epochs
from dagster_ips.query import java_errors
from dagster_ips.spark.procedures import Procedures

_MAX_ATTEMPTS = 3
_MAX_DELETED_SHARE = 0.3


@dataclass(frozen=True)
class MaintenanceResult:
    data_files_compacted: int = 0
    delete_files_compacted: int = 0
    snapshots_expired: int = 0


def maintain(
    env: Environment, name: str, *, must_exist: bool, small_file_bytes: int, keep_ms: int
) -> MaintenanceResult:
    """Compact and expire a table and its state tables. A run that conflicts with this plans again."""
    table = env.lake.load(name) if must_exist else env.lake.find(name)
    if table is None or table.head is None:
        env.log.info(f"{name}: nothing has been published to it yet.")
        return MaintenanceResult()
    found = [cursors.find(table, owner) for owner in cursors.owners(table)]
    if not epochs.read_binding(table) and not any(each.cursor and each.cursor.layout for each in found):
        if lost := next((each.lost for each in found if each.lost), None):
            raise IPSError(f"{name}: it has no cursor, as {lost}. It was left alone; run its asset first.")
        raise IPSError(
            f"{name}: no incremental or landing asset writes this table, so it was left alone. "
            "Maintain it where it is written."
        )
    recorded = {
        state: position.snapshot
        for each in found
        for state, position in (each.cursor.states if each.cursor else {}).items()
        if env.lake.find(state)
    }
    counts = [
        _maintain(env, each, recorded.get(each), small_file_bytes, keep_ms) for each in (name, *recorded)
    ]
    return MaintenanceResult(*map(sum, zip(*counts, strict=True)))


def _maintain(
    env: Environment, name: str, needed: int | None, small_file_bytes: int, keep_ms: int
) -> tuple[int, int, int]:
    """`needed` is a snapshot to keep: the one of a state table that its target's cursor records."""
    with env.translating_errors(name):
        procedures = Procedures(env.sessions.get(name), env.lake.name)
        data = _retrying_conflicts(env, name, lambda now: _compact_data(procedures, now, small_file_bytes))
        deletes = _retrying_conflicts(env, name, lambda now: _compact_deletes(procedures, now))
        table = env.lake.load(name)
        pins.unpin_passed(env, table)
        expires_sooner = UPKEEP_SWITCH in table.properties and retention.max_age_ms(table) < keep_ms
        if expires_sooner and not retention.is_stated(table):  # Upkeep must not expire what this job keeps.
            procedures.set_properties(table, {retention.MAX_AGE: str(keep_ms)})
        return data, deletes, _expire(env, procedures, env.lake.load(name), keep_ms, needed)


def _compact_data(procedures: Procedures, table: TableState, small_file_bytes: int) -> int:
    """Iceberg's default threshold is 384 MB, which would rewrite a whole day for each few late rows."""
    options = {"min-file-size-bytes": compaction.small_file_limit(table, small_file_bytes)}
    if _has_many_deletes(table):
        # Iceberg's own ratio overlooks delete files that serve a whole partition.
        options["delete-file-threshold"] = 1
    return procedures.rewrite_data_files(table, options)


def _compact_deletes(procedures: Procedures, table: TableState) -> int:
    """Version 3 keeps one deletion vector for a file by itself."""
    if table.format_version != 2 or not table.total(table.head, "total-delete-files"):
        return 0
    # Deletes of rows that compaction has dropped would otherwise count towards that share forever.
    return procedures.rewrite_delete_files(table, {"rewrite-all": "true"} if _has_many_deletes(table) else {})


def _has_many_deletes(table: TableState) -> bool:
    deleted, rows = (table.total(table.head, f"total-{key}") for key in ("position-deletes", "records"))
    return deleted > rows * _MAX_DELETED_SHARE


def _retrying_conflicts(env: Environment, name: str, compact: Callable[[TableState], int]) -> int:
    """Run a compaction, and retry if Iceberg refuses it because a batch removed rows from its files."""
    tried: list[TableState] = []

    def attempt() -> int:
        tried.append(env.lake.load(name))
        return compact(tried[-1])

    def is_conflict(error: BaseException) -> bool:
        is_refused = java_errors.classes(error) & {java_errors.COMMIT_FAILED, java_errors.VALIDATION}
        return bool(is_refused) and env.lake.load(name).metadata_location != tried[-1].metadata_location

    try:
        return retries.for_conflict(is_conflict, _MAX_ATTEMPTS)(attempt)
    except Exception as error:
        if not is_conflict(error):
            raise
    env.log.warning(f"{name}: its compaction conflicted with a batch {_MAX_ATTEMPTS} times, and was skipped.")
    return 0


def _expire(
    env: Environment, procedures: Procedures, table: TableState, keep_ms: int, needed: int | None
) -> int:
    """Expire old snapshots, except the table's own cursors, a stream's last batch, and what consumers need.

    A pin alone keeps its consumer correct. The snapshots after it let that consumer skip compactions, and see
    rows that came and went.
    """
    times = {id_: snapshot.timestamp_ms for id_, snapshot in table.snapshots.items()}
    kept = [needed, *retention.own_cursors(table), *epochs.needed_snapshots(table)]
    before = retention.oldest_ms(table, kept, int(time.time() * 1000) - keep_ms)
    pinned = [(times[pin.snapshot], pin.owner) for pin in refs.pins(table) if pin.snapshot in times]
    if pinned and min(pinned)[0] < before:
        before, owner = min(pinned)
        env.log.info(
            f"{table.name}: snapshots that {owner} has not read are kept. If that asset is gone, drop its "
            "pin with `dagster-ips clean`."
        )
    before = retention.oldest_ms(table, pins.consumers_snapshots(env, table), before)
    if not any(timestamp < before for timestamp in times.values()):
        return 0
    procedures.expire(table, before)
    return len(table.snapshots.keys() - env.lake.load(table.name).snapshots.keys())
