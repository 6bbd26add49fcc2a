"""Run upkeep's compaction and expiry on the whole of a target and its state tables, due or not."""

from __future__ import annotations

import time
from collections.abc import Collection
from typing import NamedTuple

from dagster_ips.arguments import UPKEEP_SWITCH
from dagster_ips.batch import pins, upkeep
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.state import state_lifetime
from dagster_ips.errors import IPSError
from dagster_ips.iceberg import compaction, cursor_lookup, refs, retention, retries
from dagster_ips.iceberg.table import MAIN, TableState
from dagster_ips.jvm import java_errors
from dagster_ips.landing import epochs

_MAX_ATTEMPTS = 3
# Equal to the table's retention if the job set that retention, and may therefore change it.
_RECORDED_AGE = "dagster-ips.maintenance-retention-ms"


class MaintenanceResult(NamedTuple):
    data_files_compacted: int = 0
    delete_files_compacted: int = 0
    snapshots_expired: int = 0


def maintain(
    env: Environment, name: str, *, must_exist: bool, small_file_bytes: int, keep_ms: int
) -> MaintenanceResult:
    """Compact and expire a target and its state tables. A batch that conflicts with this is planned again."""
    table = env.lake.load(name) if must_exist else env.lake.find(name)
    if table is None or table.head is None:
        env.log.info(f"{name}: nothing has been published to the table yet.")
        return MaintenanceResult()
    _require_written_by_an_asset(table)
    keep_ms = _kept_age_ms(table, keep_ms)
    results = [_maintain(env, name, small_file_bytes, keep_ms)]
    # The target's expired snapshots may have been the last to refer to some state.
    table = env.lake.load(name)
    quarantine_tables = [a.output.quarantine_table for a in env.consumers() if a.table == name and a.output]
    for state, current, named in state_lifetime.tables(env, table, quarantine_tables):
        results.append(_maintain(env, state.name, small_file_bytes, keep_ms, current, named))
    for dropped in state_lifetime.drop_unused(env, table):
        env.log.info(f"{dropped}: dropped, because no snapshot of {name} needs it.")
    return MaintenanceResult(*map(sum, zip(*results, strict=True)))


def _require_written_by_an_asset(table: TableState) -> None:
    found = [cursor_lookup.find(table, owner) for owner in cursor_lookup.owners(table)]
    if epochs.read_binding(table) or any(each.cursor and each.cursor.layout for each in found):
        return
    if lost := next((each.lost for each in found if each.lost), None):
        raise IPSError(
            f"{table.name}: it has no cursor, because {lost}. The table was left alone; run its asset first."
        )
    raise IPSError(
        f"{table.name}: no incremental or landing asset writes this table, so it was left alone. "
        "Maintain it with the system that writes it."
    )


def _maintain(
    env: Environment,
    name: str,
    small_file_bytes: int,
    keep_ms: int,
    current: int | None = None,
    named: Collection[int] = (),
) -> MaintenanceResult:
    """`current` is a state table's snapshot in the target's cursor, and `named` those in older cursors."""
    with env.translating_errors(name):
        data, deletes = _compact(env, name, small_file_bytes)
        table = env.lake.load(name)
        pins.unpin_passed(env, table)
        keep_ms = _kept_age_ms(table, keep_ms)
        if not retention.invalid_setting(table):
            _record_retention(env, table, keep_ms)
            _log_what_is_kept(env, table, keep_ms)
        table = env.lake.load(name)
        needed = [current, *epochs.needed_snapshots(table)]
        return MaintenanceResult(data, deletes, upkeep.expire(env, table, needed, named, max_age_ms=keep_ms))


def _kept_age_ms(table: TableState, keep_ms: int) -> int:
    """The job's retention, or the table's own if that is longer."""
    if retention.invalid_setting(table) or not _has_users_retention(table):
        return keep_ms
    return max(keep_ms, retention.max_age_ms(table, MAIN))


def _log_what_is_kept(env: Environment, table: TableState, keep_ms: int) -> None:
    env.log.info(f"{table.name}: snapshots are kept for {keep_ms / 86_400_000:g} days.")
    old = {each.id for each in table.snapshots.values() if each.timestamp_ms < time.time() * 1000 - keep_ms}
    for owner in {pin.owner for pin in refs.pins(table) if pin.snapshot in old}:
        env.log.info(
            f"{table.name}: older snapshots that {owner} has not read are kept too. If that asset is gone, "
            "drop its pin with `dagster-ips clean`."
        )


def _has_users_retention(table: TableState) -> bool:
    """Whether the table has a retention that someone other than this job has set."""
    age = table.properties.get(retention.MAX_AGE)
    return retention.is_set(table) and (age is None or age != table.properties.get(_RECORDED_AGE))


def _record_retention(env: Environment, table: TableState, keep_ms: int) -> None:
    """Store the job's retention on the table, so that a run's upkeep does not expire what the job keeps."""
    age = max(keep_ms, retention.DEFAULT_MAX_AGE_MS)
    may_record = UPKEEP_SWITCH in table.properties and not _has_users_retention(table)
    if may_record and age != retention.max_age_ms(table):
        properties = dict.fromkeys((retention.MAX_AGE, _RECORDED_AGE), str(age))
        upkeep.procedures_for(env, table).set_properties(table, properties)


def _compact(env: Environment, name: str, small_file_bytes: int) -> tuple[int, int]:
    """Compact, and retry if Iceberg rejects the commit because a batch deleted rows from the same files."""
    tried: list[TableState] = []

    def attempt() -> tuple[int, int]:
        tried.append(table := env.lake.load(name))
        return upkeep.compact(env, table, compaction.whole_table(table, small_file_bytes))

    def is_conflict(error: BaseException) -> bool:
        is_rejected = java_errors.classes(error) & {java_errors.COMMIT_FAILED, java_errors.VALIDATION}
        return bool(is_rejected) and env.lake.load(name).metadata_location != tried[-1].metadata_location

    try:
        return retries.for_conflict(is_conflict, _MAX_ATTEMPTS)(attempt)
    except Exception as error:
        if not is_conflict(error):
            raise
    env.log.warning(f"{name}: compaction conflicted with a batch {_MAX_ATTEMPTS} times, and was skipped.")
    return 0, 0
