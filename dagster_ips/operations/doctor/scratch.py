"""Try the operations that batches need, on a scratch table."""

from __future__ import annotations

import time
import uuid
from contextlib import suppress

from pyspark.sql import SparkSession

from dagster_ips.batch.capture.reading import TableReader
from dagster_ips.batch.environment import Environment
from dagster_ips.errors import CatalogError, ConflictError, IPSError
from dagster_ips.iceberg import services
from dagster_ips.iceberg.capture import capture_snapshot
from dagster_ips.iceberg.manifests import Manifests
from dagster_ips.iceberg.table import MAIN, TableState
from dagster_ips.operations.doctor.report import CheckWarning
from dagster_ips.spark import sql

OWNER = "dagster-ips doctor"
_REF = "ips_doctor"
# Java refuses metadata whose timestamps go back by more than a minute.
_MAX_SKEW_SECONDS, _NOTABLE_SKEW_SECONDS = 60, 10


def check_clock_skew(seconds: float, whose: str) -> str:
    """Raise if another clock is too far off. `seconds` is how far it is ahead of this machine's clock."""
    if abs(seconds) <= _NOTABLE_SKEW_SECONDS:
        return f"within {_NOTABLE_SKEW_SECONDS} s of this machine's"
    error_type = IPSError if abs(seconds) > _MAX_SKEW_SECONDS else CheckWarning
    raise error_type(
        f"{whose} is {abs(seconds):,.0f} s {'ahead of' if seconds > 0 else 'behind'} this machine's."
    )


class Scratch:
    """Each public method is a check: it returns what it found, or raises."""

    def __init__(self, env: Environment, namespace: str) -> None:
        self._env, self._lake = env, env.lake
        self.name = f"{namespace}.ips_doctor_{uuid.uuid4().hex[:12]}"
        self._quoted = sql.table(env.lake.name, self.name)
        self._new_namespaces: list[str] = []
        self._is_created = False

    @property
    def _spark(self) -> SparkSession:
        return self._env.sessions.get(self.name)

    @property
    def needs_cleanup(self) -> bool:
        return self._is_created or bool(self._new_namespaces)

    def create(self) -> str:
        self._note_namespace(self.name.rpartition(".")[0])
        self._lake.ensure_namespace(self.name)
        self._spark.sql(
            f"CREATE TABLE {self._quoted} (id int) USING iceberg TBLPROPERTIES ('format-version'='2')"
        )
        self._is_created = True
        self._insert(self._quoted)
        return f"Spark created and wrote {self.name}"

    def is_seen_by_both(self) -> str:
        table = self._lake.find(self.name)
        if table is None or table.head is None:
            raise IPSError(f"PyIceberg does not see {self.name}, which Spark has just written.")
        Manifests(table).entries(capture_snapshot(Manifests(table), table.head).main.data_manifests)
        return "PyIceberg reads what Spark wrote"

    def clocks(self) -> str:
        """Check Spark's clock by a snapshot's timestamp, and a REST catalog's by the commit's."""
        start = time.time()
        self._insert(self._quoted)
        end, table = time.time(), self._load()
        stamps = {
            "Spark's clock": table.snapshots[self._head(table)].timestamp_ms / 1000,
            "The catalog's clock": table.metadata["last-updated-ms"] / 1000,
        }
        skews = {whose: at - min(max(at, start), end) for whose, at in stamps.items()}
        whose = max(skews, key=lambda each: abs(skews[each]))
        return check_clock_skew(skews[whose], whose)

    def branch(self) -> str:
        self._lake.require_branches(self.name)
        table = self._load()
        self._env.committer(table).create_ref(table, _REF, "branch", self._head(table))
        self._spark.catalog.refreshTable(self._quoted)
        self._insert(f"{self._quoted}.branch_{_REF}")
        after = self._load()
        if after.head != table.head or after.refs.get(_REF) in (None, table.head):
            raise IPSError("A write to a branch did not stay on that branch.")
        return "a write to a branch leaves the table's rows as they were"

    def tag(self) -> str:
        table, name = self._load(), f"{_REF}_tag"
        if services.is_in_s3_tables(table):
            raise CheckWarning(
                "Any tag stops S3 Tables from expiring snapshots, so sources there get no pin."
            )
        self._env.committer(table).update_tags(table, {name: self._head(table)}, ())
        if name not in self._load().refs:
            raise IPSError("The catalog accepted a tag, and did not keep it.")
        return "a tag is kept"

    def conditional_commit(self) -> str:
        stale = self._load()
        self._insert(self._quoted)
        winner = self._load().head
        if self._lake.can_commit(stale):
            main = {"type": "branch", "snapshot-id": stale.head}
            with suppress(ConflictError, CatalogError):
                self._lake.commit(
                    stale,
                    [{"type": "assert-ref-snapshot-id", "ref": MAIN, "snapshot-id": stale.head}],
                    [{"action": "set-snapshot-ref", "ref-name": MAIN, **main}],
                )
        else:
            self._env.committer(stale).create_ref(stale, f"{_REF}_stale", "branch", self._head(stale))
            arguments = ", ".join(map(sql.text, (self._quoted, MAIN, f"{_REF}_stale")))
            with suppress(Exception):
                self._spark.sql(f"CALL {sql.quote(self._lake.name)}.system.fast_forward({arguments})")
        if self._load().head != winner:
            raise IPSError("The catalog accepted a commit that was based on an outdated snapshot.")
        who = (
            ""
            if self._lake.can_commit(stale)
            else ". Commits go through Spark, so the sensor cannot pin snapshots"
        )
        return f"a commit based on an outdated snapshot is refused{who}"

    def shared_icdc_table(self) -> str:
        table = self._load()
        self._note_namespace(self._env.icdc_namespace)
        with TableReader(self._env, OWNER, self.name) as reader:
            shared = reader.shared_table(capture_snapshot(Manifests(table), self._head(table)), "scratch")
            if not reader.snapshot(shared, shared.main).collect():
                raise IPSError(f"{shared.name} shows none of its source's rows.")
        if self._lake.find(shared.name):
            raise IPSError(f"{shared.name} could not be dropped.")
        return f"made in {self._env.icdc_namespace}, read and dropped"

    def remove(self) -> str:
        if self._is_created:
            table = self._lake.find(self.name)
            if table and services.is_in_s3_tables(table):
                # S3 Tables only drops with a purge. These files are the table's own.
                self._lake.purge(self.name)
            else:
                self._spark.sql(f"DROP TABLE {self._quoted} PURGE")
        for namespace in reversed(self._new_namespaces):
            self._lake.drop_namespace_if_empty(namespace)
        return f"{self.name} is gone"

    def _note_namespace(self, namespace: str) -> None:
        parts = namespace.split(".")
        levels = [".".join(parts[:depth]) for depth in range(1, len(parts) + 1)]
        if not self._lake.has_namespace(namespace):
            self._new_namespaces += [level for level in levels if not self._lake.has_namespace(level)]

    def _insert(self, table: str) -> None:
        self._spark.sql(f"INSERT INTO {table} VALUES (1)")

    def _load(self) -> TableState:
        return self._lake.load(self.name)

    def _head(self, table: TableState) -> int:
        assert table.head is not None
        return table.head
