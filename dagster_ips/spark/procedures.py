"""Compact a table and expire its snapshots, with Iceberg's own procedures."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from pyspark.sql import Row, SparkSession

from dagster_ips.iceberg.table import Snapshot, TableState
from dagster_ips.spark import sql


@dataclass(frozen=True)
class Procedures:
    """Calls the Spark procedures of one catalog. Each rewrite returns how many files it replaced."""

    spark: SparkSession
    catalog: str

    def rewrite_data_files(self, table: TableState, options: Mapping[str, object], where: str = "") -> int:
        done = self._call("rewrite_data_files", table, *_arguments(options, where))
        return int(done["rewritten_data_files_count"])

    def rewrite_delete_files(self, table: TableState, options: Mapping[str, object], where: str = "") -> int:
        done = self._call("rewrite_position_delete_files", table, *_arguments(options, where))
        return int(done["rewritten_delete_files_count"])

    def rewrite_manifests(self, table: TableState) -> int:
        return int(self._call("rewrite_manifests", table)["rewritten_manifests_count"])

    def expire(self, table: TableState, snapshots: Collection[Snapshot]) -> None:
        """Expire these snapshots. Iceberg also expires any that are past their branch's own retention."""
        ids = ", ".join(f"{snapshot.id:d}L" for snapshot in snapshots)
        arguments = f"older_than => {sql.instant(0)}", f"snapshot_ids => array({ids})"
        self._call("expire_snapshots", table, *arguments, "stream_results => true")

    def set_current_snapshot(self, table: TableState, snapshot: int) -> None:
        self._call("set_current_snapshot", table, f"snapshot_id => {snapshot:d}L")

    def set_properties(self, table: TableState, properties: Mapping[str, str]) -> None:
        self.spark.sql(f"ALTER TABLE {self._refreshed(table)} SET {sql.table_properties(properties)}")

    def _call(self, procedure: str, table: TableState, *arguments: str) -> Row:
        given = ", ".join([f"table => {sql.text(self._refreshed(table))}", *arguments])
        return self.spark.sql(f"CALL {sql.quote(self.catalog)}.system.{procedure}({given})").collect()[0]

    def _refreshed(self, table: TableState) -> str:
        name = sql.table(self.catalog, table.name)
        self.spark.catalog.refreshTable(name)
        return name


def _arguments(options: Mapping[str, object], where: str) -> list[str]:
    pairs = ", ".join(f"{sql.text(key)}, {sql.text(str(value))}" for key, value in options.items())
    given = {f"options => map({pairs})": options, f"where => {sql.text(where)}": where}
    return [argument for argument, value in given.items() if value]
