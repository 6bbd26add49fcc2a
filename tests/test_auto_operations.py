"""State tables under faults, backfills, audits and limits, and in every command."""

import datetime as dt
import json

import dagster as dg
import pytest
from click.testing import CliRunner

import dagster_ips as ips
from dagster_ips.cli import main
from dagster_ips.errors import DefinitionError
from dagster_ips.spark.audits import AuditError
from tests import faults
from tests.breadth import split
from tests.derived import BATCHES, Derived, create_tables
from tests.lake import AS_BY_SENSOR
from tests.test_cli_operations import definitions
from tests.test_components import incremental, load
from tests.test_maintenance import maintain

MEANS = "SELECT day, region, avg(n) AS n FROM {orders} JOIN {customers} USING (customer) GROUP BY 1, 2"
LATE_ORDER = "(9, 1, 'a', DATE'2024-01-01', 1, 12)"
NOW = dt.timedelta(0)


def built(lake, query=MEANS, **options):
    derived = Derived(lake, query, **options)
    create_tables(lake, derived.names)
    derived.run("full")
    return derived


def state_table(derived):
    (name,) = derived.state_tables()
    return f"{derived.lake.catalog.name}.{name}"


@pytest.mark.parametrize("step", split(["state written", "staged", "published"]))
def test_a_crash_applies_no_change_twice(lake, step):
    derived = built(lake)
    derived.apply(BATCHES[0])
    with faults.killed_at(step), pytest.raises(faults.Crash):
        lake.run(derived.asset)
    derived.apply(BATCHES[1])
    derived.run()


@pytest.mark.breadth
@pytest.mark.parametrize("step", split(["computed", "state written"]))
def test_a_run_that_is_overtaken_leaves_the_state_of_the_winner(lake, step):
    derived = built(lake)
    derived.apply(BATCHES[0])

    def successor():
        derived.apply(BATCHES[1])
        derived.run()

    with faults.at(step, successor) as reached:
        lake.run(derived.asset)
    lake.insert("orders", LATE_ORDER)
    derived.run()
    assert reached


def test_rolling_back_the_target_sets_its_state_back(lake):
    derived = built(lake)
    first = lake.head("out")
    lake.insert("orders", LATE_ORDER)
    derived.run()
    lake.rollback("out", first)
    derived.run()


@pytest.mark.breadth
def test_a_failed_audit_publishes_neither_rows_nor_state(lake):
    derived = built(lake, audits=[ips.Audit("small", expect="n IS NULL OR n < 100")])
    lake.insert("orders", LATE_ORDER.replace("12", "1200"))
    with pytest.raises(AuditError):
        lake.run(derived.asset)
    lake.sql("UPDATE @orders SET n = 3 WHERE id = 9")
    derived.run()


@pytest.mark.breadth
def test_a_backlog_drains_in_batches(lake):
    derived = built(lake, sources={"orders": lake.source("orders", max_snapshots=1)})
    derived.apply(BATCHES[1])
    assert derived.run().modes == ["incremental"] * 2


@pytest.mark.breadth
@pytest.mark.parametrize("query", split([MEANS, "SELECT day, id FROM {orders}"]))
def test_a_late_row_marks_its_partition_and_a_backfill_repairs_one(lake, query):
    days = dg.DailyPartitionsDefinition("2024-01-01", "2024-02-01")
    derived = Derived(lake, query, partitions_def=days, partition_expr="day")
    create_tables(lake, derived.names)
    by_sensor = {"partition_key": "2024-01-31", "tags": AS_BY_SENSOR}
    derived.run("full", **by_sensor)
    lake.insert("orders", LATE_ORDER)
    assert derived.run(**by_sensor).events[0].partition == "2024-01-01"
    lake.sql("DELETE FROM @out WHERE day = DATE'2024-01-02'")
    derived.run(partition_key="2024-01-02")
    derived.apply(BATCHES[1])
    derived.run(**by_sensor)


@pytest.mark.breadth
@pytest.mark.parametrize("damage", split(["DROP TABLE {}", "ALTER TABLE {} DROP COLUMN c3"]))
def test_a_lost_state_table_is_a_fallback_that_status_and_plan_foresee(lake, damage):
    derived = built(lake)
    defs, (name,) = definitions(lake, derived.asset), derived.state_tables()
    assert (ips.status(defs)[0].state_tables, ips.status(defs)[0].lost_state_tables) == ((name,), ())
    lake.spark.sql(damage.format(state_table(derived)))
    lake.insert("orders", LATE_ORDER)
    assert (ips.status(defs)[0].lost_state_tables, ips.plan(defs)[0].mode) == ((name,), "full")
    assert f"{name} is lost" in derived.run("full")["reason"]
    derived.apply(BATCHES[1])
    derived.run()


def test_a_write_to_a_state_table_from_outside_does_not_count(lake):
    derived = built(lake)
    lake.spark.sql(f"DELETE FROM {state_table(derived)}")
    lake.insert("orders", LATE_ORDER)
    derived.run()


def test_verify_and_reset(lake):
    derived = built(lake)
    defs = definitions(lake, derived.asset)
    ips.reset(defs, to="current")
    derived.apply(BATCHES[1])
    derived.run()
    assert ips.verify(defs)[0].result == "equal"
    lake.sql("DELETE FROM @out WHERE day = DATE'2024-01-01'")
    assert ips.verify(defs)[0].missing_rows == 1
    ips.reset(defs, forget=True)
    derived.run("full")


@pytest.mark.breadth
def test_clean_drops_the_state_tables_that_no_snapshot_names(lake):
    before = built(lake).state_tables()
    derived = Derived(lake, MEANS.replace("avg(n)", "avg(amount)"))
    derived.run("full")
    defs, after = definitions(lake, derived.asset), derived.state_tables()
    assert len(after) == 2 and set(before) < set(after)
    ips.clean(defs, derived.asset.key, older_than=NOW)
    assert derived.state_tables() == after
    lake.sql("DROP TABLE @out")
    dropped = ips.clean(defs, derived.asset.key, older_than=NOW).dropped
    assert [item.table for item in dropped if item.kind == "state table"] == after
    assert derived.state_tables() == []


@pytest.mark.breadth
def test_maintenance_compacts_state_tables_and_the_next_batch_is_incremental(lake):
    derived = built(lake)
    for day in range(10, 15):
        lake.insert("orders", LATE_ORDER.replace("01-01", f"01-{day}"))
        lake.run(derived.asset)
    maintain(lake, derived.asset)
    assert lake.spark.table(f"{state_table(derived)}.data_files").count() == 1
    derived.apply(BATCHES[1])
    derived.run()


def test_explain_writes_nothing_and_says_what_the_run_says(lake):
    derived = Derived(lake, MEANS)
    lake.create("orders", "customer INT, day DATE, n INT")
    lake.create("customers", "customer INT, region STRING", "bucket(4, customer)")
    before = [lake.state(name).metadata for name in derived.names]
    (found,) = ips.explain(definitions(lake, derived.asset))
    assert [lake.state(name).metadata for name in derived.names] == before
    assert lake.access.find(lake.name("out")) is None and derived.state_tables() == []
    for words in (
        "Keys: day, region",
        "Inner join on customer",
        "customers by customer: skips files",
    ):
        assert words in found.text
    assert found.result == "incremental" and found.text in derived.run("full")["explain"]
    assert f"State table {derived.state_tables()[0]}" in found.text


def test_explain_calls_a_misspelt_column_an_error_and_shows_no_name_of_sparks_own(lake):
    create_tables(lake, ["orders"])
    query = "SELECT n, sum(n) OVER (PARTITION BY upper(item)) / (SELECT avg(n) FROM {orders}) r FROM {orders}"
    assets = Derived(lake, "SELECT nope FROM {orders}", table="a").asset, Derived(lake, query).asset
    misspelt, found = ips.explain(definitions(lake, *assets))
    assert (misspelt.result, "nope" in misspelt.text) == ("error", True)
    assert "Window by upper(item)" in found.text and "Aggregate of all rows" in found.text


@pytest.mark.parametrize(
    ("query", "declared"),
    [
        ("SELECT id FROM {orders} WHERE n > 1", "AppendRows()"),
        ("SELECT item, sum(n) s FROM {orders} GROUP BY 1", "MergeAggregates(['item'], sum=['s'])"),
        ("SELECT item, median(n) m FROM {orders} GROUP BY 1", "RecomputeKeys(['item'])"),
    ],
)
def test_the_command_names_a_declared_strategy_that_fits(lake, query, declared, monkeypatch, tmp_path):
    create_tables(lake, ["orders"])
    monkeypatch.setattr(ips, "defs", definitions(lake, Derived(lake, query).asset), raising=False)
    (tmp_path / "project.py").write_text("from dagster_ips import defs")
    printed = CliRunner().invoke(main, ["explain", "-f", str(tmp_path / "project.py"), "--json"])
    assert printed.exit_code == 0, printed.output
    assert f"over Spark Connect, declare {declared}" in json.loads(printed.stdout)[0]["text"]


def test_yaml_with_only_a_query_and_retyped_in_other_letters(lake):
    def asset(query):
        text = f"""
type: dagster_ips.IncrementalAssetComponent
attributes:
  table: {lake.name("out")}
  sources: {{orders: {lake.name("orders")}}}
  strategy: {{type: Auto, refresh: incremental}}
  query: {query}
---
type: dagster_ips.IcebergSourceComponent
attributes: {{table: {lake.name("orders")}}}
"""
        return incremental(load({"defs.yaml": text}))[0]

    query = "SELECT item, avg(n) AS n FROM orders WHERE item = 'a' GROUP BY item"
    create_tables(lake, ["orders"])
    lake.run(asset(query))
    lake.insert("orders", LATE_ORDER)
    assert lake.run(asset(query.lower()))["mode"] == "incremental"
    assert lake.rows("out") == [("a", 6.0)]
    assert lake.run(asset(query.replace("'a'", "'A'")))["mode"] == "full"
    assert lake.rows("out") == []
    with pytest.raises(Exception, match="building definitions") as refusal:
        asset(query.replace("'a'", ":orders_item_lower"))
    assert "Auto derives the change" in str(refusal.value.__cause__)


@pytest.mark.breadth
def test_an_asset_that_is_always_rebuilt_keeps_no_state_and_can_switch_either_way(lake):
    create_tables(lake, ["orders"])
    query = "SELECT customer, avg(n) n FROM {orders} GROUP BY 1"
    rebuilt, maintained = (Derived(lake, query, strategy=ips.Auto(how)) for how in ("full", "incremental"))
    rebuilt.run("full")
    rebuilt.run("noop")
    rebuilt.apply(BATCHES[0])
    assert "Auto(refresh='full')" in rebuilt.run("full")["reason"]
    assert not rebuilt.state_tables()

    maintained.apply(BATCHES[1])
    maintained.run()
    assert maintained.state_tables()
    rebuilt.run("noop")
    lake.sql("DELETE FROM @orders WHERE id = 1")
    rebuilt.run("full")
    # The state table is still there, and lacks that delete.
    lake.insert("orders", "(20, 1, 'a', NULL, 1, 12)")
    maintained.run()


@pytest.mark.breadth
@pytest.mark.parametrize(
    "options", [{"fallback": "fail"}, {"source": {"start": "latest"}}, {"source": {"deletes": "ignore"}}]
)
def test_a_target_that_may_not_be_rebuilt_cannot_be_rebuilt_always(lake, options):
    sources = {"rows": lake.source("src", **options.get("source", {}))}
    with pytest.raises(DefinitionError, match=r"out: Auto\(refresh='full'\) rebuilds the target"):
        lake.asset(
            "out",
            ips.Auto("full"),
            lambda rows: rows,
            sources,
            fallback=options.get("fallback", "full_refresh"),
        )
