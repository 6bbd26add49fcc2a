"""`Changes` holds the exact net rows of any history, checked against time travel."""

import datetime as dt
import hashlib
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dagster_ips import ChangeRange, Changes, ExternalWrite
from tests.equality_deletes import upsert
from tests.lake import MERGE_ON_READ


class Watcher:
    """An asset that only looks at its changes, and compares them with the source before and after."""

    def __init__(self, lake, **options):
        self.lake, self.rows, self.seen = lake, Counter(), None
        self.branch = options.get("branch", "main")

        def look(src: Changes):
            self.seen = src
            self.added, self.removed = (
                Counter(map(tuple, rows.collect())) for rows in (src.added, src.removed)
            )
            self.table = Counter(map(tuple, lake.spark.table(src.table).collect()))
            self.ranges = src.ranges

        self.asset = lake.asset(
            "cursor", ExternalWrite(), look, {"src": lake.source("src", range_columns=["id"], **options)}
        )
        self.step(mode="full")

    def step(self, mode="incremental"):
        self.seen, self.added, self.removed = None, Counter(), Counter()
        self.run = self.lake.run(self.asset)
        assert self.run["mode"] == mode, self.run["reason"]
        version = "" if self.branch == "main" else f"VERSION AS OF '{self.branch}'"
        now = Counter(self.lake.query(f"SELECT * FROM @src {version}"))
        before = Counter() if mode == "full" else self.rows
        assert (self.added, self.removed) == (now - before, before - now)
        if self.seen:
            assert self.added <= self.table <= now
            assert self.table == self.added or not self.seen.is_append_only
            for row in self.added + self.removed:
                assert self.ranges["id"].overlaps(ChangeRange(((row[0], row[0]),)))
        self.rows = now
        return self


def fill(lake, partition_by=None, properties=None):
    lake.create("src", "id int, p int", partition_by, properties)
    lake.sql("INSERT INTO @src SELECT id, id % 2 FROM range(0, 100, 1, 1)")


def test_one_row_updated_by_copy_on_write_is_the_only_change_and_compaction_is_none(lake):
    fill(lake, properties={"format-version": 1})
    watcher = Watcher(lake)
    lake.sql("UPDATE @src SET p = 9 WHERE id = 7")
    assert list(watcher.step().added) == [(7, 9)]

    lake.insert("src", "(200, 0)")
    lake.compact("src")
    lake.insert("src", "(300, 0), (300, 0)")
    lake.compact("src")
    watcher.step()
    assert watcher.seen.is_append_only and watcher.run["src/rows_read"] == 3
    assert watcher.ranges["id"].intervals == ((200, 200), (300, 300))

    lake.compact("src")
    assert watcher.step().seen is None
    assert watcher.run["src/to_snapshot"] == str(lake.head("src"))
    watcher.step(mode="noop")


@pytest.mark.parametrize(
    "properties", [{"write.format.default": "orc"}, {"format-version": 3}, {"write.format.default": "avro"}]
)
def test_delete_files_are_followed_through_rewrites_and_a_rollback(lake, properties):
    fill(lake, "p", {**MERGE_ON_READ, **properties})
    watcher, start = Watcher(lake), lake.head("src")
    lake.sql("DELETE FROM @src WHERE id = 1")
    watcher.step()
    lake.sql("UPDATE @src SET id = 1 WHERE id = 3")
    lake.call("rewrite_position_delete_files", "src", "options => map('rewrite-all', 'true')")
    lake.call("rewrite_manifests", "src")
    lake.sql("DELETE FROM @src WHERE id = 5")
    with lake.setting("spark.sql.codegen.wholeStage", "true"):
        watcher.step()
    lake.rollback("src", start)
    assert sorted(watcher.step().added) == [(3, 1), (5, 1)]


def test_equality_deletes_are_followed_and_skip_files_by_their_bounds(lake):
    fill(lake)
    lake.insert("src", "(500, 0)")
    watcher = Watcher(lake)
    upsert(lake, "src", [{"id": 3}], [{"id": 3, "p": 7}])
    assert watcher.step().run["src/rows_read"] == 101
    lake.compact("src")
    upsert(lake, "src", [{"id": 3}, {"id": 500}])
    assert sorted(watcher.step().removed) == [(3, 7), (500, 0)]


def test_replace_cherry_pick_imports_pyiceberg_and_partition_evolution_are_incremental(lake, tmp_path):
    fill(lake, properties={"write.metadata.metrics.default": "none"})
    watcher = Watcher(lake)
    lake.sql("ALTER TABLE @src CREATE BRANCH side")
    lake.sql("INSERT INTO @src.branch_side VALUES (101, 1)")
    lake.insert("src", "(102, 1)")
    lake.call("cherrypick_snapshot", "src", f"snapshot_id => {lake.state('src').refs['side']}")
    assert watcher.step().ranges["id"] == ChangeRange(((None, None),), has_nulls=True)

    shape = pa.schema([("id", pa.int32()), ("p", pa.int32())])
    pq.write_table(
        pa.table({"p": [4], "id": [103]}, pa.schema(list(shape)[::-1])), tmp_path / "loose.parquet"
    )
    lake.pyiceberg("src").add_files([f"file://{tmp_path}/loose.parquet"])
    lake.pyiceberg("src").overwrite(pa.table({"id": [7, 8], "p": [1, 5]}, shape), "id >= 7 AND id <= 9")
    lake.sql("ALTER TABLE @src ADD PARTITION FIELD id")
    lake.insert("src", "(104, 0)")
    watcher.step()
    lake.insert("src", "(105, 0)")
    assert watcher.step().ranges["id"] == ChangeRange(((105, 105),))

    lake.sql("CREATE OR REPLACE TABLE @src USING iceberg AS SELECT int(id) id, int(id % 2) p FROM range(3)")
    assert not watcher.step().added


def test_a_branch_is_followed_and_main_is_not(lake):
    fill(lake)
    lake.sql("ALTER TABLE @src CREATE BRANCH side")
    watcher = Watcher(lake, branch="side")
    lake.insert("src", "(1, 1)")
    watcher.step(mode="noop")
    lake.sql("INSERT INTO @src.branch_side VALUES (2, 2)")
    assert list(watcher.step().added) == [(2, 2)]


@pytest.mark.parametrize("pin", [True, False])
def test_expiry_behind_a_pin_is_incremental_and_without_one_takes_the_fallback(lake, pin):
    fill(lake)
    lake.insert("src", "(100, 0)")
    lake.pyiceberg("src").maintenance.expire_snapshots().older_than(dt.datetime(2999, 1, 1)).commit()
    watcher = Watcher(lake, pin=pin)
    lake.sql("DELETE FROM @src WHERE id = 4")
    lake.insert("src", "(101, 0)")
    lake.expire("src")
    watcher.step(mode="incremental" if pin else "full")
    assert pin or "has expired" in watcher.run["reason"]
    tags = [s for ref, s in lake.state("src").refs.items() if ref != "main"]
    assert (len(tags), tags.count(lake.head("src"))) == (2 * pin, pin)


def test_no_way_of_cleaning_up_an_icdc_table_harms_the_source(lake):
    def checksums():
        files = Path(lake.state("src").location.removeprefix("file://")).rglob("*")
        return {
            f: hashlib.sha256(f.read_bytes()).digest() for f in files if f.suffix in (".parquet", ".avro")
        }

    def maltreat(src: Changes):
        name = src.table.partition(".")[2]
        assert not list(Path(lake.access.load(name).location.removeprefix("file://")).rglob("*.parquet"))
        for statement in (
            f"CALL lake.system.expire_snapshots('{name}', TIMESTAMP '2999-01-01')",
            f"CALL lake.system.remove_orphan_files('{name}')",
            f"DROP TABLE {src.table} PURGE",
        ):
            with pytest.raises(Exception, match="GC is disabled"):
                lake.spark.sql(statement).collect()
        lake.call("remove_orphan_files", "src")
        assert lake.spark.table(src.table).count() == 100
        raise KeyError("the function fails")

    fill(lake)
    before = checksums()
    with pytest.raises(KeyError):
        lake.run(lake.asset("cursor", ExternalWrite(), maltreat, {"src": "src"}))
    assert lake.icdc_tables() == []
    assert not list(
        Path(lake.state("src").location.removeprefix("file://")).parent.parent.glob(
            f"{lake.namespace}_icdc*/*"
        )
    )
    assert checksums() == before
