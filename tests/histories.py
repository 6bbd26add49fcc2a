"""Random histories of source changes, maintenance, runs, backfills and faults.

The pipeline has two stages. Some histories add a lookup, batch limits, partitions, a join of two sources,
audits that take rows out, a source in another catalog, or upkeep before every batch. Others add a window that
follows the clock, a mart with frozen rows, or a diamond: a join of two stages that both come from the source.
"""

import datetime as dt
import sys
import uuid
from collections import Counter, defaultdict
from contextlib import ExitStack, nullcontext, suppress

import dagster as dg
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
)

from dagster_ips import Audit, IcebergCatalog
from dagster_ips.iceberg import cursor_lookup
from dagster_ips.testing import clock_at
from tests import faults
from tests.derived import unchecked
from tests.equality_deletes import upsert
from tests.lake import AS_IF_LARGE, EAGER_UPKEEP, MERGE_ON_READ, Lake, ordered
from tests.stages import (
    COLUMNS,
    DERIVED,
    FROZEN,
    FROZEN_WHEN,
    JOIN,
    PIPELINES,
    RECENT,
    STAGES,
    is_frozen,
    with_lookup,
)

DAYS = [dt.date(2026, 1, day) for day in (1, 2, 3, 9)]
IDS = st.sampled_from([1, 2, 3, 4, None])
ROWS = st.lists(
    st.tuples(
        IDS,
        st.sampled_from([*DAYS, None]),
        st.sampled_from([1, -1, 0, 3, 7, None]),
        st.sampled_from([1, 2, 3, None]),
    ),
    min_size=1,
    max_size=4,
)
FIRST_ROWS = [
    (1, DAYS[0], 1, 1),
    (1, DAYS[1], 7, 2),
    (2, DAYS[0], -1, 2),
    (3, DAYS[2], 1, 1),
    (None, None, 7, 1),
]
WHERE = st.sampled_from(
    ["id = 1", "id = 2", "id IS NULL", "ver = 2", "v = 1", "d = DATE '2026-01-01'", "id > 1", "true"]
)
SOURCE_FORMATS = [
    {**MERGE_ON_READ},
    {**MERGE_ON_READ, "format-version": 3},
    {},
    {"format-version": 1},
    {**MERGE_ON_READ, "write.format.default": "orc", "write.delete.granularity": "partition"},
    {**MERGE_ON_READ, "write.format.default": "avro", "commit.manifest.min-count-to-merge": 2},
]
TARGET_FORMATS = [
    {},
    MERGE_ON_READ,
    {"write.merge.mode": "copy-on-write"},
    {**MERGE_ON_READ, "format-version": 3},
    {"write.format.default": "orc", "write.delete.format.default": "parquet"},
    {"write.format.default": "avro", "write.delete.granularity": "file"},
]
PARTITIONS = {
    "partitions_def": dg.DailyPartitionsDefinition("2026-01-01", "2026-02-01"),
    "partition_expr": "d",
}
FEATURES = [
    "trusted",
    "large",
    "join",
    "lookup",
    "limit",
    "partitions",
    "Spark's defaults",
    "audits",
    "other catalog",
    "upkeep",
    "clock",
    "frozen",
    "diamond",
]
AUDITS = [
    Audit("is_not_seven", expect="v IS NULL OR v <> 7", on_failure="quarantine"),
    Audit("has_version", expect="ver > 0", on_failure="drop"),
]
SPARK_DEFAULTS = {
    "spark.sql.adaptive.enabled": "true",
    "spark.sql.codegen.wholeStage": "true",
    "spark.sql.codegen.factoryMode": "FALLBACK",
    "spark.sql.constraintPropagation.enabled": "true",
    "spark.sql.shuffle.partitions": "200",
}


def select(rows):
    def literal(value):
        return "NULL" if value is None else f"'{value}'"

    values = ", ".join(f"({', '.join(map(literal, row))})" for row in rows)
    return (
        f"SELECT int(a) AS id, date(b) AS d, int(c) AS v, int(e) AS ver FROM VALUES {values} AS t(a, b, c, e)"
    )


def passing(rows):
    return [row for row in rows if row[2] != 7 and (row[3] or 0) > 0]


class Histories(RuleBasedStateMachine):
    def __init__(self, spark, catalog, finished=None):
        super().__init__()
        self.lake = Lake(spark, catalog, f"h{uuid.uuid4().hex[:10]}")
        self.finished = finished
        self.patches = ExitStack()
        self.is_settled = True
        self.was_recreated = self.was_widened = False
        self.causes = defaultdict(lambda: {"first run"})
        self.heads = defaultdict(list)
        self.today, self.kept_rows = DAYS[3] - dt.timedelta(5), []
        self.patches.enter_context(clock_at(self.today))

    @initialize(
        pipeline=st.sampled_from(PIPELINES),
        source=st.sampled_from(SOURCE_FORMATS),
        stored=st.sampled_from(TARGET_FORMATS),
        by_day=st.booleans(),
        features=st.sets(st.sampled_from(FEATURES), max_size=3),
    )
    def start(self, pipeline, source, stored, by_day, features):
        lake, self.features, self.properties = self.lake, features, source
        lake.tune(
            **(AS_IF_LARGE if "large" in features else {}), **(EAGER_UPKEEP if "upkeep" in features else {})
        )
        if "upkeep" in features:
            stored = {**stored, "history.expire.max-snapshot-age-ms": 1}
        if "Spark's defaults" in features:
            for setting, value in SPARK_DEFAULTS.items():
                self.patches.enter_context(lake.setting(setting, value))
        if "other catalog" in features:
            warehouse = lake.catalog.properties["warehouse"].removeprefix("file://")
            lake.keep_in(IcebergCatalog.local(f"{warehouse}/theirs", name="theirs"), "src", "banned")
        self._create_source()
        self.stages = {"one": STAGES[pipeline[0]], "two": STAGES[pipeline[1]]}
        self.feeds = {"one": {"rows": "src"}, "two": {"rows": "one"}}
        options = defaultdict(dict, one=dict(PARTITIONS) if "partitions" in features else {})
        if "lookup" in features:
            lake.sql("CREATE TABLE @banned USING iceberg AS SELECT 3 AS ver")
            self.stages["one"] = with_lookup(self.stages["one"], 3)
            options["one"]["lookups"] = {"banned": lake.source("banned")}
        if "join" in features:
            lake.create("other", "id int, d date, v int, ver int", properties=MERGE_ON_READ)
            self.stages["joined"], self.feeds["joined"] = JOIN, {"left": "src", "right": "other"}
        if "clock" in features:
            self.stages["recent"], self.feeds["recent"] = RECENT, {"rows": "src"}
        if "frozen" in features:
            self.stages["kept"], self.feeds["kept"] = FROZEN, {"rows": "src"}
            options["kept"]["frozen"] = FROZEN_WHEN
        if "diamond" in features:
            self.stages["side"], self.feeds["side"] = STAGES["append"], {"rows": "src"}
            self.stages["both"], self.feeds["both"] = JOIN, {"left": "one", "right": "side"}
        if "audits" in features:
            options["one"]["audits"] = AUDITS
        for name in self.stages:
            options[name] |= {"partition_by": ["d"] if by_day else [], "table_properties": stored}
        self.options, self.keys = options, {name: [f"{lake.namespace}/{name}"] for name in self.stages}
        self._define()
        self.append(FIRST_ROWS)
        self.run()

    def _define(self):
        lake, limit = self.lake, {"max_snapshots": 1} if "limit" in self.features else {}
        self.assets = {}
        for name, stage in self.stages.items():
            sources = {p: self.assets.get(t) or lake.source(t, **limit) for p, t in self.feeds[name].items()}
            *previous, key = self.keys[name]
            keys = {"key": key.split("/"), "previous_keys": previous}
            is_trusted = "trusted" in self.features and stage.strategy != DERIVED
            function = unchecked(stage.function) if is_trusted else stage.function
            self.assets[name] = lake.asset(
                name, stage.strategy, function, sources, **keys, **self.options[name]
            )

    @rule(name=st.sampled_from(["one", "two"]))
    def rename(self, name):
        self.keys[name].append(f"moved_{len(self.keys[name])}/{name}")
        self._define()
        self.is_settled = False

    @precondition(lambda self: self.features & {"clock", "frozen"})
    @rule(days=st.sampled_from([1, 1, 2, 6]))
    def move_the_clock(self, days):
        self.today += dt.timedelta(days)
        self.patches.enter_context(clock_at(self.today))
        self.is_settled = False

    @precondition(lambda self: "diamond" in self.features)
    @rule(name=st.sampled_from(["one", "side"]), rows=ROWS)
    def run_one_side_of_the_diamond(self, name, rows):
        self.append(rows)
        self._run(only=[name, "both"])
        self._check()

    def _create_source(self):
        self.lake.create("src", "id int, d date, v int, ver int", properties=self.properties)

    def _changed(self):
        self.is_settled = False
        self.heads["src"].append(self.lake.head("src"))

    def _write(self, how, rows):
        self.lake.sql(f"INSERT {how} @src (id, d, v, ver) {select(rows)}")
        self._changed()

    @rule(rows=ROWS)
    def append(self, rows):
        self._write("INTO", rows)

    @rule(where=WHERE)
    def delete(self, where):
        self.lake.sql(f"DELETE FROM @src WHERE {where}")
        self._changed()

    @rule(
        where=WHERE,
        change=st.sampled_from(["v = v + 2", "ver = ver + 1", "ver = 0", "d = d + 1", "id = 2", "v = v"]),
    )
    def update(self, where, change):
        self.lake.sql(f"UPDATE @src SET {change} WHERE {where}")
        self._changed()

    @precondition(lambda self: self.properties.get("format-version") != 1)
    @rule(key=IDS, rows=st.one_of(st.just([]), ROWS))
    def equality_delete(self, key, rows):
        upsert(
            self.lake,
            "src",
            [{"id": key}],
            [dict(zip(("id", "d", "v", "ver"), row, strict=True)) for row in rows],
        )
        self._changed()

    @precondition(lambda self: "join" in self.features)
    @rule(where=WHERE, rows=ROWS)
    def change_the_other_source(self, where, rows):
        self.lake.sql(f"DELETE FROM @other WHERE {where}")
        self.lake.sql(f"INSERT INTO @other {select(rows)}")
        self.is_settled = False

    @precondition(lambda self: "lookup" in self.features)
    @rule(where=WHERE)
    def change_the_lookup(self, where):
        """In a row that no output depends on, which the library cannot know."""
        self.lake.insert("banned", "(-1)")
        self.delete(where)

    @precondition(lambda self: "partitions" in self.features)
    @rule(day=st.sampled_from(DAYS))
    def lose_a_day_and_backfill_it(self, day):
        self.finish()
        self.lake.sql(f"DELETE FROM @one WHERE d = DATE '{day}'")
        self._run(backfill=str(day))
        self._check()

    @rule(how=st.sampled_from(["overwrite", "replace", "recreate"]), rows=ROWS)
    def start_over(self, how, rows):
        if how == "replace":
            self.lake.sql(f"CREATE OR REPLACE TABLE @src USING iceberg AS {select([*FIRST_ROWS[:2], *rows])}")
            self._changed()
            return
        if how == "recreate":
            self.lake.sql("DROP TABLE @src")
            self._create_source()
            for name in ("one", "joined", "recent", "kept", "side"):
                self.causes[name].add("recreated")
            self.was_recreated = True
        self._write("OVERWRITE", [*FIRST_ROWS[:2], *rows])

    @rule(how=st.sampled_from(["partition", "widen", "add"]), rows=ROWS)
    def evolve(self, how, rows):
        state = self.lake.state("src")
        if how == "partition":
            is_partitioned = any(part["transform"] == "identity" for part in state.spec)
            self.lake.sql(f"ALTER TABLE @src {'DROP' if is_partitioned else 'ADD'} PARTITION FIELD d")
        elif how == "widen":
            self.lake.sql("ALTER TABLE @src ALTER COLUMN v TYPE bigint")
            self.was_widened = True
        else:
            self.lake.sql(f"ALTER TABLE @src ADD COLUMN extra{len(state.schemas)} string")
        self.append(rows)

    @rule(table=st.sampled_from(["src", "src", "one", "two"]), back=st.integers(1, 3))
    def roll_back(self, table, back):
        state = self.lake.state(table)
        past = [head for head in self.heads[table] if head in state.snapshots and head != state.head]
        if past:
            self.lake.rollback(table, past[-min(back, len(past))])
            self.is_settled = False
            if table != "src":  # An earlier cursor comes back, which no pin protects.
                self.causes[table].add("has expired")
                self.causes[table] |= {"recreated"} if self.was_recreated else set()

    @rule(
        table=st.sampled_from(["src", "src", "one", "two"]),
        how=st.sampled_from(["compact", "compact and expire", "expire", "deletes", "manifests"]),
    )
    def maintain(self, table, how):
        # Through Iceberg's Java API where it has one: the procedures start Spark jobs, and take seconds.
        name = self.lake.full_name(table)
        spark = self.lake.spark
        if "compact" in how:
            self.lake.compact(table)
        java = spark._jvm.org.apache.iceberg.spark.Spark3Util.loadIcebergTable(spark._jsparkSession, name)
        if "expire" in how:
            java.expireSnapshots().expireOlderThan(2**62).retainLast(1).commit()
        elif how == "manifests":
            java.rewriteManifests().clusterBy(spark._jvm.java.util.function.Function.identity()).commit()
        elif how == "deletes" and self.lake.state(table).format_version > 1:
            self.lake.call("rewrite_position_delete_files", table, "options => map('rewrite-all', 'true')")
        self.is_settled = False

    @precondition(lambda self: not self.is_settled)
    @rule(
        fault=st.sampled_from([None, "crash", "crash", "lost answer", "lost commit"]),
        step=st.sampled_from(list(faults.STEPS)),
    )
    def run(self, fault=None, step=None):
        if fault == "crash":
            with faults.killed_at(step), suppress(faults.Crash):
                self._run()
            self._check()
            return
        disturbance = nullcontext()
        if fault:
            disturbance = faults.unconfirmed_commits(lands=fault == "lost answer")
        self._run_through(disturbance)

    def _run_through(self, disturbance):
        with disturbance:
            self._run()
        for name, feeds in self.feeds.items():
            heads = {parameter: self.lake.head(table) for parameter, table in feeds.items()}
            assert {p: at.snapshot for p, at in self._cursor(name).items()} == heads, (
                f"{name} did not catch up"
            )
            self.causes[name] = set()
        assert "clock" not in self.features or self._day_of("recent") == self.today, "recent did not catch up"
        self._check()
        self.is_settled = True

    @precondition(lambda self: not self.is_settled)
    @rule(step=st.sampled_from(list(faults.STEPS)), rows=ROWS)
    def overtake(self, step, rows):
        """A run stalls; the source moves on; a second run publishes; the first wakes up."""

        def successor():
            self.append(rows)
            self._run()

        self._run_through(faults.at(step, successor))

    @precondition(lambda self: not self.is_settled)
    @rule(step=st.sampled_from(list(faults.STEPS)), table=st.sampled_from(["src", "one"]))
    def compact_during_a_run(self, step, table):
        with faults.at(step, lambda: self.maintain(table, "compact and expire")):
            self._run()
        self._check()

    def _cursor(self, name):
        state = self.lake.access.find(self.lake.name(name))
        found = state and cursor_lookup.find_latest(state, self.keys[name]).cursor
        return found and found.sources

    def _day_of(self, name):
        """The date at which the stage last read the clock."""
        clock = cursor_lookup.find_latest(self.lake.state(name), self.keys[name]).cursor.clock
        return dt.date(1970, 1, 1) + dt.timedelta(microseconds=clock.instant)

    def _rows(self, table, snapshot, columns=COLUMNS):
        if snapshot is None:
            return []
        return [
            tuple(r)
            for r in self.lake.sql(
                f"SELECT {', '.join(columns)} FROM @{table} VERSION AS OF {snapshot}"
            ).collect()
        ]

    def _run(self, backfill=None, only=None):
        before, options = {name: self._cursor(name) for name in self.feeds}, {}
        if "partitions" in self.features and "one" in (only or self.assets):
            # The sensor's tag says that the run's partition is no request for a backfill.
            options = {
                "partition_key": backfill or "2026-01-31",
                "tags": {} if backfill else {"ips/batch": "1"},
            }
        for event in self.lake.run(*(self.assets[name] for name in only or self.assets), **options).events:
            name, facts = event.asset_key.path[-1], event.metadata
            reason = facts["dagster_ips/reason"].value
            if facts["dagster_ips/mode"].value != "full" or any(
                cause in reason for cause in self.causes[name]
            ):
                continue
            if self.was_widened and ("another field" in reason or "retyped" in reason):
                continue  # Replacing or recreating the source narrowed the column again.
            assert "trusted" in self.features, f"{name} was refreshed because {reason}"
            assert "rows were removed" in reason, f"{name} was refreshed because {reason}"
            if name == "one" and "limit" in self.features:
                continue  # A row may have been removed by one batch and put back by the next.
            ends = before[name], self._cursor(name)
            then, now = (self._rows(self.feeds[name]["rows"], at["rows"].snapshot) for at in ends)
            assert Counter(then) - Counter(now), f"{name} was refreshed, though no row was removed"

    def _check(self):
        for name, feeds in self.feeds.items():
            head, positions = self.lake.head(name), self._cursor(name)
            self.heads[name].append(head)
            read = [
                (table, self.lake.state(table), positions[parameter]) for parameter, table in feeds.items()
            ]
            if all(
                at.uuid == state.uuid and at.snapshot in (None, *state.snapshots) for _, state, at in read
            ):
                given = [self._rows(table, at.snapshot) for table, _, at in read]
                if name == "both":
                    given = self._sides_from_the_source(positions) or given
                if name == "recent":
                    given.append(self._day_of(name))
                expected, columns = self.stages[name].by_hand(*given), self.stages[name].columns
                if name == "kept":
                    expected = self._with_frozen_rows(expected, self._rows(name, head))
                if name == "one" and "audits" in self.features:
                    expected = self._without_rejected(expected, columns)
                assert ordered(self._rows(name, head, columns)) == ordered(expected), (
                    f"{name} differs from its function"
                )

    def _sides_from_the_source(self, positions):
        """Both inputs of the diamond's join, from one snapshot of the source, unless that has expired."""
        first, second = (
            cursor_lookup.upstream_cursor(self.lake.state(table), positions[parameter].snapshot)
            .sources["rows"]
            .snapshot
            for parameter, table in self.feeds["both"].items()
        )
        assert first == second, "both combines two snapshots of the source"
        if first not in self.lake.state("src").snapshots:
            return None
        rows = self._rows("src", first)
        one = [row[: len(COLUMNS)] for row in self.stages["one"].by_hand(rows)]
        return [passing(one) if "audits" in self.features else one, self.stages["side"].by_hand(rows)]

    def _with_frozen_rows(self, expected, stored):
        """The rows that were stored when they froze, and the expected rows for the rest."""
        today, before, self.kept_rows = self._day_of("kept"), self.kept_rows, stored
        if not any(is_frozen(row, today) for row in before):
            before = stored  # The target may have been empty, and is then built whole.
        return [r for r in before if is_frozen(r, today)] + [r for r in expected if not is_frozen(r, today)]

    def _without_rejected(self, rows, columns):
        """Also checks the quarantine, which a run that was stopped may have left ahead of the target."""
        states = cursor_lookup.find_latest(self.lake.state("one"), self.keys["one"]).cursor.states
        ((name, at),) = ((name, at.snapshot) for name, at in states.items() if at.role == "quarantine")
        held = self.lake.spark.sql(f"SELECT * FROM {self.lake.catalog.name}.{name} VERSION AS OF {at}")
        assert ordered(held.select(*columns).collect()) == ordered(r for r in rows if r[2] == 7)
        return passing(rows)

    def finish(self):
        if not self.is_settled:
            self.run()

    def teardown(self):
        try:
            if hasattr(self, "assets") and self.finished is not None and sys.exc_info()[0] is None:
                self.finish()
                self.finished.append(self.lake.namespace)
                print(f"{len(self.finished)} histories", flush=True)
        finally:
            self.patches.close()
            self.lake.close()
