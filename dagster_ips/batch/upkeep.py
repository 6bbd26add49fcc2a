"""Keep the tables that an asset writes fit, in small steps that are taken only once they pay.

Upkeep comes before a batch. So the head of a target is always a batch's own snapshot, and a consumer meets
a compaction only along with rows that it has to read anyway.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from dagster_ips.arguments import UPKEEP_SWITCH, check_upkeep_switch
from dagster_ips.batch.decide.decision import Mode, Plan
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.pins import consumers_snapshots
from dagster_ips.batch.state import quarantine, state_lifetime, state_tables
from dagster_ips.errors import DefinitionError
from dagster_ips.fault_points import FaultPoint, reach
from dagster_ips.iceberg import compaction, retention, services
from dagster_ips.iceberg.manifests import Manifests
from dagster_ips.iceberg.ranges import ChangeRange, union
from dagster_ips.iceberg.schema import Path
from dagster_ips.iceberg.table import TableState
from dagster_ips.phases import Phase
from dagster_ips.spark import sql
from dagster_ips.spark.procedures import Procedures
from dagster_ips.spark.pruning import filter_for
from dagster_ips.spark.tuning import Tuning

_KEPT_METADATA_FILES = 20
# With these, Iceberg itself merges manifests and deletes old metadata files as it commits. A merged manifest
# stays small, as a consumer has to decode it to find the new files.
_MERGE_MANIFESTS = {
    "commit.manifest.min-count-to-merge": "16",
    "commit.manifest.target-size-bytes": str(512 << 10),
}
_DELETE_METADATA = {
    "write.metadata.delete-after-commit.enabled": "true",
    "write.metadata.previous-versions-max": str(_KEPT_METADATA_FILES),
}
_RETENTION = ("history.expire.", "gc.enabled", UPKEEP_SWITCH)
_EXPIRED_BYTES = 1 << 30
_NO_LIMIT = 1 << 62


def is_on(env: Environment, table: str, properties: Mapping[str, str]) -> bool:
    """Whether a target with these properties gets upkeep. One with a misspelt switch does not."""
    try:
        return env.does_upkeep and check_upkeep_switch(table, properties)
    except DefinitionError as error:
        env.warn_once(f"upkeep {table}", f"{error} Until then it gets no upkeep.")
        return False


def before_batch(env: Environment, plan: Plan) -> list[str]:
    """Look after the plan's target and its state tables. Returns what was done, in words."""
    output, target, cursor = plan.definition.output, plan.target, plan.cursor
    if plan.mode is not Mode.REFUSED and quarantine.is_behind(env, plan):
        quarantine.update(env, plan.definition)  # Not optional, unlike the rest.
    if not (output and target and cursor) or plan.mode not in (Mode.INCREMENTAL, Mode.FULL):
        return []
    properties = {**target.properties, **output.table_properties}
    if not is_on(env, target.name, properties):
        return []
    # A full refresh replaces every file, and a batch with no new snapshot may never start Spark.
    compacts = plan.mode is Mode.INCREMENTAL and any(s.from_snapshot != s.to_snapshot for s in plan.sources)
    if not (compacts or plan.mode is Mode.FULL):
        return []
    if not _is_time_to_look(target, cursor.base, _tuning(env)):
        return []
    done = keep_fit(env, target, compacts=compacts, declared=output.table_properties)
    with _warning_of_failure(env, target.name):
        # Read again, as the target's expiry may have released some state.
        before, target = target, env.lake.load(target.name)
        for table, current, named in state_lifetime.tables(env, target, [output.quarantine_table]):
            is_written = current is not None or table.name == output.quarantine_table
            table = _retained_like(table, properties)
            done += keep_fit(env, table, [current], named=named, compacts=compacts and is_written)
        with env.stopwatch.timing(Phase.UPKEEP):
            done += (f"{name}: dropped" for name in state_lifetime.drop_unused(env, target, before))
    return done


def _retained_like(state: TableState, target: Mapping[str, str]) -> TableState:
    """A state table or a quarantine table with its target's retention, unless it states its own."""
    own = {key: value for key, value in state.properties.items() if key != UPKEEP_SWITCH}
    shared = {key: value for key, value in target.items() if key.startswith(_RETENTION)}
    return replace(state, metadata={**state.metadata, "properties": {**shared, **own}})


def _tuning(env: Environment) -> Tuning:
    """Upkeep's thresholds do not depend on the cluster, so this starts no JVM."""
    return Tuning.for_cores(1, env.tuning_overrides)


def _is_time_to_look(table: TableState, base: int | None, tuning: Tuning) -> bool:
    """Looking means decoding manifests, so only a batch after every few snapshots does."""
    if table.format_version == 1 or table.head is None or base not in table.snapshots:
        return True
    every = max(min(tuning.upkeep_files, tuning.upkeep_snapshots) // 4, 1)
    before, now = (table.snapshots[at].sequence_number // every for at in (base, table.head))
    return before != now


def keep_fit(
    env: Environment,
    table: TableState,
    needed: Iterable[int | None] = (),
    *,
    named: Collection[int] = (),
    compacts: bool = True,
    declared: Mapping[str, str] | None = None,
) -> list[str]:
    """Do what is due for one table. A failure is only a warning.

    `needed` and `named` are as for `retention.expirable`. `declared` has properties that the table is
    about to get.
    """
    name, done = table.name, list[str]()
    if services.is_in_s3_tables(table):  # That service compacts and expires by itself.
        return done
    with env.stopwatch.timing(Phase.UPKEEP), _warning_of_failure(env, name):
        for step in _Upkeep(env, table, declared or {}, named).steps(needed, compacts=compacts):
            done.append(f"{name}: {step}")
            env.log.info(f"{name}: upkeep {step}.")
            reach(FaultPoint.UPKEEP_STEP_DONE)
    return done


@contextmanager
def _warning_of_failure(env: Environment, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        env.warn_once(
            f"upkeep {name}",
            f"{name}: its upkeep failed ({env.describe(error)}). No row is affected, and a later batch "
            f"tries again. If this persists, set the table property {UPKEEP_SWITCH} to false.",
        )


def has_readable_retention(env: Environment, table: TableState) -> bool:
    """Warns if it has not."""
    if key := retention.unreadable_setting(table):
        env.warn_once(
            f"retention {table.name}",
            f"{table.name}: its property {key} is {table.properties[key]!r}, so no snapshot expires. Set "
            "it to a whole number, 0 or more.",
        )
    return key is None


class _Upkeep:
    """One table's steps. Each is one of Iceberg's own commits, so a run may be killed between any two."""

    def __init__(
        self, env: Environment, table: TableState, declared: Mapping[str, str], named: Collection[int]
    ) -> None:
        self.env, self.table, self.declared, self.named = env, table, declared, named
        self.tuning = _tuning(env)

    @cached_property
    def procedures(self) -> Procedures:
        return Procedures(self.env.sessions.get(self.table.name), self.env.lake.name)

    def steps(self, needed: Iterable[int | None], *, compacts: bool) -> Iterator[str]:
        yield from self._set_properties()
        # Before compacting, so that what was the head a moment ago stays whatever the retention.
        yield from self._expire(needed)
        if compacts and self.table.head is not None:
            yield from self._compact()

    def _set_properties(self) -> Iterator[str]:
        table = self.table
        # Another system may read a table that we did not create by the path of an older metadata file.
        is_ours = UPKEEP_SWITCH in table.properties or state_tables.STATE_OF in table.properties
        may_delete = is_ours and retention.may_delete_files(table)
        defaults = {**_MERGE_MANIFESTS, **(_DELETE_METADATA if may_delete else {})}
        given = {**table.properties, **self.declared}
        if given.get("write.metadata.delete-after-commit.enabled", "true").lower() != "true":
            defaults = _MERGE_MANIFESTS  # A shorter log would only leave more files unlisted.
        unset = {key: value for key, value in defaults.items() if key not in given}
        kept = min(table.int_property("write.metadata.previous-versions-max", 100), _KEPT_METADATA_FILES)
        if unset and len(table.metadata_log) >= kept:
            self.procedures.set_properties(table, unset)
            yield f"set {', '.join(unset)}"

    def _expire(self, needed: Iterable[int | None]) -> Iterator[str]:
        table, needed = self.table, list(needed)
        # Its owner may count on the whole history of a table that we adopted, or that 0.1.0 created.
        if not (UPKEEP_SWITCH in table.properties or retention.is_stated(table)):
            return
        if any(key.startswith(_RETENTION) for key, _ in self.declared.items() - table.properties.items()):
            return  # The batch is about to set a new retention.
        if not (has_readable_retention(self.env, table) and self._is_worth_expiring(needed)):
            return
        needed += consumers_snapshots(self.env, table)  # Only now, as this loads each consumer's target.
        if self._is_worth_expiring(needed):
            self.procedures.expire(table, retention.expirable(table, needed, self.named))
            left = self.env.lake.load(table.name).snapshots
            yield f"expired {len(table.snapshots.keys() - left)} snapshots"

    def _is_worth_expiring(self, needed: Iterable[int | None]) -> bool:
        """Expiry reads all the table's manifests, however few snapshots it removes."""
        snapshots = retention.expirable(self.table, needed, self.named)
        is_many = len(snapshots) >= max(self.tuning.upkeep_snapshots, len(self.table.snapshots) // 4)
        return is_many or sum(each.count("removed-files-size") for each in snapshots) >= _EXPIRED_BYTES

    def _compact(self) -> Iterator[str]:
        table, tuning, lake = self.table, self.tuning, self.env.lake
        manifests = Manifests(table)
        due = lake.with_retries(
            table.name,
            lambda: compaction.find_compaction(manifests, tuning.upkeep_files, tuning.upkeep_deleted_rows),
        )
        common = {
            "min-input-files": compaction.min_input_files(tuning.upkeep_files),
            "max-file-size-bytes": _NO_LIMIT,
        }
        data = deletes = 0
        if not due.mostly_deleted.is_empty:
            options = {**common, "min-file-size-bytes": 0, "delete-file-threshold": 1}
            data += self.procedures.rewrite_data_files(
                table, options, self._where(due.column, due.mostly_deleted)
            )
        for size, values in due.small_data_files.items():
            options, where = {**common, "min-file-size-bytes": size}, self._where(due.column, values)
            data += self.procedures.rewrite_data_files(table, options, where)
        rewritten = ChangeRange()
        if data and table.format_version == 2 and table.total(table.head, "total-position-deletes"):
            # Drops the deletes of the files that are gone, which the table's totals would go on counting.
            rewritten = union([due.mostly_deleted, *due.small_data_files.values()])
            where = self._where(due.column, rewritten)
            deletes += self.procedures.rewrite_delete_files(table, {"rewrite-all": "true"}, where)
        for size, values in due.small_delete_files.items():
            if values | rewritten != rewritten:
                options, where = {**common, "min-file-size-bytes": size}, self._where(due.column, values)
                deletes += self.procedures.rewrite_delete_files(table, options, where)
        if data or deletes:
            yield f"compacted {data} data files and {deletes} delete files"
        elif compaction.has_many_manifests(manifests):
            yield f"merged {self.procedures.rewrite_manifests(table)} manifests"

    def _where(self, column: Path | None, values: ChangeRange) -> str:
        if column is None:
            return ""
        kind = self.table.fields[column].type
        found = filter_for(self.procedures.spark, self.table, sql.quote(*column), kind, values)
        return found.where if found.bounds else ""
