"""Servers that start when a test first asks for them, and stop when the session ends."""

from collections.abc import Iterator

import pytest

from tests.integration.servers.glue import glue_catalog
from tests.integration.servers.hive import hive_metastore
from tests.integration.servers.kafka import Kafka, kafka_broker
from tests.integration.servers.postgres import Postgres, postgres_server
from tests.integration.servers.process import ENVIRONMENT
from tests.integration.servers.rest import Rest, rest_catalog
from tests.integration.servers.s3 import S3, s3_store


@pytest.fixture(scope="session")
def loopback_only() -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def kafka(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Kafka]:
    with kafka_broker(tmp_path_factory.mktemp("kafka")) as broker:
        yield broker


@pytest.fixture(scope="session")
def s3(tmp_path_factory: pytest.TempPathFactory, loopback_only: None) -> Iterator[S3]:
    with s3_store(tmp_path_factory.mktemp("s3")) as store:
        yield store


@pytest.fixture(scope="session")
def rest(tmp_path_factory: pytest.TempPathFactory, s3: S3) -> Iterator[Rest]:
    with rest_catalog(tmp_path_factory.mktemp("rest"), s3) as catalog:
        yield catalog


@pytest.fixture(scope="session")
def postgres() -> Iterator[Postgres]:
    with postgres_server() as server:
        yield server


@pytest.fixture(scope="session")
def hive(
    tmp_path_factory: pytest.TempPathFactory, postgres: Postgres, loopback_only: None
) -> Iterator[dict[str, str]]:
    with hive_metastore(tmp_path_factory.mktemp("hive"), postgres) as properties:
        yield properties


@pytest.fixture(scope="session")
def glue(tmp_path_factory: pytest.TempPathFactory, loopback_only: None) -> Iterator[dict[str, str]]:
    with glue_catalog(tmp_path_factory.mktemp("glue")) as properties:
        yield properties
