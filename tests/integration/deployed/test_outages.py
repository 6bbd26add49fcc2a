"""The catalog or the object store is killed in the middle of a run, and started again."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from pyspark.sql import DataFrame

from dagster_ips import AppendRows, Audit
from tests.integration.servers.proxy import Forward, Request, Response


def copy(plays: DataFrame) -> DataFrame:
    return plays


@pytest.mark.parametrize("server", ["rest", "s3"])
def test_a_crash_between_staging_and_publishing_loses_nothing(request, site, server):
    process = request.getfixturevalue(server).process
    site.create_plays()
    asset = site.asset(copy, AppendRows())
    site.run(asset)
    site.insert((6, "ann", 1, 60))
    restarts = []

    with ThreadPoolExecutor(1) as background:

        def crash(staged: DataFrame) -> DataFrame:
            process.stop()
            restarts.append(background.submit(process.start))
            return site.spark.range(0)

        result = site.attempt(site.asset(copy, AppendRows(), audits=[Audit("crash", violations=crash)]))

    assert [restart.result() for restart in restarts] == [None]
    # A run outlasts a short outage. After a longer one, the next run does its work.
    assert site.run(asset) in (["noop"] if result.success else ["noop", "incremental"])
    site.assert_target_equals("SELECT * FROM {plays}")


def test_a_catalog_that_restarts_after_it_commits_and_before_it_answers_repeats_nothing(
    rest, service, site_with
):
    site = site_with()
    site.create_plays()
    asset = site.asset(copy, AppendRows())
    site.run(asset)
    site.insert((6, "ann", 1, 60))
    lost_answers = []

    def restart_on_publish(request: Request, forward: Forward) -> Response:
        response = forward(request)
        moves_main = request.path.endswith("/tables/target") and b'"ref-name":"main"' in request.body
        if moves_main and not lost_answers:
            lost_answers.append(response.status)
            rest.process.stop()
            rest.process.start()
            raise ConnectionResetError
        return response

    service.rules.append(restart_on_publish)
    site.attempt(asset)

    assert lost_answers == [200]
    assert site.run(asset) == "noop"
    site.assert_target_equals("SELECT * FROM {plays}")
