"""One Spark session and one catalog for all tests; each test gets a namespace of its own."""

import fcntl
import os
import sys
import uuid

import pytest

os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
os.environ["PYSPARK_PYTHON"] = sys.executable

from dagster_ips import IcebergCatalog
from dagster_ips.batch import declared
from dagster_ips.landing import run as landing_run
from dagster_ips.reasons import BrokenInvariant
from dagster_ips.testing.plugin import ips_lake as ips_lake
from tests.inbox import Inbox
from tests.lake import Lake, start_spark


@pytest.fixture(scope="session")
def catalog(tmp_path_factory):
    return IcebergCatalog.local(tmp_path_factory.mktemp("warehouse"))


@pytest.fixture(scope="session")
def spark(catalog, pytestconfig):
    # An hour is long enough for the optimizing compiler to pay.
    is_long = pytestconfig.option.markexpr == "soak"
    settings = {"spark.driver.extraJavaOptions": "-XX:+UseSerialGC"} if is_long else {}
    # Two workers that download the same jars at once can each break the other's copy.
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        session = start_spark(catalog, **settings)
    if is_long:
        # Iceberg serializes Hadoop's thousand default settings for each scan, and needs none of them.
        session.sparkContext._jsc.hadoopConfiguration().clear()
    yield session
    session.stop()


@pytest.fixture
def lake(spark, catalog):
    made = Lake(spark, catalog, f"t{uuid.uuid4().hex[:10]}")
    yield made
    made.close()


@pytest.fixture
def inbox(lake, tmp_path, monkeypatch):
    monkeypatch.setattr(landing_run, "POLL_SECONDS", 0.1)
    monkeypatch.setattr(landing_run, "TAKEOVER_SECONDS", 0.5)
    yield Inbox(lake, tmp_path)
    assert lake.spark.streams.active == []


@pytest.fixture(autouse=True)
def no_false_alarm(request, monkeypatch):
    """Every declared asset in the tests, the example and the docs must keep its strategy and its keys."""
    alarms, judge = [], declared.judge

    def watch(*arguments, **options):
        found = judge(*arguments, **options)
        if found.verdict.result == "cannot fit" or found.verdict.corrects:
            alarms.append(found.verdict.text)
        return found

    monkeypatch.setattr(declared, "judge", watch)
    yield
    assert request.node.get_closest_marker("misfit") or alarms == []


@pytest.fixture(autouse=True)
def no_broken_invariant(request, monkeypatch):
    """The full refresh that follows a broken invariant gives the right rows, and would hide the fault."""
    broken = []
    monkeypatch.setattr(BrokenInvariant, "__init__", lambda self, what: broken.append(what))
    yield
    assert request.node.get_closest_marker("broken_invariant") or broken == []
