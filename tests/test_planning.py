"""Pending work, the decision and the schema change, on table metadata alone: no catalog and no JVM."""

from dataclasses import replace

import pytest
from pyspark.sql import types as T

from dagster_ips import AppendRows, IcebergCatalog, IPSError, IPSIOManager, MergeRows
from dagster_ips.batch.compile.target_change import plan_target_change
from dagster_ips.batch.decide.decision import Mode, decide
from dagster_ips.batch.decide.pending import find_pending_work
from dagster_ips.batch.decide.request import Request
from dagster_ips.batch.definition import Definition, Output, SourceDefinition
from dagster_ips.iceberg.cursor import Cursor, Layout, Position
from dagster_ips.iceberg.table import TableState
from dagster_ips.reasons import Cause, Reason
from dagster_ips.spark.partitions import Partitions
from dagster_ips.spark.tuning import Tuning


def table(name, snapshots, summary=None, columns=("id long",), uuid="u"):
    """A table whose snapshots are appends with these ids, each the parent of the next."""
    fields = [
        dict(zip(("id", "name", "type"), (i, *c.split()), strict=True)) for i, c in enumerate(columns, 1)
    ]
    history = [
        {
            "snapshot-id": id_,
            "parent-snapshot-id": id_ - 1 or None,
            "sequence-number": id_,
            "timestamp-ms": id_,
            "summary": {"operation": "append", "total-data-files": "1", **(summary or {})},
        }
        for id_ in snapshots
    ]
    metadata = {
        "format-version": 2,
        "table-uuid": uuid,
        "location": f"file:///{name}",
        "schemas": [{"schema-id": 0, "type": "struct", "fields": fields}],
        "snapshots": history,
        "snapshot-log": history,
        "current-snapshot-id": max(snapshots),
    }
    return TableState(name, "", metadata, None)


def asset(strategy=None, *, fallback="full_refresh", code_version=None, **options):
    output, sources = (
        Output(strategy=strategy or AppendRows()),
        {"rows": SourceDefinition("raw.src", **options)},
    )
    return Definition("out", "mart.out", sources, output=output, fallback=fallback, code_version=code_version)


def published(definition, at):
    """The target, after the definition has run up to a source snapshot."""
    digest = table("", [1]).schema_digest
    cursor = Cursor(
        target_uuid="u",
        base=None,
        sources={"rows": Position(table="raw.src", uuid="u", snapshot=at, schema_digest=digest)},
        definition=definition.fingerprint("UTC"),
        layout=Layout(schema_digest=digest, output_digest="", foreign_columns=(), partition_by=()),
        is_partial=definition.is_partial,
    )
    return table("mart.out", [1], cursor.summary("out"))


SOURCE, AT_2 = table("raw.src", [1, 2, 3, 4]), published(asset(), 2)


def plan(definition=None, target=AT_2, source=SOURCE, request=None, time_zone="UTC", **options):
    work = find_pending_work(
        definition or asset(), request or Request(), load=lambda _: source, find=lambda _: target
    )
    return decide(work, time_zone, **options)


INCREMENTAL, FULL, REFUSED = Mode.INCREMENTAL, Mode.FULL, Mode.REFUSED
REMOVED, DAY = Reason(Cause.ROWS_REMOVED, "rows were removed"), Partitions(["a"])
PARTIAL = asset(deletes="ignore")


@pytest.mark.parametrize(
    ("given", "mode", "cause", "span"),
    [
        ({}, INCREMENTAL, Cause.NEW_SNAPSHOTS, (2, 4)),
        ({"target": published(asset(), 4)}, Mode.NOOP, Cause.NOTHING_PENDING, (4, 4)),
        ({"target": None}, FULL, Cause.FIRST_RUN, (None, 4)),
        ({"target": None, "definition": asset(start="latest")}, INCREMENTAL, Cause.FIRST_RUN, (4, 4)),
        ({"target": table("mart.out", [1])}, REFUSED, Cause.TARGET_HAS_OTHER_ROWS, (None, 4)),
        ({"definition": asset(max_snapshots=1)}, INCREMENTAL, Cause.NEW_SNAPSHOTS, (2, 3)),
        ({"request": Request(up_to={"rows": 3})}, INCREMENTAL, Cause.NEW_SNAPSHOTS, (2, 3)),
        ({"request": Request(up_to={"rows": 1})}, INCREMENTAL, Cause.NEW_SNAPSHOTS, (2, 4)),
        ({"request": Request(full_refresh=True)}, FULL, Cause.REFRESH_REQUESTED, (None, 4)),
        ({"definition": asset(MergeRows(["id"]))}, FULL, Cause.DEFINITION_CHANGED, (None, 4)),
        ({"time_zone": "Asia/Tokyo"}, FULL, Cause.DEFINITION_CHANGED, (None, 4)),
        ({"time_zone": None}, INCREMENTAL, Cause.NEW_SNAPSHOTS, (2, 4)),
        ({"source": table("raw.src", [3, 4])}, FULL, Cause.SOURCE_HISTORY_LOST, (None, 4)),
        ({"source": table("raw.src", [1, 2], uuid="new")}, FULL, Cause.SOURCE_HISTORY_LOST, (None, 2)),
        ({"obstacle": REMOVED, "definition": asset(max_snapshots=1)}, FULL, Cause.ROWS_REMOVED, (None, 4)),
        ({"obstacle": REMOVED, "definition": asset(fallback="fail")}, REFUSED, Cause.ROWS_REMOVED, (2, 4)),
        ({"target": published(PARTIAL, 2)}, REFUSED, Cause.DEFINITION_CHANGED, (2, 4)),
        (
            {"target": published(PARTIAL, 4), "definition": replace(PARTIAL, code_version="2")},
            INCREMENTAL,
            Cause.NEW_CODE_VERSION,
            (4, 4),
        ),
        ({"backfill": DAY}, INCREMENTAL, Cause.NEW_SNAPSHOTS, (2, 4)),
        ({"backfill": DAY, "target": published(asset(), 4)}, INCREMENTAL, Cause.BACKFILL, (4, 4)),
    ],
)
def test_the_decision(given, mode, cause, span):
    made = plan(**given)
    (source,) = made.sources
    assert (made.mode, made.reason.cause, (source.from_snapshot, source.to_snapshot)) == (mode, cause, span)
    assert (made.backfill is not None) == (cause is Cause.BACKFILL)


def target_change(made, **columns):
    schema = T.StructType([T.StructField(name, kind) for name, kind in columns.items()])
    return plan_target_change(made, made.definition.output, schema)


def test_an_unchanged_output_needs_no_ddl():
    assert not target_change(plan(), id=T.LongType()).schema_change.clauses


def test_a_column_that_no_source_gained_needs_the_fallback():
    obstacle = target_change(plan(), id=T.LongType(), more=T.StringType())
    assert obstacle == Reason(Cause.OUTPUT_CHANGED, "the output gained the column more")


def test_a_refresh_stores_a_narrower_output_in_the_existing_type():
    change = target_change(plan(obstacle=REMOVED), id=T.ShortType()).schema_change
    assert (change.clauses, change.stored_schema.simpleString()) == ([], "struct<id:bigint>")


def test_a_refresh_replaces_a_retyped_column_only_when_it_is_published():
    change = target_change(plan(obstacle=REMOVED), id=T.StringType())
    assert change.schema_change.clauses == ["ADD COLUMN `_ips_next_id` string"]
    assert (change.drop_columns, change.rename_columns) == (["id"], {"_ips_next_id": "id"})


def test_a_large_cluster_shuffles_a_write_that_two_cores_would_not():
    def unshuffled_rows(cores, **overrides):
        tuning = Tuning.for_cores(cores, overrides)
        return tuning.rows_per_write_task * tuning.max_unshuffled_tasks

    assert (unshuffled_rows(2), unshuffled_rows(400)) == (8_000_000, 1_000_000)
    assert unshuffled_rows(400, rows_per_write_task=10) == 80


@pytest.mark.parametrize("tuning", [{"small_batch": 1}, {"rows_per_write_task": 0}, {"max_grains": "9"}])
def test_a_bad_threshold_is_refused_at_load(tuning, tmp_path):
    with pytest.raises(IPSError, match=next(iter(tuning))):
        IPSIOManager(catalog=IcebergCatalog.local(tmp_path), tuning=tuning)
