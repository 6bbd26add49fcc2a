"""A history of tables that Spark writes once, and that many tests replay by committing its snapshots."""

import time

from pyiceberg.table.update import AddSnapshotUpdate, SetSnapshotRefUpdate

from tests.derived import TABLES, create_tables


class RecordedHistory:
    """The tables of `tests.derived` through some batches of SQL statements.

    Every replay reads the same files, so a test must not expire snapshots or take files away.
    """

    def __init__(self, lake, batches):
        create_tables(lake)
        self._tables = [{name: lake.pyiceberg(name) for name in TABLES}]
        for statements in batches:
            for statement in statements:
                lake.sql(statement)
            self._tables.append({name: lake.pyiceberg(name) for name in TABLES})

    def replay(self, lake, names, batches):
        """Bring these tables of another namespace to where they stood after this number of batches."""
        catalog = lake.access.catalog
        for name in names:
            recorded = self._tables[batches][name]
            table = catalog.create_table_if_not_exists(
                lake.name(name), recorded.schema(), properties=recorded.properties
            )
            updates = []
            for snapshot in recorded.snapshots()[len(table.snapshots()) :]:
                # Iceberg refuses a table whose last snapshot is much older than its last commit.
                fresh = snapshot.model_copy(update={"timestamp_ms": int(time.time() * 1000)})
                updates += [
                    AddSnapshotUpdate(snapshot=fresh),
                    SetSnapshotRefUpdate(ref_name="main", type="branch", snapshot_id=fresh.snapshot_id),
                ]
            catalog.commit_table(table, (), tuple(updates))
