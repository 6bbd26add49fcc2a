"""How often joins scan their sources. A chain in which several sides change is run once, for its keys."""

import pytest

from dagster_ips.query.replay.evaluation import Evaluation
from tests.breadth import split
from tests.derived import Derived
from tests.lake import AS_IF_LARGE, MERGE_ON_READ, ordered

TABLES = {
    "facts": (
        "id string, c string, p long, n long",
        "concat('f', id), concat('c', id % 50), id % 7, id",
        200,
    ),
    "customer": ("c string, r long, name string", "concat('c', id), id % 25, 'a'", 48),
    "region": ("r long, area string", "id, 'x'", 24),
    "product": ("p long, price long", "id, 1", 7),
    "shipment": ("id string, fee long", "concat('f', id), 1", 200),
    "payment": ("id string, paid long", "concat('f', id % 150), id", 300),
}
JOINS = (
    "{facts} LEFT JOIN {customer} USING (c) LEFT JOIN {region} USING (r) JOIN {product} USING (p) "
    "LEFT JOIN {shipment} USING (id) "
    "LEFT JOIN (SELECT id, sum(paid) AS paid FROM {payment} GROUP BY id) USING (id)"
)
# Each batch, and how many facts it reaches.
BATCHES = [
    (
        [
            "INSERT INTO @facts VALUES ('new', 'c1', 1, 0), ('f1', NULL, 1, 0), (NULL, 'c2', 2, 0)",
            "UPDATE @customer SET name = 'b' WHERE c = 'c3'",
            "DELETE FROM @shipment WHERE id = 'f10'",
            "INSERT INTO @payment VALUES ('f160', 5)",
        ],
        10,
    ),
    (
        [
            "DELETE FROM @facts WHERE id = 'f20'",
            "UPDATE @region SET area = 'y' WHERE r = 5",
            "UPDATE @customer SET r = 6 WHERE c = 'c30'",
            "INSERT INTO @customer VALUES ('c49', 24, 'late'), ('c2', 1, 'twin')",
        ],
        22,
    ),
]


@pytest.mark.parametrize(
    ("columns", "tuning"),
    split([("*", {"max_compared_rows": 0}), ("*", AS_IF_LARGE), ("n, area, name, fee, paid", {})]),
)
def test_only_the_affected_rows_are_written_and_no_source_is_scanned_for_each_side(lake, columns, tuning):
    lake.tune(**tuning)
    for name, (fields, values, rows) in TABLES.items():
        lake.create(name, fields, properties=MERGE_ON_READ)
        lake.sql(f"INSERT INTO @{name} SELECT {values} FROM range({rows})")
    derived = Derived(lake, f"SELECT {columns} FROM {JOINS}", list(TABLES))
    derived.run("full")
    for statements, reached in BATCHES:
        derived.apply(statements)
        run = derived.run()
        assert 0 < run["rows_written"] <= reached + 5
        # The key columns, the affected rows, and at most the file that has a new delete.
        assert run["facts/share_read"] <= 3.1 and run["shipment/share_read"] <= 2.1


@pytest.mark.breadth
def test_a_large_table_is_scanned_once_for_its_old_and_its_new_matches(lake):
    lake.tune(small_table_rows=0, large_target_rows=0)
    for name in ("facts", "shipment"):
        fields, values, rows = TABLES[name]
        lake.create(name, fields)
        lake.sql(f"INSERT INTO @{name} SELECT {values} FROM range({rows})")
    query = "SELECT p, sum(fee * n) AS fee, count(*) AS n FROM {facts} JOIN {shipment} USING (id) GROUP BY p"
    derived = Derived(lake, query, ["facts", "shipment"])
    derived.run("full")
    lake.sql("UPDATE @facts SET n = n + 1 WHERE id = 'f5'")
    lake.insert("shipment", "('f5', 7)")
    assert derived.run()["shipment/rows_read"] == 1 + 201


@pytest.mark.parametrize(
    ("join", "facts_change", "tuning"),
    split(
        [
            ("SEMI JOIN", True, {}),
            ("ANTI JOIN", True, {}),
            ("LEFT JOIN", True, {}),
            ("LEFT JOIN", False, AS_IF_LARGE),
        ]
    ),
)
def test_the_side_that_decides_a_match_is_scanned_once(lake, join, facts_change, tuning):
    lake.tune(small_table_rows=0, **{"large_target_rows": 0, **tuning})
    for name in ("facts", "shipment"):
        fields, values, rows = TABLES[name]
        lake.create(name, fields)
        lake.sql(f"INSERT INTO @{name} SELECT {values} FROM range(0, {rows}, 1, 1) WHERE id != 8")
    lake.insert("facts", "('f8', 'c8', 1, 8), ('f9', 'twin', 2, 9), (NULL, NULL, 3, 1)")
    query = f"SELECT p, sum(n) s, count(*) n FROM {{facts}} {join} {{shipment}} USING (id) GROUP BY p"
    derived = Derived(lake, query, ["facts", "shipment"])
    derived.run("full")
    if facts_change:
        lake.sql("UPDATE @facts SET n = n + 1 WHERE id IN ('f5', 'f8') OR id IS NULL")
    lake.insert("shipment", "('f8', 7), ('f9', 7), (NULL, 7)")
    assert derived.run()["shipment/rows_read"] == 3 + 202


@pytest.mark.breadth
def test_a_key_that_many_outer_rows_share_is_looked_up_once(lake, monkeypatch):
    lake.tune(small_table_rows=0, large_target_rows=0)
    lake.create("a", "id long, k long", properties=MERGE_ON_READ)
    lake.create("b", "k long")
    lake.sql("INSERT INTO @a SELECT id, if(id < 500, -1, id) FROM range(1000)")
    lake.sql("INSERT INTO @b SELECT id FROM range(500, 1000)")
    derived = Derived(lake, "SELECT sum(id) AS s FROM {a} SEMI JOIN {b} USING (k)", ["a", "b"])
    derived.run("full")
    lake.sql("UPDATE @a SET id = 0 WHERE id = 700")
    lake.insert("b", "(-1)")
    sizes, profile = [], Evaluation.profile
    monkeypatch.setattr(
        Evaluation, "profile", lambda self, keys: sizes.append(keys.count()) or profile(self, keys)
    )
    derived.run()
    assert 0 < max(sizes) <= 3


@pytest.mark.parametrize(
    "drawn",
    split(
        [
            "SELECT id, rand() < p AS picked FROM {a}",
            "SELECT id, rand() < p AS picked FROM (SELECT id, max(p) AS p FROM {a} GROUP BY id)",
            "SELECT id, picked FROM (SELECT *, count(*) OVER (PARTITION BY id) AS n FROM "
            "(SELECT id, rand() < p AS picked FROM {a})) WHERE n = 1",
        ]
    ),
)
def test_a_removed_row_with_a_random_value_does_not_cancel_an_added_row(lake, drawn):
    lake.create("a", "id long, p double")
    lake.create("b", "id long")
    lake.sql("INSERT INTO @a SELECT id, 0.5 FROM range(50)")
    lake.insert("b", "(100)")
    joins = "ANTI JOIN {b} y ON x.id = y.id + 200 ANTI JOIN {b} z ON x.id = z.id"
    derived = Derived(lake, f"SELECT * FROM ({drawn}) x {joins}", ["a", "b"])
    lake.run(derived.asset)
    lake.sql("UPDATE @a SET p = 1")
    lake.insert("b", "(1000)")
    derived.run()
    assert derived.stored == ordered((number, True) for number in range(50))
