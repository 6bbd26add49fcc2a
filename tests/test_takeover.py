"""A first run over a table that another program has filled."""

import pytest

import dagster_ips as ips
from dagster_ips.errors import DefinitionError, FallbackError
from tests.test_components import append

pytestmark = pytest.mark.breadth


def copy(lake, existing_rows, columns="id"):
    query = f"SELECT {columns} FROM src"
    return ips.sql_asset(
        lake.name("out"), query, sources={"src": lake.source("src")}, existing_rows=existing_rows
    )


def test_replace_rebuilds_the_table(lake):
    append(lake, "src", id=[2])
    append(lake, "out", id=[1])
    lake.run(copy(lake, "replace"))
    assert lake.rows("out") == [(2,)]


def test_rows_that_are_reproduced_are_replaced_whatever_their_load_time(lake):
    append(lake, "src", id=[1, 2])
    lake.sql("CREATE TABLE @out USING iceberg AS SELECT 1L AS id, TIMESTAMP '2020-01-01' AS at")
    lake.run(copy(lake, "replace_if_reproduced", "id, id * 2 AS added, current_timestamp() AS at"))
    assert lake.query("SELECT id, added FROM @out") == [(1, 2), (2, 4)]


@pytest.mark.parametrize(
    ("stored", "loss"),
    [({"id": [2, 2]}, "lacks 1 of its 2 rows"), ({"id": [2], "note": ["x"]}, r"columns \['note'\]")],
)
def test_what_the_sources_lack_is_lost_only_if_the_run_says_so(lake, stored, loss):
    append(lake, "src", id=[2, 3])
    append(lake, "out", **stored)
    asset, before = copy(lake, "replace_if_reproduced"), lake.state("out").metadata_location
    for run in (lake.run, lake.refresh):
        with pytest.raises(FallbackError, match=loss):
            run(asset)
    assert lake.state("out").metadata_location == before
    lake.run(asset, tags={"ips/full_refresh": "true", "ips/discard_history": lake.name("out")})
    assert lake.rows("out") == [(2,), (3,)]


def test_another_assets_table_is_never_replaced(lake):
    append(lake, "src", id=[1])
    lake.run(ips.sql_asset(lake.name("out"), "TABLE src", sources={"src": lake.source("src")}, key="other"))
    with pytest.raises(FallbackError, match="previous_keys"):
        lake.run(copy(lake, "replace"))


def test_a_misspelt_choice_fails_at_load(lake):
    with pytest.raises(DefinitionError, match="existing_rows is 'keep'"):
        copy(lake, "keep")
