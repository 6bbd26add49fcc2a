"""Count the requests to the catalog and the object store, which are slow one by one. `-s` prints them."""

from collections import Counter
from collections.abc import Iterator

import pytest
from pyspark.sql import DataFrame

from dagster_ips import AppendRows
from tests.integration.servers.proxy import Proxy, proxy_to


@pytest.fixture
def store(s3) -> Iterator[Proxy]:
    with proxy_to(s3.port) as proxy:
        yield proxy


def take_counts(title: str, service: Proxy, store: Proxy) -> Counter[str]:
    counts: Counter[str] = Counter()
    for name, proxy in (("catalog", service), ("store", store)):
        counts.update(f"{'python' if r.is_from_python else 'spark'} to {name}" for r in proxy.requests)
        proxy.requests.clear()
    print(f"\n{title}: {dict(sorted(counts.items()))}")
    return counts


def copy(plays: DataFrame) -> DataFrame:
    return plays


def test_requests_follow_the_change_and_not_the_history(service, store, site_with):
    site = site_with({"s3.endpoint": store.uri})
    site.create_plays()
    asset = site.asset(copy, AppendRows())
    site.run(asset)

    def batch(title: str, play_id: int) -> Counter[str]:
        site.insert((play_id, "ann", 1, 60))
        service.requests.clear()
        store.requests.clear()
        assert site.run(asset) == "incremental"
        return take_counts(title, service, store)

    first = batch("First batch", 10)
    for play_id in range(11, 17):
        site.insert((play_id, "bob", 2, 60))
    site.run(asset)
    later = batch("One commit, 7 commits later", 30)
    site.assert_target_equals("SELECT * FROM {plays}")

    assert later["python to store"] <= first["python to store"] <= 40
    assert later["python to catalog"] <= first["python to catalog"] <= 25

    site.tick(asset)
    service.requests.clear()
    store.requests.clear()
    assert not site.tick(asset).run_requests
    # The service's configuration, the source and the target.
    assert take_counts("Idle tick", service, store) == {"python to catalog": 3}
    assert site.run(asset) == "noop"
    assert take_counts("Run with nothing pending", service, store).keys() == {"python to catalog"}
