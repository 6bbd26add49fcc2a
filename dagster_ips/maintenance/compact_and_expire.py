"""Compact a target's small files, and expire the snapshots that no cursor needs."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from dagster_ips.arguments import UPKEEP_SWITCH
from dagster_ips.batch import pins, upkeep
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.state import state_lifetime
from dagster_ips.errors import IPSError
from dagster_ips.iceberg import compaction, cursor as cursors, refs, retention, retries
from dagster_ips.iceberg.table import MAIN, TableState
from dagster_ips.jvm import java_errors
from dagster_ips.landing import epochs
from dagster_ips.spark.procedures import Procedures

_MAX_ATTEMPTS = 3
_MAX_DELETED_SHARE = 0.3
_RECORDED_AGE = "dagster-ips.maintenance-retention-ms"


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
    counts = [_maintain(env, name, small_file_bytes, keep_ms)]
    before, table = table, env.lake.load(name)  # Its expiry may have released some state.
    if not retention.unreadable_setting(table):
        keep_ms = _kept_age_ms(table, keep_ms)
    for state, current, named in state_lifetime.tables(env, table, _quarantine_tables(env, table)):
        counts.append(_maintain(env, state.name, small_file_bytes, keep_ms, current, named))
    for dropped in state_lifetime.drop_unused(env, table, before):
        env.log.info(f"{dropped}: dropped, as no snapshot of {name} needs it.")
    return MaintenanceResult(*map(sum, zip(*counts, strict=True)))


def _quarantine_tables(env: Environment, target: TableState) -> list[str]:
    """Those of the assets that are defined beside the job."""
    outputs = (asset.output for asset in env.consumers() if asset.table == target.name)
    return [output.quarantine_table for output in outputs if output and output.quarantine_table]


def _maintain(
    env: Environment,
    name: str,
    small_file_bytes: int,
    keep_ms: int,
    needed: int | None = None,
    named: Collection[int] = (),
) -> tuple[int, int, int]:
    """Of a state table, `needed` is the snapshot in its target's cursor, and `named` those in older ones."""
    with env.translating_errors(name):
        procedures = Procedures(env.sessions.get(name), env.lake.name)
        data = _retrying_conflicts(env, name, lambda now: _compact_data(procedures, now, small_file_bytes))
        deletes = _retrying_conflicts(env, name, lambda now: _compact_deletes(procedures, now))
        table = env.lake.load(name)
        pins.unpin_passed(env, table)
        if not upkeep.has_readable_retention(env, table):
            return data, deletes, 0
        _record_retention(procedures, table, keep_ms)
        return data, deletes, _expire(env, procedures, env.lake.load(name), keep_ms, needed, named)


def _states_retention(table: TableState) -> bool:
    """Whether the table has a retention of its own, and not just the one that this job has recorded."""
    stated = table.properties.get(retention.MAX_AGE)
    return retention.is_stated(table) and (stated is None or stated != table.properties.get(_RECORDED_AGE))


def _kept_age_ms(table: TableState, keep_ms: int) -> int:
    if not _states_retention(table):
        return keep_ms
    return max(keep_ms, retention.max_age_ms(table, MAIN))


def _record_retention(procedures: Procedures, table: TableState, keep_ms: int) -> None:
    """Upkeep must not expire what this job keeps."""
    if UPKEEP_SWITCH in table.properties and not _states_retention(table):
        age = max(keep_ms, retention.DEFAULT_MAX_AGE_MS)
        if age != retention.max_age_ms(table):
            procedures.set_properties(table, dict.fromkeys((retention.MAX_AGE, _RECORDED_AGE), str(age)))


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
    env: Environment,
    procedures: Procedures,
    table: TableState,
    keep_ms: int,
    needed: int | None,
    named: Collection[int],
) -> int:
    """Expire old snapshots, except the table's own cursors, a stream's last batch, and what consumers need.

    A pin alone keeps its consumer correct. The snapshots after it let that consumer skip compactions, and see
    rows that came and went.
    """
    age_ms = _kept_age_ms(table, keep_ms)
    if age_ms > keep_ms:
        env.log.info(f"{table.name}: its own retention of {age_ms / 86_400_000:g} days is longer, and holds.")
    kept = [needed, *retention.own_cursors(table), *epochs.needed_snapshots(table)]
    before = retention.oldest_ms(table, kept, int(time.time() * 1000) - age_ms)
    for owner in {
        pin.owner for pin in refs.pins(table) if retention.oldest_ms(table, [pin.snapshot], before) < before
    }:
        env.log.info(
            f"{table.name}: snapshots that {owner} has not read are kept. If that asset is gone, drop its "
            "pin with `dagster-ips clean`."
        )
    expired = retention.expirable(table, [*kept, *pins.consumers_snapshots(env, table)], named, age_ms)
    if not expired:
        return 0
    procedures.expire(table, expired)
    return len(table.snapshots.keys() - env.lake.load(table.name).snapshots.keys())
