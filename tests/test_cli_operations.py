"""status, verify, reset and clean, called from Python."""

import datetime as dt
import json
import uuid

import dagster as dg
import pytest
from pyspark.sql import functions as F

import dagster_ips as ips
from dagster_ips.errors import ConflictError, CursorError, FallbackError
from dagster_ips.iceberg import cursor as cursors, icdc, refs
from dagster_ips.iceberg.capture import capture_snapshot
from dagster_ips.iceberg.commits import CatalogCommitter, create_empty
from dagster_ips.iceberg.manifests import Manifests
from dagster_ips.spark.comparison import compare

NOW = dt.timedelta(0)


def definitions(lake, *assets, **resources):
    return dg.Definitions(assets=lake.with_upstreams(assets), resources={"ips": lake.manager, **resources})


def copy_of(lake, table="copy", source="plays", **options):
    return lake.asset(table, ips.AppendRows(), lambda rows: rows, {"rows": source}, **options)


def pinned(lake, table="plays"):
    return sorted((pin.owner.rpartition("/")[2], pin.snapshot) for pin in refs.pins(lake.state(table)))


def test_status_names_the_source_that_holds_the_watermark_and_survives_a_broken_asset(lake):
    for table, day in (("fast", 9), ("slow", 3)):
        lake.create(table, "ts TIMESTAMP")
        lake.insert(table, f"(TIMESTAMP '2026-01-0{day} 00:00:00')")
    sources = {name: lake.source(name, event_time="ts") for name in ("fast", "slow")}
    both = lake.asset("both", ips.ExternalWrite(), lambda fast, slow: None, sources)
    first = lake.head("fast")
    lake.insert("fast", "(TIMESTAMP '2026-01-10 00:00:00'), (TIMESTAMP '2026-01-10 00:00:00')")
    lake.run(both)
    lake.rollback("fast", first)

    defs = definitions(lake, copy_of(lake, "a_broken", "absent"), both)
    broken, found = ips.status(defs)
    assert (broken.state, f"{lake.name('absent')}: no such table" in broken.reason) == ("error", True)
    assert (found.state, found.held_back_by, found.watermark.day) == ("behind", "slow", 3)
    assert [(s.lag_snapshots, s.lag_rows, s.lag_seconds > 0) for s in found.sources] == [
        (None, 2, True),
        (0, 0, False),
    ]
    assert [planned.mode for planned in ips.plan(defs)] == ["error", "incremental"]
    assert [result.result for result in ips.verify(defs)] == ["error", "skipped"]


class Scale(dg.Config):
    factor: int = 1


class Offset(dg.ConfigurableResource):
    amount: int


@pytest.mark.breadth
def test_verify_catches_a_function_that_does_not_fit_its_strategy(lake, monkeypatch):
    def totals(context, rows, config: Scale, offset: Offset):
        rows.isEmpty()  # An action hides the query, so the strategy is trusted.
        total = F.sum("n") * config.factor + offset.amount
        return rows.groupBy("day").agg(
            total.alias("total"), F.lit(context.asset_key.path[-1]).alias("made_by")
        )

    monkeypatch.setenv("CLI_OFFSET", "100")
    offset = Offset(amount=dg.EnvVar.int("CLI_OFFSET"))
    days = {
        "partitions_def": dg.DailyPartitionsDefinition("2026-01-01", "2026-01-04"),
        "partition_expr": "day",
    }
    asset = lake.asset("totals", ips.AppendRows(), totals, {"rows": "plays"}, **days)
    lake.create("plays", "day DATE, n INT")
    for values in ("(DATE '2026-01-01', 1), (DATE '2026-01-02', 2)", "(DATE '2026-01-02', 3)"):
        lake.insert("plays", values)
        lake.run(asset, resources={"offset": offset}, partition_key="2026-01-03", tags={"ips/batch": "x"})
    lake.insert("plays", "(DATE '2026-01-01', 50)")
    before = [lake.state(table).metadata_location for table in ("plays", "totals")]

    defs = definitions(lake, asset, offset=offset)
    (whole,) = ips.verify(defs)
    assert (whole.result, whole.exceptions) == ("different", ()), whole.reason
    assert whole.missing_sample == ({"day": "2026-01-02", "total": "105", "made_by": "totals"},)
    assert sorted(row["total"] for row in whole.extra_sample) == ["102", "103"]
    (part,) = ips.verify(defs, asset.key, partitions=["2026-01-01"])
    assert (part.result, part.stored_rows) == ("equal", 1)
    (scaled,) = ips.verify(defs, partitions=["2026-01-01...2026-01-02"], config={"factor": 2})
    assert sorted(row["total"] for row in scaled.missing_sample) == ["102", "110"]
    assert "is not a partition" in ips.verify(defs, partitions=["2026-02-01"])[0].reason
    assert [lake.state(table).metadata_location for table in ("plays", "totals")] == before


def test_verify_expects_no_grain_that_is_held_back_and_names_the_exceptions(lake):
    lake.create("plays", "ts TIMESTAMP")
    lake.create("banned", "ts TIMESTAMP")
    lake.insert("plays", "(TIMESTAMP '2026-01-01 10:00:00'), (TIMESTAMP '2026-01-02 10:00:00')")

    def allowed(rows: ips.Changes, banned):
        return rows.rows.join(banned, "ts", "left_anti")

    strategy = ips.RecomputeRange("ts", complete_only=True)
    sources, lookups = {"rows": lake.source("plays", event_time="ts")}, {"banned": lake.source("banned")}
    asset = lake.asset("allowed", strategy, allowed, sources, lookups=lookups)
    lake.run(asset)
    (result,) = ips.verify(definitions(lake, asset))
    assert (result.result, result.expected_rows) == ("equal", 1), result.reason
    assert [text.split()[:2] for text in result.exceptions] == [["The", "lookup"], ["complete_only", "holds"]]

    lake.insert("allowed", "(TIMESTAMP '2026-01-01 10:00:00')")
    outside = lake.head("allowed")
    ips.reset(definitions(lake, asset), to="current")
    (result,) = ips.verify(definitions(lake, asset))
    assert (result.result, result.missing_rows, result.extra_rows) == ("different", 0, 1)
    assert f"[{outside}] changed the target's rows from outside" in result.exceptions[-1]
    assert lake.icdc_tables() == []


def test_only_the_last_digits_of_sums_may_differ(spark):
    cases = {  # (sum, nested sum, a column that is no sum), as stored and as expected
        "last digit": ("0.1D + 0.2D, map('a', array(0.1D + 0.2D)), 1D", "0.3D, map('a', array(0.3D)), 1D"),
        "with nulls": (
            "NULL, map('a', array(0.1D + 0.2D, NULL), 'b', NULL), 1D",
            "NULL, map('b', NULL, 'a', array(0.3D, NULL)), 1D",
        ),
        "a cent": ("1000000.01D, NULL, 1D", "1000000.02D, NULL, 1D"),
        "nested": ("1D, map('a', array(1D)), 1D", "1D, map('a', array(1.001D)), 1D"),
        "map key": ("1D, map('a', array(1D)), 1D", "1D, map('b', array(1D)), 1D"),
        "no sum": ("1D, NULL, 0.1D + 0.2D", "1D, NULL, 0.3D"),
        "nan": ("double('NaN'), NULL, 1D", "1D, NULL, 1D"),
        "infinite": ("double('inf'), NULL, 1D", "double('-inf'), NULL, 1D"),
        "null": ("NULL, NULL, 1D", "0D, NULL, 1D"),
    }  # fmt: skip

    def side(index, names):
        rows = ", ".join(f"('{name}', {cases[name][index]})" for name in names)
        return spark.sql(f"SELECT * FROM VALUES {rows} AS t(name, total, `nested.total`, plain)")

    found = compare(
        side(0, [*cases, "last digit"]), side(1, cases), summed=["total", "nested.total"], samples=20
    )
    differing = sorted(cases.keys() - {"last digit", "with nulls"})
    assert sorted(row["name"] for row in found.missing_sample) == differing
    assert sorted(row["name"] for row in found.extra_sample) == sorted([*differing, "last digit"])
    assert (found.missing_rows, found.extra_rows) == (7, 8)


@pytest.mark.breadth
def test_moving_a_cursor_replays_skips_and_ends_each_refusal(lake):
    lake.create("plays", "n INT")
    lake.insert("plays", "(1)")
    first, moment = lake.head("plays"), dt.datetime.now(dt.timezone.utc)
    lake.insert("plays", "(2)")
    asset = copy_of(lake, fallback="fail")
    lake.run(asset)
    defs = definitions(lake, asset)

    (move,) = ips.reset(defs, to=moment).sources
    assert (move.effect, move.snapshots, pinned(lake)) == ("replays", 1, [("copy", first)])
    lake.run(asset)
    assert lake.rows("copy") == [(1,), (2,), (2,)]

    def escapes(defs, cause, to):
        (refused,) = ips.plan(defs)
        assert (refused.mode, cause in refused.reason) == ("refused", True)
        warnings = ips.reset(defs, to=to).warnings
        assert ("your choice" in warnings[-1], ips.plan(defs)[0].mode) == (True, "noop")
        assert pinned(lake) == [("copy", lake.head("plays"))]

    CatalogCommitter(lake.access).drop_refs(
        lake.state("plays"), [p.name for p in refs.pins(lake.state("plays"))]
    )
    lake.insert("plays", "(3)")
    lake.expire("plays")
    assert ips.status(defs)[0].sources[0].lag_snapshots is None
    assert "has expired" in ips.verify(defs)[0].reason
    with pytest.raises(ips.IPSError, match="must move too"):
        ips.reset(defs, to="current")
    escapes(defs, "has expired", {"rows": lake.head("plays")})
    lake.sql("DROP TABLE @plays")
    lake.create("plays", "n INT")
    lake.insert("plays", "(4)")
    escapes(defs, "recreated", "latest")

    wider = lake.asset(
        "copy", ips.AppendRows(), lambda rows: rows.withColumn("m", rows.n * 2), {"rows": "plays"},
        fallback="fail", code_version="2",
    )  # fmt: skip
    with pytest.raises(FallbackError):
        lake.run(wider)
    escapes(definitions(lake, wider), "definition changed", "current")
    lake.insert("plays", "(5)")
    assert lake.run(wider)["mode"] == "incremental"
    assert lake.rows("copy") == [(1, None), (2, None), (2, None), (5, 10)]


def test_forgetting_works_on_a_cursor_that_cannot_be_read(lake):
    lake.create("plays", "n INT")
    lake.insert("plays", "(1)")
    asset = copy_of(lake)
    lake.run(asset)
    defs, key = definitions(lake, asset), f"snapshot-property.{cursors.PREFIX}{asset.key.to_user_string()}"
    for text, message in (("{", "is corrupt"), (json.dumps({"version": 99}), "Upgrade")):
        lake.frame("plays").writeTo(f"lake.{lake.name('copy')}").option(key, text).append()
        assert message in ips.status(defs)[0].reason
        if message == "Upgrade":
            with pytest.raises(CursorError):
                ips.reset(defs, to="latest")
        ips.reset(defs, forget=True)
        assert (ips.plan(defs)[0].reason, pinned(lake)) == ("first run", [])
    lake.run(asset)
    assert lake.rows("copy") == [(1,)]

    with pytest.raises(ConflictError):
        ips.reset(defs, forget=True, confirm=lambda _: lake.insert("copy", "(7)") is None)
    assert pinned(lake) == [("copy", lake.head("plays"))]


def test_clean_drops_only_what_nothing_needs_and_leaves_the_source_as_it_was(lake, monkeypatch):
    # The catalog is shared with other tests, whose tables are not this one's to clean.
    monkeypatch.setattr(type(lake.access), "all_tables", lambda access: access.tables(lake.namespace))
    lake.create("plays", "n INT")
    snapshots = []
    for n in range(3):
        lake.insert("plays", f"({n})")
        snapshots.append(lake.head("plays"))
    old, middle, new = snapshots
    files = {file: file.read_bytes() for file in lake.data_files("plays")}
    committer, source = CatalogCommitter(lake.access), lake.state("plays")
    owner = f"{lake.namespace}/{{}}".format

    def pin(name, snapshot):
        tag = refs.Pin(lake.name(name), owner(name), "rows", snapshot).name
        committer.create_ref(lake.state("plays"), tag, "tag", snapshot)

    def publish(name, snapshot, **more):
        target = create_empty(lake.access, lake.name(name))
        position = cursors.Position(table=source.name, uuid=source.uuid, snapshot=snapshot, schema_digest="")
        cursor = cursors.Cursor(
            target_uuid=target.uuid, base=target.head, sources={"rows": position}, definition={}, **more
        )
        pin(name, snapshot)
        return committer.commit_cursor_only(target, owner(name), cursor, ())

    def leave(stem, name, run_id="", **more):
        properties = {icdc.OWNER: owner(name), icdc.RUN_ID: run_id}
        properties |= {f"dagster-ips.{key.replace('_', '-')}": value for key, value in more.items()}
        change = capture_snapshot(Manifests(source), new)
        icdc.create(lake.access, change, f"{lake.manager.icdc_namespace}.{stem}", properties)
        if run_id:
            target = lake.state(name)
            committer.create_ref(target, refs.new_branch(owner(name), run_id), "branch", target.head)

    def a_run(status):
        run = dg.DagsterRun("job", str(uuid.uuid4()), status=status, asset_selection={dg.AssetKey("other")})
        return lake.instance.add_run(run).run_id

    def clean(**options):
        defs = definitions(lake, copy_of(lake, "idle"), copy_of(lake, "busy"))
        assert not ips.clean(defs, **options).errors
        return (
            sorted(name.rpartition(".")[2].split("_")[0] for name in lake.icdc_tables()),
            [len(refs.staging_branches(lake.state(name))) for name in ("idle", "busy")],
            pinned(lake),
        )

    for name in ("idle", "busy", "removed"):
        publish(name, middle)
    at = publish("consumer", middle, is_asset=False)
    for name, snapshot in [("idle", old), ("idle", new), ("busy", new), ("consumer", new), ("gone", old)]:
        pin(name, snapshot)
    leave("dead", "idle", a_run(dg.DagsterRunStatus.FAILURE))
    leave("live", "busy", a_run(dg.DagsterRunStatus.STARTED))
    leave("unknown", "busy", str(uuid.uuid4()))
    saved = {"saved": "true", "cursor_table": lake.name("consumer")}
    leave("saved", "consumer", cursor_snapshot=str(at), **saved)
    leave("committed", "consumer", cursor_snapshot="", **saved)
    lake.sql(f"CREATE TABLE lake.{lake.manager.icdc_namespace}.mine (n INT) USING iceberg")

    def pins(**by_owner):
        return sorted((name, snapshot) for name, snapshots in by_owner.items() for snapshot in snapshots)

    both = [middle, new]
    assert clean() == (
        ["committed", "dead", "live", "mine", "saved", "unknown"],
        [1, 2],
        pins(idle=[old, *both], busy=both, consumer=both, removed=[middle]),
    )
    assert clean(instance=lake.instance) == (
        ["committed", "live", "mine", "saved", "unknown"],
        [0, 2],
        pins(idle=both, busy=both, consumer=both, removed=[middle]),
    )
    assert clean(instance=lake.instance, older_than=NOW) == (
        ["live", "mine", "saved"],
        [0, 1],
        pins(idle=[middle], busy=both, consumer=both),
    )

    # The run publishes while the question is open, and the pin that was shown is now needed.
    defs = definitions(lake, copy_of(lake, "busy"))
    ips.clean(defs, owner("busy"), older_than=NOW, confirm=lambda _: bool(publish("busy", new)))
    assert clean(older_than=NOW, saved=True) == (
        ["mine"],
        [0, 0],
        pins(idle=[middle], busy=[new], consumer=[middle]),
    )
    assert {file: file.read_bytes() for file in files} == files
    assert lake.rows("plays") == [(0,), (1,), (2,)]
