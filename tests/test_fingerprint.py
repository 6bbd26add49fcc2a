"""A stored definition is compared by meaning, and format version 1 opens with no rebuild."""

import json

import pytest

from dagster_ips import AppendRows, MergeAggregates, MergeRows, RecomputeKeys, RecomputeRange
from dagster_ips.batch.definition import Definition, Output, SourceDefinition
from dagster_ips.iceberg import cursor
from dagster_ips.iceberg.fingerprint import Fingerprint

PLAYS = {"rows": SourceDefinition("raw.plays")}


def fingerprint(strategy, sources=PLAYS, **options):
    output = strategy and Output(strategy=strategy)
    return Definition("owner", "mart.out", sources, output=output, **options).fingerprint("UTC")


def version_1(strategy, sources="rows=raw.plays@main", tables=PLAYS, **texts):
    positions = {
        name: {"table": source.table, "uuid": "u", "snapshot": 2**63 - 1, "schema_digest": "d"}
        for name, source in tables.items()
    }
    definition = {"columns": "{}", "code_version": None, "session time zone": "UTC", **texts}
    stored = {
        "version": 1,
        "target_uuid": "t",
        "base": None,
        "sources": positions,
        "definition": {"strategy": strategy, "sources": sources, **definition},
        "layout": {"schema_digest": "e", "output_digest": "f", "foreign_columns": [], "partition_by": ["d"]},
    }
    return cursor.parse("mart.out", "owner", json.dumps(stored))


@pytest.mark.parametrize(
    ("text", "strategy"),
    [
        ("AppendRows()", AppendRows()),
        ("MergeRows(keys=['b', \"it's\"], latest_by=['v'])", MergeRows(["b", "it's"], latest_by="v")),
        ("MergeAggregates(keys=['k'], max=['é, x=1)'])", MergeAggregates(["k"], max=["é, x=1)"])),
        (
            "RecomputeRange(column='n', grain=10, preceding=None)",
            RecomputeRange("n", grain=10, preceding=None),
        ),
        ("RecomputeRange(column='d', complete_only=True)", RecomputeRange("d", complete_only=True)),
    ],
)
def test_version_1_gives_the_fingerprint_of_the_same_definition(text, strategy):
    assert version_1(text, code_version="7").definition == fingerprint(strategy, code_version="7")


def test_version_1_keeps_sources_whose_names_hold_its_separators():
    sources = {
        "a": SourceDefinition("raw.x@y, b=z", branch="audit@2, c", columns={"k": "lower(k)"}),
        "b": SourceDefinition("raw.z"),
    }
    text, columns = "a=raw.x@y, b=z@audit@2, c, b=raw.z@main", '{"a": {"k": "lower(k)"}}'
    opened = version_1("RecomputeKeys(keys=['k'])", text, sources, columns=columns)
    assert opened.definition == fingerprint(RecomputeKeys(["k"]), sources)


def test_version_1_of_a_consumer_that_ignores_deletes_opens_whole_and_is_written_as_version_3():
    opened = version_1(
        "ExternalWrite()", "rows=raw.plays@main ignoring deletes", **{"session time zone": None}
    )
    assert opened.definition == fingerprint(None, {"rows": SourceDefinition("raw.plays", deletes="ignore")})
    assert (opened.sources["rows"].snapshot, opened.layout.partition_by) == (2**63 - 1, ("d",))
    (text,) = opened.summary("owner").values()
    assert (json.loads(text)["version"], cursor.parse("mart.out", "owner", text)) == (3, opened)


def test_version_1_gets_its_sources_as_origins():
    opened = version_1("AppendRows()", "rows=raw.plays@audit")
    assert opened.origins == (cursor.Origin("", "u", "audit", 2**63 - 1, None),)


@pytest.mark.parametrize(("role", "stage_tables"), [(None, ["s.t"]), ("deletes", [])])
def test_a_feed_that_version_2_reset_finds_its_stages_and_computes_its_deletes_if_it_has_none(
    role, stage_tables
):
    stored = {
        "version": 2,
        "target_uuid": "t",
        "base": None,
        "sources": {},
        "definition": {"strategy": "ApplyChanges", "arguments": {"delete_when": "op = 'd'"}},
        "verdict": {"result": "fits", "query": {"code": "3.12:a", "engine": ""}},
        "states": {"s.t": {"uuid": "u", "snapshot": 1, "schema_digest": "d", "role": role}},
    }
    query = cursor.parse("mart.out", "owner", json.dumps(stored)).query
    assert (query.state_tables, query.lacks_own_state) == (stage_tables, role is None)


def test_a_part_that_an_older_cursor_lacks_is_no_change():
    now = fingerprint(AppendRows(), code_version="2")
    assert list(Fingerprint(strategy="AppendRows").differences(now)) == []


def test_the_order_of_keys_is_no_change_but_that_of_latest_by_is():
    before = fingerprint(MergeRows(["a", "b"], latest_by=["x", "y"]))
    assert fingerprint(MergeRows(["B", "a"], latest_by=["x", "y"])) == before
    ((_, text),) = before.differences(fingerprint(MergeRows(["a", "b"], latest_by=["y", "x"])))
    assert text.endswith("and is now MergeRows(keys=['a', 'b'], latest_by=['y', 'x'])")


def test_a_first_code_version_is_a_change():
    before, now = fingerprint(AppendRows()), fingerprint(AppendRows(), code_version="1")
    assert list(before.differences(now)) == [("code_version", "code_version was None, and is now 1")]


@pytest.mark.parametrize("shape", ["derived", None])
def test_a_feed_that_version_2_derived_with_no_stage_computes_its_deletes(shape):
    query = {"code": "3.12:a", "engine": "Spark 4", "shape": shape}
    stored = {
        "version": 2,
        "target_uuid": "t",
        "base": None,
        "sources": {},
        "definition": {"strategy": "ApplyChanges", "arguments": {"delete_when": "op = 'd'"}},
        "verdict": {"result": "cannot fit", "query": query},
        "query": query,
    }
    assert cursor.parse("mart.out", "owner", json.dumps(stored)).query.lacks_own_state == bool(shape)
