"""Write a batch to a branch of its target, where no reader of the table sees it."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from pyspark.sql import DataFrame, SparkSession, functions as F

from dagster_ips.errors import CatalogError, ConflictError, IPSError
from dagster_ips.fault_points import FaultPoint, reach
from dagster_ips.iceberg import position_deletes, schema
from dagster_ips.iceberg.commits import Committer, require_head_unchanged
from dagster_ips.iceberg.cursor import Cursor
from dagster_ips.iceberg.lake import Lake, redact
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark import sql
from dagster_ips.spark.edit import EVERY_ROW, FILE, POSITION, Edit, Removal
from dagster_ips.spark.local_rows import is_local
from dagster_ips.spark.schema_change import stored_schema
from dagster_ips.spark.session import explain, refresh
from dagster_ips.spark.tuning import Tuning


@dataclass(frozen=True)
class StagingWriter:
    """Writes one batch to its staging branch."""

    lake: Lake
    spark: SparkSession
    committer: Committer
    target: TableState
    branch: str
    tuning: Tuning
    stored_as: Mapping[str, str] = field(default_factory=dict)
    """Output columns that are written under another name until the batch is published."""

    @property
    def _table(self) -> str:
        return sql.table(self.lake.name, self.target.name)

    @property
    def _branch(self) -> str:
        return f"{self._table}.{sql.quote(f'branch_{self.branch}')}"

    @property
    def _accepts_any_schema(self) -> bool:
        return self.target.is_enabled("write.spark.accept-any-schema")

    @property
    def _is_copy_on_write(self) -> bool:
        modes = (self.target.properties.get(f"write.{each}.mode", "") for each in ("merge", "delete"))
        return "merge-on-read" not in map(str.lower, modes)

    def write(self, edit: Edit, owner: str, cursor: Cursor) -> tuple[TableState, int]:
        """Stage the edit. Returns the table's new state, and the staged snapshot, which carries the cursor.

        Rows are removed first and added last. Only an append or overwrite can put the cursor in its
        snapshot's summary; a DELETE or MERGE would need a session setting, which would also affect other
        writes.
        """
        self._refuse_wap()
        require_head_unchanged(self.target, cursor)
        if edit.remove is EVERY_ROW:
            edit = replace(edit, remove=None, replaces_all=True)
        tip, remove = cursor.base, edit.remove
        if tip is None:
            self._create_first_branch()
            tip = self._branch_head(None, cursor)[1]
        elif remove and (removed := self._remove_located(remove, tip)):
            tip, remove = removed, None
        else:
            self.committer.create_ref(self.target, self.branch, "branch", tip)
        refresh(self.spark, self.lake.name, self.target.name)
        try:
            if remove and self._has_new_variant(tip):
                # Iceberg 1.12 fails to scan a snapshot for a variant column that the snapshot's schema lacks.
                self._add(Edit(), {})
                tip = self._branch_head(tip, cursor)[1]
            if remove:
                self._remove(remove)
                tip = self._branch_head(tip, cursor)[1]
            reach(FaultPoint.ROWS_REMOVED)
            self._add(edit, cursor.summary(owner))
        except Exception:
            # Raises `ConflictError`, which is retried, if a conflict was the cause.
            self._branch_head(tip, cursor)
            raise
        state, staged = self._branch_head(tip, cursor)
        if not cursor.summary(owner).items() <= state.snapshots[staged].summary.items():
            raise IPSError(
                f"{state.name}: Spark's write did not reach the staging branch with its cursor, so nothing "
                "was published. Unset the session's spark.wap.* and spark.sql.iceberg.snapshot-property.* "
                "settings."
            )
        return state, staged

    def discard(self) -> None:
        """Drop the branch after a failure. If this fails too, the next batch or `clean` drops it."""
        with suppress(Exception):
            reach(FaultPoint.FAILED)
            self.committer.drop_refs(self.lake.load(self.target.name), [self.branch])

    def _create_first_branch(self) -> None:
        try:
            self.spark.sql(f"ALTER TABLE {self._table} CREATE BRANCH {sql.quote(self.branch)}")
        except Exception as error:
            if self.lake.load(self.target.name).metadata_location != self.target.metadata_location:
                raise  # Another writer may be the cause.
            raise CatalogError(
                f"{self.target.name}: the catalog could not create a branch to stage the batch on "
                f"({redact(explain(error), self.lake.secrets)}). No row was written. Run `dagster-ips "
                "doctor` to check that the catalog supports branches, and check its permissions."
            ) from None

    def _refuse_wap(self) -> None:
        if self.target.is_enabled("write.wap.enabled"):
            for setting in ("spark.wap.id", "spark.wap.branch"):
                if self.spark.conf.get(setting, None):
                    raise IPSError(
                        f"{self.target.name}: the session sets {setting}, which would send the batch's "
                        "writes elsewhere. Unset it: each batch is staged on a branch of its own."
                    )

    def _branch_head(self, tip: int | None, cursor: Cursor) -> tuple[TableState, int]:
        """The branch's head, which must be `tip` or its child: Spark recreates a dropped branch from main."""
        state = self.lake.load(self.target.name)
        require_head_unchanged(state, cursor)
        if state.schema_digest != self.target.schema_digest:
            raise ConflictError(f"{state.name}: the table was altered while the batch was staged. Run again.")
        head = state.refs.get(self.branch)
        if head is None or tip not in (head, state.snapshots[head].parent):
            raise ConflictError(
                f"{state.name}: the staging branch was dropped or moved while the batch was written to it. "
                "Run again."
            )
        return state, head

    def _has_new_variant(self, snapshot: int) -> bool:
        known = self.target.snapshots.get(snapshot)
        has_variant = any(each.type == "variant" for each in self.target.fields.values())
        return has_variant and known is not None and known.schema_id != self.target.schema_id

    def _remove_located(self, remove: Removal, base: int) -> int | None:
        """Write position deletes from the driver.

        Returns the new snapshot, or `None` if Spark must delete.
        """
        if remove.located is None or remove.count > self.tuning.max_position_deletes:
            return None
        if not position_deletes.can_write(self.lake, self.target):  # The schema change may have ruled it out.
            return None
        max_files = self.tuning.max_position_delete_files
        positions: dict[str, list[int]] = {}
        if is_local(remove.located):
            for file, position in remove.located.select(FILE, POSITION).collect():
                positions.setdefault(file, []).append(position)
        else:
            by_file = remove.located.coalesce(1).groupBy(FILE).agg(F.collect_list(POSITION))
            positions = {row[0]: row[1] for row in by_file.limit(max_files + 1).collect()}
        if not 0 < len(positions) <= max_files:
            return None
        return position_deletes.stage(self.lake, self.target, base, self.branch, positions)

    def _remove(self, remove: Removal) -> None:
        if remove.keys is None:
            self.spark.sql(f"DELETE FROM {self._branch} WHERE {remove.where}")
            return
        # To rewrite a file of wide rows, a MERGE takes several times the CPU of a DELETE.
        if self._is_copy_on_write and (condition := remove.keys.collect_condition(remove.columns)):
            self._remove(Removal(sql.all_of([remove.where, condition])))
            return
        view = f"ips_keys_{uuid.uuid4().hex}"
        # A MERGE joins each stored row to every copy of its key.
        remove.keys.deduplicated().with_join_hint.createTempView(view)
        matches = remove.keys.equals(remove.columns)
        try:
            if self._accepts_any_schema:  # Spark resolves no column in a MERGE into such a table.
                where = sql.all_of([remove.where, f"EXISTS (SELECT 1 FROM {view} WHERE {matches})"])
                self.spark.sql(f"DELETE FROM {self._branch} WHERE {where}")
            else:
                on = sql.all_of([remove.where, matches])
                self.spark.sql(f"MERGE INTO {self._branch} USING {view} ON {on} WHEN MATCHED THEN DELETE")
        finally:
            self.spark.catalog.dropTempView(view)

    def _add(self, edit: Edit, summary: Mapping[str, str]) -> None:
        rows = self.spark.table(self._table).limit(0) if edit.add is None else self._in_stored_shape(edit.add)
        if self._accepts_any_schema:  # Spark then neither casts nor reorders what it writes.
            rows = rows.to(stored_schema(self.spark.table(self._table).schema, {}))
        options = {f"snapshot-property.{key}": value for key, value in summary.items()}
        tasks = None if edit.add_count is None else edit.add_count // self.tuning.rows_per_write_task + 1
        is_ordered = self.target.metadata.get("default-sort-order-id", 0) != 0
        if tasks and tasks <= self.tuning.max_unshuffled_tasks and not is_ordered:
            if "write.distribution-mode" not in self.target.properties:
                options |= {"distribution-mode": "none", "fanout-enabled": "false"}
            rows = rows.coalesce(tasks if edit.is_materialized else self.tuning.max_unshuffled_tasks)
        writer = rows.writeTo(self._branch).options(**options)
        if edit.replaces_all:
            writer.overwrite(F.lit(True))
        else:
            writer.append()

    def _in_stored_shape(self, rows: DataFrame) -> DataFrame:
        names = rows.columns
        if not self.stored_as and names == schema.columns(self.target.fields):
            # Given the result of `spark.sql` itself, a writer would parse it again, without its views.
            return rows.selectExpr("*")
        given = {self.stored_as.get(name, name).lower(): sql.column(name) for name in names}
        return rows.select(
            *(
                given.get(f.name.lower(), F.lit(None).cast(f.dataType)).alias(f.name)
                for f in self.spark.table(self._table).schema.fields
            )
        )
