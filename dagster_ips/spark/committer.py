"""The commits that a batch needs, made in Spark SQL for tables that only Java can commit to safely."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from pyspark.sql import SparkSession

from dagster_ips.errors import CommitUnknownError
from dagster_ips.iceberg.commits import REF_AGE_DAYS, Publication, is_published, require_head_unchanged
from dagster_ips.iceberg.cursor import Cursor
from dagster_ips.iceberg.lake import Lake
from dagster_ips.iceberg.refs import new_branch
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark import sql
from dagster_ips.spark.edit import Edit
from dagster_ips.spark.staging import StagingWriter
from dagster_ips.spark.tuning import Tuning


@dataclass(frozen=True)
class SparkCommitter:
    lake: Lake
    spark: SparkSession

    def _alter(self, table: TableState, clause: str) -> None:
        name = sql.table(self.lake.name, table.name)
        self.spark.catalog.refreshTable(name)
        self.spark.sql(f"ALTER TABLE {name} {clause}")

    def create_ref(self, table: TableState, name: str, ref_type: str, snapshot: int) -> None:
        where = f"AS OF VERSION {snapshot:d} RETAIN {REF_AGE_DAYS} DAYS"
        self._alter(table, f"CREATE {ref_type} IF NOT EXISTS {sql.quote(name)} {where}")

    def update_tags(self, table: TableState, add: Mapping[str, int], drop: Collection[str]) -> None:
        for name, snapshot in add.items():
            self.create_ref(table, name, "tag", snapshot)
        self.drop_refs(table, drop)

    def drop_refs(self, table: TableState, names: Collection[str]) -> None:
        for name in names:
            if ref := (table.metadata.get("refs") or {}).get(name):
                self._alter(table, f"DROP {ref['type']} IF EXISTS {sql.quote(name)}")

    def publish(self, table: TableState, publication: Publication) -> None:
        p = publication
        # fast_forward refuses a main that moved on, but not one that was rolled back.
        require_head_unchanged(self.lake.load(table.name), p.cursor)
        arguments = (sql.text(sql.table(self.lake.name, table.name)), "'main'", sql.text(p.branch))
        try:
            self.spark.sql(f"CALL {sql.quote(self.lake.name)}.system.fast_forward({', '.join(arguments)})")
        except Exception:
            now = self.lake.load(table.name)
            if not is_published(now, p.snapshot):
                require_head_unchanged(now, p.cursor)
                raise CommitUnknownError(
                    f"{table.name}: the catalog did not confirm a commit. The commit is atomic, so it is "
                    "safe to run again when the catalog is up."
                ) from None
        if p.drop_columns:
            self._alter(table, f"DROP COLUMNS ({', '.join(map(sql.quote, p.drop_columns))})")
        for old, new in p.rename_columns.items():
            self._alter(table, f"RENAME COLUMN {sql.quote(old)} TO {sql.quote(new)}")
        properties = {**(p.properties or {}), **p.cursor.copy_for_properties(p.owner, p.snapshot)}
        self._alter(table, f"SET {sql.table_properties(properties)}")
        if replaced := p.cursor.replaced_properties(table):
            self._alter(table, f"UNSET TBLPROPERTIES IF EXISTS ({', '.join(map(sql.text, replaced))})")
        self.drop_refs(table, [p.branch, *p.drop_branches])

    def commit_cursor_only(
        self,
        table: TableState,
        owner: str,
        cursor: Cursor,
        drop_branches: Collection[str],
        properties: Mapping[str, str] | None = None,
    ) -> int:
        stage = StagingWriter(self.lake, self.spark, self, table, new_branch(owner, cursor.run_id), Tuning())
        try:
            staged, snapshot = stage.write(Edit(), owner, cursor)
            self.publish(
                staged, Publication(owner, cursor, stage.branch, snapshot, drop_branches, (), {}, properties)
            )
        except Exception:
            stage.discard()
            raise
        return snapshot
