"""The deployment that IPS_DEPLOYMENT names, such as `rest+connect` or `postgres+cluster`."""

import os
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import pytest
from pyspark.sql import SparkSession

from dagster_ips import IcebergCatalog
from tests.integration.deployed.site import Site
from tests.integration.servers.proxy import Proxy, proxy_to
from tests.integration.servers.rest import WAREHOUSE, Rest
from tests.integration.servers.s3 import BUCKET, S3
from tests.integration.servers.spark import SMALL_SESSION, connect_server, standalone_cluster

CATALOG, _, SPARK = os.environ.get("IPS_DEPLOYMENT", "").partition("+")

# A process holds one kind of Spark for life, so each deployment gets a process of its own.
collect_ignore_glob = [] if CATALOG else ["test_*.py"]


@pytest.fixture(scope="session")
def deployed_catalog(request: pytest.FixtureRequest, s3: S3) -> IcebergCatalog:
    if CATALOG.startswith("hive"):
        # The first tells the library, and the second Java.
        locks = {"engine.hive.lock-enabled": "false", "hadoop.iceberg.engine.hive.lock-enabled": "false"}
        properties = {**request.getfixturevalue("hive"), **(locks if CATALOG == "hive-no-locks" else {})}
        return IcebergCatalog(name="lake", properties=properties)
    if CATALOG == "glue":
        where = {**request.getfixturevalue("glue"), "warehouse": f"s3://{BUCKET}/glue"}
    elif CATALOG == "rest":
        where = {"uri": request.getfixturevalue("rest").uri, "warehouse": WAREHOUSE}
    else:
        where = {"uri": request.getfixturevalue("postgres").uri, "warehouse": f"s3://{BUCKET}/postgres"}
    return IcebergCatalog(name="lake", properties={**where, **s3.properties()})


@pytest.fixture(scope="session")
def deployed_spark(
    deployed_catalog: IcebergCatalog, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[SparkSession]:
    os.environ["PYSPARK_PYTHON"] = sys.executable
    folder = tmp_path_factory.mktemp("spark")
    settings = {**SMALL_SESSION, "spark.sql.warehouse.dir": str(folder), **deployed_catalog.spark_config()}
    with ExitStack() as servers:
        if SPARK == "connect":
            builder = SparkSession.builder.remote(servers.enter_context(connect_server(folder, settings)))
        else:
            master = servers.enter_context(standalone_cluster(folder)) if SPARK == "cluster" else "local[2]"
            builder = SparkSession.builder.master(master).config(map=settings)
        session = builder.getOrCreate()
        assert SPARK in ("local", "connect", "cluster") or session.version.startswith(SPARK)
        yield session
        session.stop()


@pytest.fixture
def site(deployed_catalog: IcebergCatalog, deployed_spark: SparkSession) -> Site:
    return Site(deployed_catalog, deployed_spark)


@pytest.fixture
def service(rest: Rest) -> Iterator[Proxy]:
    with proxy_to(rest.port) as proxy:
        yield proxy


@pytest.fixture
def site_with(service: Proxy, s3: S3, deployed_spark: SparkSession) -> Callable[..., Site]:
    """Makes a site that reaches the REST catalog through `service`. A property set to None is left out."""

    def make(changes: dict[str, str | None] | None = None) -> Site:
        given = {"uri": service.uri, "warehouse": WAREHOUSE, **s3.properties(), **(changes or {})}
        properties = {key: value for key, value in given.items() if value is not None}
        catalog = IcebergCatalog(name=f"c{uuid.uuid4().hex[:8]}", properties=properties)
        for key, value in catalog.spark_config().items():
            if key.startswith("spark.sql.catalog."):
                deployed_spark.conf.set(key, value)
        return Site(catalog, deployed_spark)

    return make
