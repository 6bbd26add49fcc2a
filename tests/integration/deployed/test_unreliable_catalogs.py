"""Runs on REST services that throttle, stop answering, or let tokens and keys expire."""

import threading
import time

from pyspark.sql import DataFrame

from dagster_ips import Audit, IPSError
from tests.integration.deployed import restrictions
from tests.integration.deployed.test_restricted_catalogs import NO_KEYS, by_name
from tests.integration.servers.proxy import Forward, Request, Response, proxy_to
from tests.integration.servers.s3 import ACCESS_KEY


def test_each_kind_of_request_is_sent_again_after_a_429(service, site_with):
    throttled = set()

    def throttle_once(request: Request, forward: Forward) -> Response:
        kind = request.method, request.path.rpartition("/")[2].partition("?")[0].rstrip("0123456789abcdef")
        if request.is_from_python and kind not in throttled and "config" not in request.path:
            throttled.add(kind)
            return restrictions.refusal(429, "Slow down")
        return forward(request)

    site = site_with()
    site.create_plays()
    service.rules.append(throttle_once)
    site.run(site.asset(by_name))
    site.insert((6, "ann", 1, 60))
    assert site.run(site.asset(by_name)) == "incremental"

    service.rules.clear()
    site.assert_target_equals()
    assert {("POST", "register"), ("POST", "target"), ("POST", "plays")} < throttled
    # A 429 taken for a missing endpoint would have had the table created by a commit.
    assert not any(b"assert-create" in request.body for request in service.requests)


def test_a_tick_gives_up_on_a_service_that_never_answers_after_one_table(service, site_with):
    site = site_with({"rest.client.socket-timeout-ms": "1500"})
    site.create_plays()
    service.requests.clear()
    is_over = threading.Event()

    def hang(request: Request, forward: Forward) -> Response:
        is_over.wait(120)
        raise ConnectionResetError

    service.rules.append(hang)
    try:
        told = site.tick(site.asset()).skip_message
    except IPSError as error:
        told = str(error)
    is_over.set()

    assert "did not answer in time" in told and "rest.client.socket-timeout-ms" in told
    assert len(service.requests) == 1


def test_tokens_and_keys_that_expire_in_the_middle_of_a_batch_are_renewed(service, site_with, s3):
    life, keys = 4, [ACCESS_KEY]
    service.rules += [
        restrictions.short_tokens(life),
        restrictions.assigned_locations(lambda name: f"s3://rest-only/{name}"),
        restrictions.vended_credentials(lambda location: keys[-1], life),
    ]

    def refuse_old_keys(request: Request, forward: Forward) -> Response:
        is_current = f"Credential={keys[-1]}/" in request.headers["authorization"]
        return forward(request) if is_current else Response(403, b"", {})

    def outlast(staged: DataFrame) -> DataFrame:
        keys.append("rest-only")
        time.sleep(life + 1)
        return site.spark.range(0)

    with proxy_to(s3.port) as store:
        login = {"credential": "dagster:dummy", "oauth2-server-uri": f"{service.uri}/token"}
        site = site_with({**NO_KEYS, **login, "s3.endpoint": store.uri})
        site.create_plays()
        site.run(site.asset(by_name))
        site.insert((6, "ann", 1, 60))
        store.rules.append(refuse_old_keys)

        assert site.run(site.asset(by_name, audits=[Audit("slow", violations=outlast)])) == "incremental"

        site.assert_target_equals()
        assert [entry.user_message for entry in site.logs() if "clean" in entry.user_message] == []
        assert [file for file in s3.files("s3://rest-only") if f"{site.namespace}_target_plays" in file] == []


def test_a_lingering_run_asks_a_service_once_a_second(service, site_with):
    site = site_with()
    site.create_plays()
    site.run(site.asset())

    def loads(linger_seconds: int) -> int:
        service.requests.clear()
        site.run(site.asset(linger_seconds=linger_seconds))
        return sum(request.path.endswith("/tables/plays") for request in service.requests)

    assert 2 <= loads(2) - loads(0) <= 5
