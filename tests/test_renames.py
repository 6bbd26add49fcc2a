"""An asset that moves to another key keeps its cursor, its pins and its state."""

import datetime as dt

import pytest
from pyspark.sql import functions as F

from dagster_ips import AppendRows, Audit, Auto, Changes, ExternalWrite, clean, status, verify
from dagster_ips.errors import DefinitionError, FallbackError
from dagster_ips.iceberg import cursor_lookup, refs
from tests import faults


def same(rows):
    return rows


def named(lake, key, *previous, strategy=None, function=same, **source):
    sources = {"rows": lake.source("src", **source)}
    return lake.asset(
        "out", strategy or AppendRows(), function, sources, key=key.split("/"), previous_keys=previous
    )


def start(lake, **options):
    lake.create("src", "id int, v int")
    lake.insert("src", "(1, 10)")
    lake.run(named(lake, "old/out", **options))


def pins(lake):
    return {(pin.owner, pin.snapshot) for pin in refs.pins(lake.state("src"))}


def cleaned(lake, asset):
    found = clean(lake.defs(asset), "old/out", older_than=dt.timedelta(0), instance=lake.instance)
    return [item for item in found.dropped if item.table.startswith(lake.namespace)]


def test_the_cursor_and_the_pins_move_with_no_row_written(lake):
    start(lake)
    files, asset = lake.data_files("out"), named(lake, "new/out", "old/out")
    (before,) = status(lake.defs(asset))
    assert (before.state, before.sources[0].is_pinned) == ("behind", True)
    assert cleaned(lake, asset) == []

    with lake.without(lake.data_files("src")):
        assert "carried over from old/out" in lake.run(asset)["reason"]

    assert (lake.data_files("out"), pins(lake)) == (files, {("new/out", lake.head("src"))})
    assert cursor_lookup.owners(lake.state("out")) == ["new/out"]
    lake.insert("src", "(2, 20)")
    assert lake.run(named(lake, "new/out"))["mode"] == "incremental"
    assert lake.rows("out") == [(1, 10), (2, 20)]


def test_pending_rows_arrive_once_through_a_crash_and_a_move_back(lake):
    start(lake)
    lake.insert("src", "(2, 20)")
    with faults.killed_at("pinned"), pytest.raises(faults.Crash):
        lake.run(named(lake, "new/out", "old/out"))
    lake.run(named(lake, "new/out", "old/out"))
    assert {owner for owner, _ in pins(lake)} == {"new/out"}
    lake.insert("src", "(3, 30)")

    with pytest.raises(FallbackError, match=r"previous_keys=\['new/out'\]"):
        lake.run(named(lake, "old/out"))

    assert lake.run(named(lake, "old/out", "new/out"))["mode"] == "incremental"
    assert lake.rows("out") == [(1, 10), (2, 20), (3, 30)]


@pytest.mark.parametrize("source", [{}, {"start": "latest"}])
def test_without_previous_keys_the_message_names_them_first(lake, source):
    start(lake, **source)
    lake.insert("src", "(2, 20)")
    with pytest.raises(FallbackError) as refusal:
        lake.run(named(lake, "new/out", **source))
    before, remedy, _ = str(refusal.value).partition("previous_keys=['old/out']")
    assert remedy and "latest" not in before and "Rebuild" not in before


@pytest.mark.breadth
def test_state_tables_are_carried_over_and_not_cleaned_away(lake):
    def means(rows):
        return rows.groupBy("id").agg(F.avg("v").alias("v"))

    options = {"strategy": Auto("incremental"), "function": means}
    start(lake, **options)
    lake.run(named(lake, "new/out", "old/out", **options))
    lake.expire("out")
    asset = named(lake, "new/out", **options)
    assert cleaned(lake, asset) == []
    old = lake.data_files("src")
    lake.insert("src", "(1, 20)")

    with lake.without(old):
        assert lake.run(asset)["mode"] == "incremental"
    assert (lake.rows("out"), verify(lake.defs(asset))[0].exceptions) == ([(1, 15.0)], ())


def test_an_external_write_is_given_only_the_new_rows(lake):
    seen = []

    def export(rows: Changes):
        seen.append([row.id for row in rows.added.collect()])

    start(lake, strategy=ExternalWrite(), function=export)
    lake.insert("src", "(2, 20)")
    lake.run(named(lake, "new/out", ["old", "out"], strategy=ExternalWrite(), function=export))
    assert seen == [[1], [2]]


@pytest.mark.parametrize("key", ["", "a//b", 3, []])
def test_a_bad_key_fails_at_load(lake, key):
    with pytest.raises(DefinitionError, match="previous_keys"):
        named(lake, "new/out", key)


def test_a_failing_check_still_fails_under_the_new_key(lake):
    lake.create("src", "v int")
    lake.insert("src", "(-1)")
    audits = [Audit(scope, expect="v > 0", scope=scope, blocking=False) for scope in ("batch", "table")]
    for keys in ({"key": "old"}, {"key": "new", "previous_keys": ["old"]}, {"key": "new"}):
        run = lake.run(lake.asset("out", AppendRows(), same, {"rows": "src"}, audits=audits, **keys))
        assert [check.passed for check in run.result.get_asset_check_evaluations()] == [False, False]
