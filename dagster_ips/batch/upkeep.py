"""Compact the tables that an asset writes, and expire their snapshots.

A run does this upkeep every few batches, and only where the saving outweighs the cost. The maintenance job
calls the same `compact` and `expire` for whole tables.

Upkeep runs before a batch, not after it. The head of a target is therefore always a batch's own snapshot,
and a downstream asset sees a compaction only together with new rows that it must read anyway.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from dagster_ips.arguments import UPKEEP_SWITCH, check_upkeep_switch
from dagster_ips.batch.decide.decision import Mode, Plan
from dagster_ips.batch.downstream import consumers_snapshots
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.state import quarantine, state_lifetime, state_tables
from dagster_ips.errors import DefinitionError
from dagster_ips.fault_points import FaultPoint, reach
from dagster_ips.iceberg import compaction, retention, services
from dagster_ips.iceberg.compaction import Compaction
from dagster_ips.iceberg.manifests import Manifests
from dagster_ips.iceberg.ranges import ChangeRange, union
from dagster_ips.iceberg.table import Snapshot, TableState
from dagster_ips.phases import Phase
from dagster_ips.spark import sql
from dagster_ips.spark.procedures import Procedures
from dagster_ips.spark.pruning import filter_for
from dagster_ips.spark.tuning import Tuning

_KEPT_METADATA_FILES = 20
# With these properties, Iceberg merges manifests and deletes old metadata files as it commits. A merged
# manifest is kept small, because a downstream asset must decode it to find the new files.
_MERGE_MANIFESTS = {
    "commit.manifest.min-count-to-merge": "16",
    "commit.manifest.target-size-bytes": str(512 << 10),
}
_DELETE_METADATA = {
    "write.metadata.delete-after-commit.enabled": "true",
    "write.metadata.previous-versions-max": str(_KEPT_METADATA_FILES),
}
_RETENTION_PROPERTIES = ("history.expire.", "gc.enabled", UPKEEP_SWITCH)
_BYTES_WORTH_EXPIRING = 1 << 30


def is_on(env: Environment, table: str, properties: Mapping[str, str]) -> bool:
    """Whether a target with these properties gets upkeep. A misspelt switch turns it off, with a warning."""
    try:
        return env.does_upkeep and check_upkeep_switch(table, properties)
    except DefinitionError as error:
        env.warn_once(f"upkeep {table}", f"{error} Until then the table gets no upkeep.")
        return False


def before_batch(env: Environment, plan: Plan) -> list[str]:
    """Do the upkeep that is due for the plan's target and its state tables. Returns a line for each step."""
    output, target, cursor = plan.definition.output, plan.target, plan.cursor
    if plan.mode is not Mode.REFUSED and quarantine.is_behind(env, plan):
        quarantine.update(env, plan.definition)  # Needed even if upkeep is switched off.
    if not (output and target and cursor) or plan.mode not in (Mode.INCREMENTAL, Mode.FULL):
        return []
    properties = {**target.properties, **output.table_properties}
    if not is_on(env, target.name, properties):
        return []
    # A full refresh replaces every file, and a batch with no new snapshot may never start Spark.
    compacts = plan.mode is Mode.INCREMENTAL and any(s.from_snapshot != s.to_snapshot for s in plan.sources)
    if not (compacts or plan.mode is Mode.FULL):
        return []
    if not _is_time_to_check(target, cursor.base, _tuning(env)):
        return []
    done = run_due_steps(env, target, compacts=compacts, declared=output.table_properties)
    with _warning_of_failure(env, target.name):
        # The target's expired snapshots may have been the last to refer to some state.
        target = env.lake.load(target.name)
        for table, current, named in state_lifetime.tables(env, target, [output.quarantine_table]):
            is_written = current is not None or table.name == output.quarantine_table
            table = _with_retention_of(table, properties)
            done += run_due_steps(env, table, [current], named=named, compacts=compacts and is_written)
        with env.stopwatch.timing(Phase.UPKEEP):
            done += (f"{name}: dropped" for name in state_lifetime.drop_unused(env, target))
    return done


def run_due_steps(
    env: Environment,
    table: TableState,
    needed: Sequence[int | None] = (),
    *,
    named: Collection[int] = (),
    compacts: bool = True,
    declared: Mapping[str, str] | None = None,
) -> list[str]:
    """Do the upkeep that is due for one table. Returns a line for each step, and only warns of a failure.

    Each step is an ordinary Iceberg commit, so a run may be killed between any two. `needed` and `named` are
    as for `retention.expirable`. `declared` has the properties that the next batch will set on the table.
    """
    name, done = table.name, list[str]()
    if services.is_in_s3_tables(table):  # That service compacts and expires by itself.
        return done

    def steps() -> Iterator[str]:
        yield from _set_properties(env, table, declared or {})
        # Expiry comes before compaction, so that the current head is kept whatever the retention.
        yield from _expire_if_due(env, table, needed, named, declared or {})
        if compacts and table.head is not None:
            yield from _compact_if_due(env, table)

    with env.stopwatch.timing(Phase.UPKEEP), _warning_of_failure(env, name):
        for step in steps():
            done.append(f"{name}: {step}")
            env.log.info(f"{name}: upkeep {step}.")
            reach(FaultPoint.UPKEEP_STEP_DONE)
    return done


def compact(env: Environment, table: TableState, due: Compaction) -> tuple[int, int]:
    """Rewrite the files that are due. Returns how many data files and delete files were replaced."""
    procedures = procedures_for(env, table)

    def where(values: ChangeRange) -> str:
        if due.column is None:
            return ""
        column_type = table.fields[due.column].type
        found = filter_for(procedures.spark, table, sql.quote(*due.column), column_type, values)
        return found.where if found.bounds else ""

    def smaller_than(size: int) -> dict[str, int]:
        return {
            "min-file-size-bytes": size,
            "max-file-size-bytes": compaction.NO_SIZE_LIMIT,
            "min-input-files": due.min_input_files,
        }

    data = deletes = 0
    if not due.mostly_deleted.is_empty:
        # Iceberg's own delete ratio overlooks delete files that apply to a whole partition.
        options = {**smaller_than(0), "delete-file-threshold": 1}
        data += procedures.rewrite_data_files(table, options, where(due.mostly_deleted))
    for size, values in due.small_data_files.items():
        data += procedures.rewrite_data_files(table, smaller_than(size), where(values))
    rewritten = ChangeRange()
    has_position_deletes = table.format_version == 2 and table.total(table.head, "total-position-deletes")
    if has_position_deletes and (data or not due.mostly_deleted.is_empty):
        # This drops the deletes of the replaced data files, which the table's totals would go on counting.
        rewritten = union([due.mostly_deleted, *due.small_data_files.values()])
        deletes += procedures.rewrite_delete_files(table, {"rewrite-all": "true"}, where(rewritten))
    for size, values in due.small_delete_files.items():
        if values | rewritten != rewritten:
            deletes += procedures.rewrite_delete_files(table, smaller_than(size), where(values))
    return data, deletes


def expire(
    env: Environment,
    table: TableState,
    needed: Sequence[int | None],
    named: Collection[int],
    *,
    max_age_ms: int | None = None,
    min_count: int = 1,
) -> int:
    """Expire the old snapshots that no consumer needs, and return how many expired.

    Expiry reads all the table's manifests, however few snapshots it removes. It is therefore skipped unless
    it would remove `min_count` snapshots, or free much storage. The other arguments are as for
    `retention.expirable`.
    """
    if key := retention.invalid_setting(table):
        env.warn_once(
            f"retention {table.name}",
            f"{table.name}: the table property {key} is {table.properties[key]!r}, so no snapshot expires. "
            "Set it to a whole number, 0 or more.",
        )
        return 0

    def is_worthwhile(snapshots: Collection[Snapshot]) -> bool:
        freed_bytes = sum(each.count("removed-files-size") for each in snapshots)
        return len(snapshots) >= min_count or freed_bytes >= _BYTES_WORTH_EXPIRING

    # Finding the consumers' snapshots loads each consumer's target, so check without them first.
    if not is_worthwhile(retention.expirable(table, needed, named, max_age_ms)):
        return 0
    expired = retention.expirable(table, [*needed, *consumers_snapshots(env, table)], named, max_age_ms)
    if not is_worthwhile(expired):
        return 0
    procedures_for(env, table).expire(table, expired)
    return len(table.snapshots.keys() - env.lake.load(table.name).snapshots)


def procedures_for(env: Environment, table: TableState) -> Procedures:
    """Iceberg's procedures for the table's catalog. This starts Spark."""
    return Procedures(env.sessions.get(table.name), env.lake.name)


def _with_retention_of(state: TableState, target: Mapping[str, str]) -> TableState:
    """A state or quarantine table, with its target's retention properties where it has none of its own."""
    own = {key: value for key, value in state.properties.items() if key != UPKEEP_SWITCH}
    inherited = {key: value for key, value in target.items() if key.startswith(_RETENTION_PROPERTIES)}
    return replace(state, metadata={**state.metadata, "properties": {**inherited, **own}})


def _tuning(env: Environment) -> Tuning:
    """Upkeep's thresholds do not depend on the cluster's size. Unlike `env.tuning`, this starts no JVM."""
    return Tuning.for_cores(1, env.tuning_overrides)


def _is_time_to_check(table: TableState, base: int | None, tuning: Tuning) -> bool:
    """Finding what is due means decoding manifests, so it is done only once every few snapshots."""
    if table.format_version == 1 or table.head is None or base not in table.snapshots:
        return True
    every = max(min(tuning.upkeep_files, tuning.upkeep_snapshots) // 4, 1)
    before, now = (table.snapshots[at].sequence_number // every for at in (base, table.head))
    return before != now


@contextmanager
def _warning_of_failure(env: Environment, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        env.warn_once(
            f"upkeep {name}",
            f"{name}: its upkeep failed ({env.describe(error)}). No row is affected, and a later batch "
            f"retries. If this persists, set the table property {UPKEEP_SWITCH} to false.",
        )


def _set_properties(env: Environment, table: TableState, declared: Mapping[str, str]) -> Iterator[str]:
    # If the library did not create the table, another system may read it by an older metadata file's path.
    is_library_table = UPKEEP_SWITCH in table.properties or state_tables.STATE_OF in table.properties
    given = {**table.properties, **declared}
    # If the user has switched deletion off, a shorter metadata log would only leave more orphan files.
    allows_deletion = given.get("write.metadata.delete-after-commit.enabled", "true").lower() == "true"
    may_delete = is_library_table and allows_deletion and retention.may_delete_files(table)
    defaults = {**_MERGE_MANIFESTS, **(_DELETE_METADATA if may_delete else {})}
    unset = {key: value for key, value in defaults.items() if key not in given}
    kept = min(table.int_property("write.metadata.previous-versions-max", 100), _KEPT_METADATA_FILES)
    if unset and len(table.metadata_log) >= kept:
        procedures_for(env, table).set_properties(table, unset)
        yield f"set {', '.join(unset)}"


def _expire_if_due(
    env: Environment,
    table: TableState,
    needed: Sequence[int | None],
    named: Collection[int],
    declared: Mapping[str, str],
) -> Iterator[str]:
    # With neither the switch nor a retention set, the table's owner may rely on its whole history.
    if not (UPKEEP_SWITCH in table.properties or retention.is_set(table)):
        return
    if any(key.startswith(_RETENTION_PROPERTIES) for key, _ in declared.items() - table.properties.items()):
        return  # The batch is about to set a new retention.
    min_count = max(_tuning(env).upkeep_snapshots, len(table.snapshots) // 4)
    if count := expire(env, table, needed, named, min_count=min_count):
        yield f"expired {count} snapshots"


def _compact_if_due(env: Environment, table: TableState) -> Iterator[str]:
    tuning, manifests = _tuning(env), Manifests(table)
    due = env.lake.with_retries(
        table.name,
        lambda: compaction.find_compaction(manifests, tuning.upkeep_files, tuning.upkeep_deleted_rows),
    )
    data, deletes = (0, 0) if due.is_empty else compact(env, table, due)
    if data or deletes:
        yield f"compacted {data} data files and {deletes} delete files"
    elif compaction.has_many_manifests(manifests):
        yield f"merged {procedures_for(env, table).rewrite_manifests(table)} manifests"
