"""An Iceberg REST catalog: Iceberg's own servlet, over SQLite, with its tables on S3."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dagster_ips.spark.config.settings import ICEBERG_VERSION
from tests.integration.servers.install import maven_jars
from tests.integration.servers.process import HOST, SMALL_JVM, Process, free_port, http_get
from tests.integration.servers.s3 import ACCESS_KEY, BUCKET, S3, SECRET_KEY

WAREHOUSE = f"s3://{BUCKET}/rest"

_SERVICE = (
    f"org.apache.iceberg:iceberg-core:{ICEBERG_VERSION}",
    f"org.apache.iceberg:iceberg-core:{ICEBERG_VERSION}:tests",
    f"org.apache.iceberg:iceberg-aws:{ICEBERG_VERSION}",
    f"org.apache.iceberg:iceberg-aws-bundle:{ICEBERG_VERSION}",
    "org.apache.hadoop:hadoop-client-api:3.4.2",
    "org.apache.hadoop:hadoop-client-runtime:3.4.2",
    "org.eclipse.jetty.ee10:jetty-ee10-servlet:12.1.15",
    "org.slf4j:slf4j-simple:2.0.17",
    "org.xerial:sqlite-jdbc:3.54.1.0",
)


@dataclass(frozen=True)
class Rest:
    port: int
    process: Process

    @property
    def uri(self) -> str:
        return f"http://{HOST}:{self.port}"


@contextmanager
def rest_catalog(folder: Path, s3: S3) -> Iterator[Rest]:
    folder.mkdir(parents=True, exist_ok=True)
    settings = {
        "uri": f"jdbc:sqlite:{folder / 'catalog.db'}",
        "jdbc.schema-version": "V1",
        # As managed services do, it then refuses a table whose namespace was never made.
        "jdbc.strict-mode": "true",
        "clients": "1",
        "warehouse": WAREHOUSE,
        "io-impl": "org.apache.iceberg.aws.s3.S3FileIO",
        "client.region": "us-east-1",
        "s3.endpoint": s3.endpoint,
        "s3.path-style-access": "true",
        "s3.access-key-id": ACCESS_KEY,
        "s3.secret-access-key": SECRET_KEY,
    }
    config = folder / "catalog.properties"
    config.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    port = free_port()
    classpath = os.pathsep.join(map(str, maven_jars("rest", _SERVICE)))
    source = Path(__file__).with_name("CatalogService.java")
    with Process(
        ["java", *SMALL_JVM, "-Xmx512m", "-cp", classpath, source, str(port), config],
        log=folder / "rest.log",
        ready=lambda: http_get(f"http://{HOST}:{port}/v1/config"),
        stop_signal=signal.SIGKILL,
    ) as process:
        yield Rest(port, process)
