"""A function for each strategy, in Spark and again in plain Python. All map (id, d, v, ver) to the same."""

from collections import defaultdict
from dataclasses import dataclass

from pyspark.sql import Window, functions as F

from dagster_ips import (
    AppendRows,
    ApplyChanges,
    Auto,
    MergeAggregates,
    MergeRows,
    RecomputeKeys,
    RecomputeRange,
)

COLUMNS = ("id", "d", "v", "ver")


def _present(values):
    return [value for value in values if value is not None]


def _sum(values):
    present = _present(values)
    return sum(present) if present else None


def _groups(rows, position):
    groups = defaultdict(list)
    for row in rows:
        groups[row[position]].append(row)
    return groups


def not_three(rows):
    return rows.where("v IS NULL OR v <> 3").select(*COLUMNS)


def not_three_by_hand(rows):
    return [row for row in rows if row[2] != 3]


def latest_by_hand(rows):
    def rank(row):  # The version, then the other columns in the order of their names.
        return [(value is not None, value) for value in (row[3], row[1], row[2])]

    return [max(group, key=rank) for group in _groups(not_three_by_hand(rows), 0).values()]


def latest_of_each_day_by_hand(rows):
    return [row for group in _groups(rows, 1).values() for row in latest_by_hand(group)]


def with_a_key(rows):
    return not_three(rows).where("id IS NOT NULL")


def undeleted_by_hand(rows):
    return [row for row in latest_by_hand(rows) if row[2] != -1 and row[0] is not None]


def versions_by_hand(rows):
    """Each row with its `valid_from` and `valid_to`. A `v` of -1 is a delete."""
    found = []
    for events in _groups([row for row in rows if row[0] is not None], 0).values():
        winners = [row for tied in _groups(events, 3).values() for row in latest_by_hand(tied)]
        winners.sort(key=lambda row: (row[3] is not None, row[3]))
        ends = [*(row[3] for row in winners[1:]), None]
        found += [(*row, row[3], end) for row, end in zip(winners, ends, strict=False) if row[2] != -1]
    return found


def daily_totals(rows):
    return (
        rows.groupBy("d")
        .agg(F.min("id").alias("id"), F.sum("v").alias("v"), F.count("*").alias("ver"))
        .select(*COLUMNS)
    )


def daily_totals_by_hand(rows):
    return [
        (min(_present(r[0] for r in group), default=None), day, _sum(r[2] for r in group), len(group))
        for day, group in _groups(rows, 1).items()
    ]


def totals(rows):
    return rows.groupBy("id").agg(F.max("d").alias("d"), F.sum("v").alias("v"), F.count("*").alias("ver"))


def totals_by_hand(rows):
    return [
        (key, max(_present(r[1] for r in group), default=None), _sum(r[2] for r in group), len(group))
        for key, group in _groups(rows, 0).items()
    ]


def rolling(rows):
    daily = rows.groupBy("d").agg(F.max("id").alias("id"), F.sum("v").alias("v"), F.count("*").alias("ver"))
    two_days = Window.orderBy(F.unix_date("d")).rangeBetween(-1, 0)
    return daily.withColumn("v", F.sum("v").over(two_days)).select(*COLUMNS)


def rolling_by_hand(rows):
    def near(day, other):
        return day == other or (None not in (day, other) and (day - other).days == 1)

    return [
        (
            max(_present(r[0] for r in group), default=None),
            day,
            _sum(r[2] for r in rows if near(day, r[1])),
            len(group),
        )
        for day, group in _groups(rows, 1).items()
    ]


def joined(left, right):
    mine, theirs = totals(left).alias("a"), totals(right).alias("b")
    both = mine.join(theirs, F.expr("a.id <=> b.id"), "full")
    return both.selectExpr("coalesce(a.id, b.id) AS id", "a.d", "b.v", "a.ver + b.ver AS ver")


def joined_by_hand(left, right):
    mine, theirs = ({row[0]: row for row in totals_by_hand(rows)} for rows in (left, right))
    missing = (None,) * 4
    return [
        (key, a[1], b[2], a[3] and b[3] and a[3] + b[3])
        for key in mine.keys() | theirs.keys()
        for a, b in [(mine.get(key, missing), theirs.get(key, missing))]
    ]


def recent(rows):
    """Filters by the clock below an aggregate, and computes with it above."""
    days = totals(rows.where("d BETWEEN current_date() - 2 AND current_date() OR d IS NULL"))
    return days.withColumn("ver", F.col("ver") + F.coalesce(F.datediff(F.current_date(), "d"), F.lit(0)))


def recent_by_hand(rows, today):
    kept = [row for row in rows if row[1] is None or 0 <= (today - row[1]).days <= 2]
    return [(key, d, v, n + ((today - d).days if d else 0)) for key, d, v, n in totals_by_hand(kept)]


def is_frozen(row, today):
    return row[1] is not None and (today - row[1]).days > 2


@dataclass(frozen=True)
class Stage:
    strategy: object
    function: object
    by_hand: object
    columns: tuple = COLUMNS


def with_lookup(stage, banned_version):
    """The stage, without the rows whose version is in the lookup `banned`."""
    return Stage(
        stage.strategy,
        lambda rows, banned: stage.function(rows.join(banned, "ver", "left_anti")),
        lambda rows: stage.by_hand([row for row in rows if row[3] != banned_version]),
        stage.columns,
    )


JOIN = Stage(RecomputeKeys(["id"]), joined, joined_by_hand)
DERIVED = Auto("incremental")
RECENT = Stage(DERIVED, recent, recent_by_hand)
FROZEN, FROZEN_WHEN = Stage(DERIVED, daily_totals, daily_totals_by_hand), "d < current_date() - 2"
STAGES = {
    "append": Stage(AppendRows(), not_three, not_three_by_hand),
    "latest": Stage(MergeRows(["id"], latest_by="ver"), not_three, latest_by_hand),
    "keys": Stage(RecomputeKeys(["id"]), totals, totals_by_hand),
    "range": Stage(RecomputeRange("d", preceding=1), rolling, rolling_by_hand),
    "sums": Stage(MergeAggregates(["id"], sum=["v", "ver"], max=["d"]), totals, totals_by_hand),
    "daily latest": Stage(MergeRows(["d", "id"], latest_by="ver"), not_three, latest_of_each_day_by_hand),
    "daily sums": Stage(
        MergeAggregates(["d"], sum=["v", "ver"], min=["id"]), daily_totals, daily_totals_by_hand
    ),
    "changes": Stage(
        ApplyChanges("id", sequence_by="ver", delete_when="v = -1"), with_a_key, undeleted_by_hand
    ),
    "history": Stage(
        ApplyChanges("id", sequence_by="ver", delete_when="v = -1", history=True),
        with_a_key,
        versions_by_hand,
        (*COLUMNS, "valid_from", "valid_to"),
    ),
    # Only after a stage that leaves one row for each id.
    "unique": Stage(MergeRows(["id"]), not_three, not_three_by_hand),
}
PIPELINES = [
    ("latest", "keys"),
    ("latest", "sums"),
    ("latest", "range"),
    ("daily latest", "daily sums"),
    ("keys", "unique"),
    ("sums", "unique"),
    ("range", "latest"),
    ("append", "sums"),
    ("keys", "append"),
    ("changes", "sums"),
    ("history", "keys"),
    ("keys", "history"),
]
