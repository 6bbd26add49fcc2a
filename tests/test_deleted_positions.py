"""The rows that a change's position delete files remove are found with one scan of their data files."""

import pytest

import dagster_ips as ips
from dagster_ips import changes_between
from tests.breadth import split
from tests.lake import MERGE_ON_READ, ordered


@pytest.mark.parametrize("granularity", split(["file", "partition"]))
def test_a_file_with_earlier_deletes_is_scanned_once_and_no_filter_sees_those_rows(lake, ansi, granularity):
    properties = {**MERGE_ON_READ, "write.delete.granularity": granularity}
    lake.create("t", "id int, p int, n string", "p", properties)
    for first in (0, 100):
        lake.sql(f"INSERT INTO @t SELECT {first} + id, id % 2, IF(id = 1, 'bad', '5') FROM range(0, 9, 1, 1)")
    lake.sql("DELETE FROM @t WHERE id IN (1, 2, 101)")
    start = lake.head("t")
    lake.sql("DELETE FROM @t WHERE id IN (3, 4, 103)")
    with changes_between(lake.catalog, lake.name("t"), from_snapshot=start) as changes:
        removed = changes._source.changed_rows.raw.removed.where("CAST(n AS INT) > 0").select("id")
        assert ordered(removed.collect()) == ordered([(3,), (4,), (103,)])
        assert removed._jdf.queryExecution().sparkPlan().toString().count("BatchScan") == 1
        assert changes.added.isEmpty()


@pytest.mark.breadth
def test_a_change_that_restores_some_rows_and_deletes_others_has_both(lake):
    lake.create("t", "id int", properties=MERGE_ON_READ)
    lake.sql("INSERT INTO @t SELECT id FROM range(0, 9, 1, 1)")
    lake.sql("DELETE FROM @t WHERE id = 1")
    shared = lake.head("t")
    lake.sql("DELETE FROM @t WHERE id = 2")
    abandoned = lake.head("t")
    lake.rollback("t", shared)
    lake.sql("DELETE FROM @t WHERE id = 3")
    with changes_between(lake.catalog, lake.name("t"), from_snapshot=abandoned) as changes:
        assert [ordered(rows.collect()) for rows in (changes.added, changes.removed)] == [[(2,)], [(3,)]]


@pytest.mark.breadth
def test_a_saved_capture_keeps_its_deletes_after_the_snapshots_in_between_expire(lake):
    lake.create("t", "id int", properties=MERGE_ON_READ)
    lake.sql("INSERT INTO @t SELECT id FROM range(0, 5, 1, 1)")
    consumer = ips.Consumer(lake.catalog, "c", table=lake.name("cursors"))
    consumer.capture(lake.name("t")).commit()
    lake.sql("DELETE FROM @t WHERE id = 1")
    lake.compact("t")
    saved = consumer.capture(lake.name("t")).to_json()
    lake.expire("t")
    capture = ips.Capture.from_json(lake.catalog, saved)
    found = [ordered(rows.collect()) for rows in (capture.changes.added, capture.changes.removed)]
    capture.release()
    assert found == [[], [(1,)]]
