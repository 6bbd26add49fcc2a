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


def test_the_maintenance_example_has_a_step_for_each_table():
    (script,) = examples("operations.md")
    names = {}
    exec(script, names)
    assert len(names["weekly"].job.nodes) == 2


@pytest.mark.parametrize("page", [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")], ids=lambda p: p.name)
def test_links_lead_to_files_and_headings(page):
    def anchors(file):
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / path if path else page
        assert file.exists() and (not anchor or anchor in anchors(file)), f"{path}#{anchor}"
