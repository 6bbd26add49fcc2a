"""One Spark session and one catalog for all tests; each test gets a namespace of its own."""

import fcntl
import gc
import os
import sys
import uuid

import pytest

os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
os.environ["PYSPARK_PYTHON"] = sys.executable

import dagster as dg

from dagster_ips import IcebergCatalog
from dagster_ips.landing import run as landing_run
from dagster_ips.reasons import BrokenInvariant
from dagster_ips.testing.plugin import ips_lake as ips_lake
from tests.inbox import Inbox
from tests.lake import Lake, restore_settings, session_settings, start_spark
from tests.quick_spark import start_quick_spark


def pytest_collection_finish():
    # Each full garbage collection would otherwise visit all that Dagster, PySpark and the tests import.
    gc.freeze()


@pytest.fixture(scope="session")
def catalog(tmp_path_factory):
    return IcebergCatalog.local(tmp_path_factory.mktemp("warehouse"))


@pytest.fixture(scope="session")
def spark(catalog, request, tmp_path_factory):
    is_integration = any("integration/" in item.nodeid for item in request.session.items)
    is_soak = request.config.option.markexpr == "soak"
    # Two workers that download the same jars at once can each break the other's copy.
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if is_integration:
            session = start_spark(catalog)
        else:
            session = start_quick_spark(catalog, tmp_path_factory.mktemp("classes"), is_long=is_soak)
    yield session
    session.stop()


@pytest.fixture(scope="session")
def shared_instance():
    """Wiping a Dagster instance after each test is much cheaper than creating its tables again."""
    with dg.DagsterInstance.ephemeral() as instance:
        yield instance


@pytest.fixture
def lake(spark, catalog, shared_instance):
    made = Lake(spark, catalog, f"t{uuid.uuid4().hex[:10]}", shared_instance)
    yield made
    made.close()
    shared_instance.wipe()


@pytest.fixture
def ansi(lake):
    with lake.setting("spark.sql.ansi.enabled", "true"):
        yield


@pytest.fixture
def inbox(lake, tmp_path, monkeypatch):
    monkeypatch.setattr(landing_run, "POLL_SECONDS", 0.1)
    monkeypatch.setattr(landing_run, "TAKEOVER_SECONDS", 0.5)
    yield Inbox(lake, tmp_path)
    assert lake.spark.streams.active == []


@pytest.fixture(autouse=True)
def no_broken_invariant(request, monkeypatch):
    """The full refresh that follows a broken invariant gives the right rows, and would hide the fault."""
    broken = []
    monkeypatch.setattr(BrokenInvariant, "__init__", lambda self, what: broken.append(what))
    yield
    assert request.node.get_closest_marker("broken_invariant") or broken == []


@pytest.fixture(autouse=True)
def session_is_restored(request):
    """A setting or a view that is left behind would otherwise fail whichever test meets it next."""
    if "spark" not in request.fixturenames:
        yield
        return
    spark = request.getfixturevalue("spark")
    before = session_settings(spark)
    yield
    spark._jsparkSession.sessionState().catalog().clearTempTables()
    after = session_settings(spark)
    restore_settings(spark, before)
    assert after == before
