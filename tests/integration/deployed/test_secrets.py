"""Secrets given by EnvVar reach the services that need them, and nothing that people read."""

import traceback

import dagster as dg
import pytest
from pyspark.sql import DataFrame

from dagster_ips import Audit, IPSError
from tests.integration.deployed import restrictions
from tests.integration.deployed.site import Site
from tests.integration.deployed.test_restricted_catalogs import by_name
from tests.integration.servers.proxy import Forward, Request, Response
from tests.integration.servers.s3 import SECRET_KEY

CLIENT_SECRET = "oauth-secret-of-the-tests"
TOKEN = "bearer-token-of-the-tests"


def everything_shown(site: Site, capfd: pytest.CaptureFixture[str]) -> str:
    """Events, logs, runs, what the UI shows of each job, the console, and the tables' metadata."""
    runs = site.instance.get_runs()
    snapshots = [site.instance.get_job_snapshot(run.job_snapshot_id) for run in runs]
    tables = [site.catalog.load().load_table(name).metadata for name in (site.source, site.target)]
    return "\n".join(
        [
            *map(dg.serialize_value, [*site.logs(), *runs, *snapshots]),
            *(metadata.model_dump_json() for metadata in tables),
            *capfd.readouterr(),
        ]
    )


@pytest.mark.parametrize("login", ["token", "credential"])
def test_secrets_show_nowhere_even_when_the_service_repeats_them(
    service, site_with, monkeypatch, capfd, login
):
    secret = {"token": TOKEN, "credential": CLIENT_SECRET}[login]
    monkeypatch.setenv("LAKE_LOGIN", secret if login == "token" else f"dagster:{secret}")
    monkeypatch.setenv("LAKE_S3_SECRET", SECRET_KEY)
    service.rules.append(restrictions.oauth(CLIENT_SECRET, TOKEN))
    site = site_with(
        {
            login: dg.EnvVar("LAKE_LOGIN"),
            "oauth2-server-uri": f"{service.uri}/token",
            "s3.secret-access-key": dg.EnvVar("LAKE_S3_SECRET"),
        }
    )
    site.create_plays()
    icdc_tables = []

    def note_icdc_tables(staged: DataFrame) -> DataFrame:
        catalog = site.catalog.load()
        if catalog.namespace_exists(site.icdc_namespace):
            icdc_tables.extend(
                catalog.load_table(name).metadata for name in catalog.list_tables(site.icdc_namespace)
            )
        return staged.limit(0)

    asset = site.asset(by_name, audits=[Audit("note", violations=note_icdc_tables)])
    site.run(asset)
    site.insert((6, "ann", 1, 60))
    (request,) = site.tick(asset).run_requests
    assert site.run(asset, run_config=request.run_config, tags=request.tags) == "incremental"
    site.insert((7, "ann", 1, 70))

    errors = []
    for refused_client_is_python in (True, False):

        def repeat(request: Request, forward: Forward, python: bool = refused_client_is_python) -> Response:
            if request.is_from_python == python and "/tables/" in request.path:
                return restrictions.refusal(403, f"Refused {secret} and {SECRET_KEY}")
            return forward(request)

        service.rules.append(repeat)
        errors.append(site.failure(asset))
        errors.append(repr(site.diagnose(asset)))
        if refused_client_is_python:
            try:
                errors.append(repr(site.tick(asset)))
            except IPSError:
                errors.append(traceback.format_exc())
        service.rules.pop()

    assert all("Refused" in error for error in errors)
    assert icdc_tables
    shown = "\n".join([everything_shown(site, capfd), *errors, *(t.model_dump_json() for t in icdc_tables)])
    assert [line[:300] for line in shown.splitlines() if secret in line or SECRET_KEY in line] == []
