"""The examples in the manual run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.without_java import examples

CHECKOUT = Path(__file__).parents[1]


def test_the_guide_from_a_lookback_job_ends_with_a_verified_table(spark):
    (script,) = examples("from-lookback.md")
    names = {}
    exec(script, names)
    assert names["after"].result == "equal"


def test_the_deployment_examples_translate_for_spark(monkeypatch):
    monkeypatch.setenv("CATALOG_CREDENTIAL", "client:dummy")
    for script in examples("deployment.md"):
        names = {}
        exec(script, names)
        assert names["catalog"].spark_config()["spark.sql.catalog.lake.type"] == "rest"


@pytest.mark.parametrize("page", [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")], ids=lambda p: p.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
