"""Frozen rows outlive their sources' retention, edits and rebuilds."""

import datetime as dt
import re

import dagster as dg
import pytest

import dagster_ips as ips
from dagster_ips.errors import DefinitionError, FallbackError, IPSError, StrategyError
from dagster_ips.testing import clock_at
from tests.derived import sql_function, unchecked
from tests.lake import AS_BY_SENSOR, MERGE_ON_READ
from tests.test_components import incremental, load, project
from tests.without_java import examples

FROZEN = "day < current_date() - 5"
DAILY = "SELECT day, sum(v) AS total FROM {src} GROUP BY day"
DAYS = {"partitions_def": dg.DailyPartitionsDefinition("2026-01-01", "2026-02-01"), "partition_expr": "day"}


def day(number):
    return dt.date(2026, 1, number)


@pytest.fixture(autouse=True)
def on_the_tenth():
    """Days 1 to 4 are frozen."""
    with clock_at("2026-01-10T12:00:00"):
        yield


def insert(lake, *rows):
    lake.insert("src", ", ".join(f"(DATE '{day(d)}', {k}, {v})" for d, k, v in rows))


def source(lake, partition_by="day", properties=None):
    lake.create("src", "day date, k int, v int", partition_by, properties)
    insert(lake, (1, 1, 1), (1, 2, 2), (2, 1, 4), (2, 2, 8), (4, 1, 16), (7, 1, 32), (9, 2, 64))


def mart(lake, query=DAILY, strategy=None, frozen=FROZEN, wrap=lambda function: function, **options):
    names = [name for name in ("src", "dim") if f"{{{name}}}" in query]
    function, sources = wrap(sql_function(query, names)), {name: name for name in names}
    return lake.asset("out", strategy or ips.Auto(), function, sources, frozen=frozen, **options)


def totals(lake):
    return {row[0].day: row[1] if len(row) == 2 else row[1:] for row in lake.rows("out")}


def run(lake, asset):
    return lake.run(
        asset, **({"partition_key": "2026-01-31", "tags": AS_BY_SENSOR} if asset.partitions_def else {})
    )


def verdict(lake, asset):
    (found,) = ips.verify(lake.defs(asset))
    return found.result, found.stored_rows


def test_retention_reads_no_file_and_late_rows_wait_for_a_backfill(lake):
    source(lake)
    asset = mart(lake, **DAYS)
    run(lake, asset)
    expired = lake.data_files("src", "day < '2026-01-02'")
    lake.sql("DELETE FROM @src WHERE day < '2026-01-02'")
    with lake.without(expired):
        assert (run(lake, asset)["src/rows_read"], totals(lake)) == (0, {1: 3, 2: 12, 4: 16, 7: 32, 9: 64})

    insert(lake, (1, 1, 100), (4, 1, 100), (9, 1, 100))
    late = run(lake, asset)
    assert (late["mode"], late["late_rows"]) == ("incremental", 2)
    assert "day = 2026-01-01, 2026-01-04" in late["warning"]
    assert totals(lake) == {1: 3, 2: 12, 4: 16, 7: 32, 9: 164}
    assert verdict(lake, asset) == ("equal", 2)

    with pytest.raises(FallbackError, match=r"day = 2026-01-01 reflect, so the backfill would erase history"):
        lake.run(asset, partition_key="2026-01-01")
    lake.run(asset, partition_key="2026-01-04")
    assert totals(lake) == {1: 3, 2: 12, 4: 116, 7: 32, 9: 164}
    ((warning,),) = (each.warnings for each in ips.status(lake.defs(asset)))
    assert re.search(r"Late rows for day = 2026-01-01 fell.*needs the run tag ips/discard_history", warning)
    lake.sql("DELETE FROM @src WHERE day < '2026-01-02'")
    run(lake, asset)
    assert ips.status(lake.defs(asset))[0].warnings == ()


@pytest.mark.breadth
@pytest.mark.parametrize("properties", [{}, MERGE_ON_READ])
def test_a_day_that_lost_only_some_rows_is_not_late_and_cannot_be_backfilled(lake, properties):
    source(lake, partition_by=None, properties=properties)
    asset = mart(lake, **DAYS)
    run(lake, asset)
    lake.sql("DELETE FROM @src WHERE day = '2026-01-01' AND k = 1")
    lake.sql("UPDATE @src SET v = 5 WHERE v = 4")
    assert run(lake, asset)["late_rows"] == 1
    with pytest.raises(FallbackError, match="erase history"):
        lake.run(asset, partition_key="2026-01-01")
    lake.run(asset, partition_key="2026-01-02")
    assert (totals(lake)[1], totals(lake)[2]) == (3, 13)
    lake.run(asset, partition_key="2026-01-01", tags={"ips/discard_history": lake.name("out")})
    assert totals(lake)[1] == 2


@pytest.mark.breadth
@pytest.mark.parametrize("properties", [{}, MERGE_ON_READ])
def test_a_changed_dimension_is_not_joined_to_rows_that_retention_deletes(lake, properties):
    source(lake, properties=properties)
    lake.create("dim", "k int, name string")
    lake.insert("dim", "(1, 'a'), (2, 'b')")
    asset = mart(lake, "SELECT day, count(DISTINCT name) AS n FROM {src} JOIN {dim} USING (k) GROUP BY day")
    run(lake, asset)
    expired = lake.data_files("src", "day = '2026-01-01'")
    lake.sql("DELETE FROM @src WHERE day = '2026-01-01'")
    lake.sql("DELETE FROM @src WHERE v = 8")
    lake.insert("dim", "(1, 'c')")
    insert(lake, (9, 1, 1))
    with lake.without(expired):
        assert run(lake, asset)["mode"] == "incremental"
    assert totals(lake) == {1: 2, 2: 2, 4: 1, 7: 2, 9: 3}


def test_a_refresh_and_edits_keep_the_frozen_rows_with_all_their_columns(lake):
    source(lake)
    run(lake, mart(lake))
    lake.sql("DELETE FROM @src WHERE day < '2026-01-03'")
    lake.refresh(mart(lake))
    assert totals(lake) == {1: 3, 2: 12, 4: 16, 7: 32, 9: 64}
    edited = mart(lake, "SELECT day, max(v) + 1 AS top FROM {src} GROUP BY day")
    assert run(lake, edited)["mode"] == "full"
    expected = {1: (3, None), 2: (12, None), 4: (16, None), 7: (None, 33), 9: (None, 65)}
    assert totals(lake) == expected
    with pytest.raises(IPSError, match="frozen rows would lose their values"):
        run(lake, mart(lake, "SELECT day, string(sum(v)) AS total FROM {src} GROUP BY day"))
    assert totals(lake) == expected


QUERIES = {
    "rows": ("SELECT day, k, v FROM {src}", {}),
    "join": ("SELECT day, name, avg(v) AS mean FROM {src} JOIN {dim} USING (k) GROUP BY ALL", {}),
    "wide join": ("SELECT day, k, v, name FROM {src} LEFT JOIN {dim} USING (k)", {}),
    "window": (
        "SELECT day, sum(v) OVER (ORDER BY day RANGE INTERVAL 3 DAYS PRECEDING) AS n FROM {src}",
        {},
    ),
    "not by a key": ("SELECT max(day) AS day, v % 3 AS g, sum(v) AS n FROM {src} GROUP BY g", {}),
    "always rebuilt": (DAILY, {"strategy": ips.Auto("full")}),
    "trusted": (DAILY, {"strategy": ips.RecomputeRange("day"), "wrap": unchecked}),
}


@pytest.mark.breadth
@pytest.mark.parametrize("name", QUERIES)
def test_any_query_keeps_its_frozen_rows_and_follows_the_rest(lake, name):
    query, options = QUERIES[name]
    source(lake)
    lake.create("dim", "k int, name string")
    lake.insert("dim", "(1, 'a'), (2, 'b')")
    asset, old = mart(lake, query, **options), "day < '2026-01-05'"
    run(lake, asset)
    frozen = lake.query(f"SELECT * FROM @out WHERE {old}")
    lake.sql("DELETE FROM @src WHERE day < '2026-01-02' OR v = 32")
    lake.sql("UPDATE @dim SET name = 'c' WHERE k = 2")
    insert(lake, (4, 1, 3), (8, 2, 5))
    batch = run(lake, asset)
    assert batch["mode"] == ("full" if name == "always rebuilt" else "incremental"), batch["reason"]
    rest = lake.query(f"SELECT * FROM ({query.format(src='@src', dim='@dim')}) WHERE NOT {old}")
    assert sorted(lake.rows("out"), key=repr) == sorted([*frozen, *rest], key=repr)
    assert batch["late_rows"] > 0


@pytest.mark.breadth
def test_a_backfill_reaches_the_frozen_rows_of_an_asset_that_is_always_rebuilt(lake):
    source(lake)
    asset = mart(lake, strategy=ips.Auto("full"), **DAYS)
    run(lake, asset)
    insert(lake, (2, 1, 100), (4, 1, 100))
    lake.run(asset, partition_key="2026-01-04")
    assert totals(lake) == {1: 3, 2: 12, 4: 116, 7: 32, 9: 64}


@pytest.mark.breadth
def test_the_recipe_for_lifetime_totals_survives_retention_and_counts_a_correction_once(lake):
    names = {}
    for script in examples("history.md"):
        exec(re.sub(r"\b(raw|analytics)\.", f"{lake.namespace}.", script), names)
    lake.create("plays", "day date, account string, seconds int", "day")
    lake.insert("plays", "(DATE '2025-09-01', 'ann', 5), (DATE '2026-01-09', 'ann', 7)")
    lake.run(names["daily"], names["lifetime"])
    lake.sql("DELETE FROM @plays WHERE day < '2025-10-01'")
    lake.sql("UPDATE @plays SET seconds = 10")
    lake.run(names["daily"], names["lifetime"])
    assert lake.rows("lifetime") == [("ann", 15)]


@pytest.mark.breadth
def test_moving_the_boundary_back_applies_late_rows_but_erases_no_history(lake):
    source(lake)
    run(lake, mart(lake))
    insert(lake, (4, 1, 100))
    run(lake, mart(lake))
    lake.sql("DELETE FROM @src WHERE day = '2026-01-01' AND k = 1")
    for frozen in ("day < current_date() - 30", None):
        with pytest.raises(FallbackError, match=r"day = 2026-01-01 reflect.*Restore frozen="):
            run(lake, mart(lake, frozen=frozen))
    run(lake, mart(lake, frozen="day < current_date() - 7"))
    assert totals(lake) == {1: 3, 2: 12, 4: 116, 7: 32, 9: 64}


@pytest.mark.breadth
def test_rows_freeze_as_time_passes_also_while_no_batch_runs(lake):
    source(lake)
    asset = mart(lake)
    run(lake, asset)
    with clock_at("2026-03-01"):
        assert ips.status(lake.defs(asset))[0].state == "up to date"
        lake.sql("DELETE FROM @src")
        run(lake, asset)
    assert totals(lake) == {1: 3, 2: 12, 4: 16, 7: 32, 9: 64}


@pytest.mark.breadth
def test_a_lookback_jobs_table_keeps_its_frozen_rows(lake):
    source(lake)
    lake.sql("DELETE FROM @src WHERE day < '2026-01-02' OR v = 4")
    lake.create("out", "day date, total bigint")
    lake.insert(
        "out", ", ".join(f"(DATE '{day(d)}', {n})" for d, n in {1: 3, 2: 12, 4: 10, 7: 30, 8: 1}.items())
    )
    with pytest.raises(FallbackError, match="day = 2026-01-01 are not frozen"):
        run(lake, mart(lake, frozen="day < current_date() - 30"))
    asset = mart(lake, **DAYS)
    run(lake, asset)
    assert totals(lake) == {1: 3, 2: 12, 4: 10, 7: 32, 9: 64}
    with pytest.raises(FallbackError, match="erase history"):
        lake.run(asset, partition_key="2026-01-02")
    lake.run(asset, partition_key="2026-01-04")
    assert totals(lake)[4] == 16


@pytest.mark.breadth
def test_retention_by_timestamp_reads_no_file_under_a_rolling_window(lake):
    lake.create("src", "ts timestamp, v int", "days(ts)")
    lake.insert("src", ", ".join(f"(TIMESTAMP '{day(d)} 0{d}:00:00', {d})" for d in (1, 2, 3, 4, 5)))
    query = (
        "SELECT day, sum(n) OVER (ORDER BY day RANGE INTERVAL 2 DAYS PRECEDING) AS n "
        "FROM (SELECT to_date(ts) AS day, sum(v) AS n FROM {src} GROUP BY 1)"
    )
    asset = mart(lake, query)
    run(lake, asset)
    expired = lake.data_files("src", "ts < '2026-01-03'")
    lake.sql("DELETE FROM @src WHERE ts < '2026-01-03'")
    with lake.without(expired):
        run(lake, asset)
    assert totals(lake) == {1: 1, 2: 3, 3: 6, 4: 9, 5: 12}
    lake.sql(
        "DELETE FROM @src WHERE ts < '2026-01-04'"
    )  # The frame of a day that is not frozen has this one.
    run(lake, asset)
    assert totals(lake) == {1: 1, 2: 3, 3: 6, 4: 9, 5: 9}


@pytest.mark.breadth
def test_a_condition_that_cannot_work_is_refused_before_anything_is_written(lake):
    source(lake)
    stamped = "SELECT day, v, current_timestamp() AS at FROM {src}"
    causes = {
        "dya < current_date()": "dya",
        "v + 1": "its type is int",
        "rand() < v": "random",
        "at < now()": "another value",
    }
    for frozen, cause in causes.items():
        with pytest.raises(StrategyError, match=cause):
            run(lake, mart(lake, stamped, frozen=frozen))
    assert lake.access.find(lake.name("out")) is None
    with pytest.raises(DefinitionError, match="Give a SQL condition"):
        mart(lake, frozen=True)


@pytest.mark.breadth
@pytest.mark.parametrize("properties", [{}, MERGE_ON_READ])
def test_late_rows_do_not_hide_a_delete_in_the_same_batch(lake, properties):
    source(lake, partition_by=None, properties=properties)
    asset = mart(lake, **DAYS)
    run(lake, asset)
    lake.sql("DELETE FROM @src WHERE v = 2")
    insert(lake, (1, 3, 100))
    assert run(lake, asset)["late_rows"] == 1
    with pytest.raises(FallbackError, match="erase history"):
        lake.run(asset, partition_key="2026-01-01")
    assert totals(lake)[1] == 3


@pytest.mark.breadth
def test_retention_is_no_correction_behind_an_upstream_total(lake):
    source(lake)
    sums = lake.asset("sums", ips.Auto(), sql_function(DAILY, ["src"]), {"src": "src"})
    asset = lake.asset("out", ips.Auto(), lambda sums: sums, {"sums": sums}, frozen=FROZEN, **DAYS)
    for change in (None, "DELETE FROM @src WHERE v = 2", "UPDATE @src SET v = 5 WHERE v = 4"):
        if change:
            lake.sql(change)
        lake.run(sums)
        run(lake, asset)
    with pytest.raises(FallbackError, match="erase history"):
        lake.run(asset, partition_key="2026-01-01")
    lake.run(asset, partition_key="2026-01-02")
    assert (totals(lake)[1], totals(lake)[2]) == (3, 13)


@pytest.mark.breadth
@pytest.mark.parametrize("day_sql", ["day", "date_add(day, k - k)"], ids=["traced", "untraced"])
def test_retention_is_no_correction_in_a_commit_that_adds_as_many_rows(lake, day_sql):
    source(lake)
    asset = mart(lake, f"SELECT {day_sql} AS day, sum(v) AS total FROM {{src}} GROUP BY 1", **DAYS)
    run(lake, asset)
    lake.sql(
        "MERGE INTO @src t USING (SELECT * FROM "
        "VALUES (DATE '2026-01-01', 3, 100), (DATE '2026-01-04', 1, 17) AS given(day, k, v)) s "
        "ON t.day = s.day AND t.k = s.k WHEN MATCHED THEN UPDATE SET * WHEN NOT MATCHED THEN INSERT * "
        "WHEN NOT MATCHED BY SOURCE AND t.v = 1 THEN DELETE"
    )
    with pytest.raises(FallbackError, match="erase history"):
        lake.run(asset, partition_key="2026-01-01")
    lake.run(asset, partition_key="2026-01-04")
    assert (totals(lake)[1], totals(lake)[4]) == (3, 17)


@pytest.mark.breadth
@pytest.mark.parametrize("is_window", [True, False])
def test_an_upstream_total_loses_rows_to_the_clock_but_not_to_a_late_row(lake, is_window):
    source(lake)
    where = "WHERE date_add(day, k) > current_date() - 9" if is_window else ""
    query = f"SELECT day, sum(v) AS total FROM {{src}} {where} GROUP BY day"
    sums = lake.asset("sums", ips.Auto(), sql_function(query, ["src"]), {"src": "src"})
    asset = lake.asset("out", ips.Auto(), lambda sums: sums, {"sums": sums}, frozen=FROZEN, **DAYS)
    lake.run(sums)
    run(lake, asset)
    insert(lake, (1, 2, 100))
    with clock_at("2026-01-11"):
        lake.run(sums)
        result = lake.run(asset, partition_key="2026-01-01", raise_on_error=False).result
    assert (result.success, totals(lake)[1]) == ((False, 3) if is_window else (True, 103))


@pytest.mark.breadth
def test_a_reset_past_a_delete_does_not_open_history_to_a_backfill(lake):
    source(lake)
    asset = mart(lake, **DAYS)
    run(lake, asset)
    lake.sql("DELETE FROM @src WHERE v = 2")
    ips.reset(lake.defs(asset), to="latest")
    with pytest.raises(FallbackError, match="erase history"):
        lake.run(asset, partition_key="2026-01-01")
    assert totals(lake)[1] == 3


@pytest.mark.breadth
def test_a_backfill_that_rebuilds_the_state_leaves_other_frozen_partitions_alone(lake):
    source(lake)
    asset = mart(lake, "SELECT day, avg(v) AS mean FROM {src} GROUP BY day", **DAYS)
    run(lake, asset)
    insert(lake, (2, 1, 18), (4, 1, 100))
    run(lake, asset)
    with lake.setting("spark.sql.mapKeyDedupPolicy", "LAST_WIN"):
        assert "also built the state tables" in lake.run(asset, partition_key="2026-01-04")["reason"]
    assert totals(lake) == {1: 1.5, 2: 6, 4: 58, 7: 32, 9: 64}


@pytest.mark.breadth
def test_frozen_in_yaml_outlives_retention(lake):
    source(lake)
    attributes = {"sources": {"src": "n.src"}, "query": DAILY.format(src="src"), "strategy": {"type": "Auto"}}
    text = project({**attributes, "frozen": FROZEN}, namespace=lake.namespace, tables=["src"])
    assets = incremental(load({"defs.yaml": text}))
    lake.run(*assets)
    lake.sql("DELETE FROM @src WHERE day < '2026-01-03' OR v = 32")
    assert lake.run(*assets)["mode"] == "incremental"
    assert totals(lake) == {1: 3, 2: 12, 4: 16, 9: 64}
