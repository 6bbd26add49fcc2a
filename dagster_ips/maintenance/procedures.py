"""Compact a table and expire its snapshots, with Iceberg's own procedures."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from pyspark.sql import Row, SparkSession

from dagster_ips.iceberg.table import TableState
from dagster_ips.spark import sql

_TARGET_FILE_BYTES = 512 << 20
_MAX_DELETED_SHARE = 0.3


@dataclass(frozen=True)
class Procedures:
    """Calls the Spark procedures of one catalog."""

    spark: SparkSession
    catalog: str

    def _call(self, procedure: str, table: TableState, *arguments: str) -> Row:
        name = sql.table(self.catalog, table.name)
        self.spark.catalog.refreshTable(name)
        given = ", ".join([f"table => {sql.text(name)}", *arguments])
        return self.spark.sql(f"CALL {sql.quote(self.catalog)}.system.{procedure}({given})").collect()[0]

    def compact_data(self, table: TableState, small_file_bytes: int) -> int:
        """Returns how many files were replaced.

        Iceberg's default threshold is 384 MB, which would rewrite a whole day for each few late rows.
        """
        target = int(table.properties.get("write.target-file-size-bytes", _TARGET_FILE_BYTES))
        options = {"min-file-size-bytes": min(small_file_bytes, target * 3 // 4)}
        if _has_many_deletes(table):
            # Iceberg's own ratio overlooks delete files that serve a whole partition.
            options["delete-file-threshold"] = 1
        return int(self._call("rewrite_data_files", table, _options(options))["rewritten_data_files_count"])

    def compact_deletes(self, table: TableState) -> int:
        """Returns how many files were replaced. Version 3 keeps one deletion vector for a file by itself."""
        if table.format_version != 2 or not table.total(table.head, "total-delete-files"):
            return 0
        # Deletes of rows that compaction has dropped would otherwise count towards that share forever.
        options = [_options({"rewrite-all": "true"})] if _has_many_deletes(table) else []
        done = self._call("rewrite_position_delete_files", table, *options)
        return int(done["rewritten_delete_files_count"])

    def expire(self, table: TableState, before_ms: int) -> None:
        self._call(
            "expire_snapshots", table, f"older_than => {sql.instant(before_ms)}", "stream_results => true"
        )


def _has_many_deletes(table: TableState) -> bool:
    deleted, rows = (table.total(table.head, f"total-{key}") for key in ("position-deletes", "records"))
    return deleted > rows * _MAX_DELETED_SHARE


def _options(options: Mapping[str, object]) -> str:
    return f"options => map({', '.join(f'{sql.text(k)}, {sql.text(str(v))}' for k, v in options.items())})"
