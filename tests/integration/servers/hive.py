"""Apache Hive's standalone metastore, over PostgreSQL, with its tables on the local disk."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy.engine import make_url

from tests.integration.servers.install import maven_archive, maven_jars, run
from tests.integration.servers.postgres import PASSWORD, Postgres
from tests.integration.servers.process import HOST, SMALL_JVM, Process, accepts, free_port

# Later ones have dropped a call that Spark's own Hive client makes.
_VERSION = "4.0.0"
_SERVER = f"org.apache.hive:hive-standalone-metastore-server:{_VERSION}"
# What it expects of a Hadoop installation.
_HADOOP = (
    "org.apache.hadoop:hadoop-client-api:3.4.2",
    "org.apache.hadoop:hadoop-client-runtime:3.4.2",
    "org.apache.hadoop:hadoop-hdfs:3.4.2",
    "com.google.code.gson:gson:2.10.1",
    "commons-collections:commons-collections:3.2.2",
    "commons-io:commons-io:2.11.0",
    "javax.servlet:javax.servlet-api:3.1.0",
    "org.apache.httpcomponents:httpclient:4.5.13",
    "org.slf4j:slf4j-api:1.7.30",
)


@contextmanager
def hive_metastore(folder: Path, postgres: Postgres) -> Iterator[dict[str, str]]:
    """Yields PyIceberg's properties for it. Over Derby, its locks deadlock between two writers."""
    home = maven_archive("hive", f"{_SERVER}:tar.gz:bin")
    jars = [*maven_jars("hadoop", _HADOOP, transitive=False), *sorted(home.glob("lib/*.jar"))]
    java = ["java", *SMALL_JVM, "-Xmx512m", "-cp", os.pathsep.join(map(str, [folder, *jars]))]
    schema = home / f"scripts/metastore/upgrade/postgres/hive-schema-{_VERSION}.postgres.sql"
    url, port = make_url(postgres.uri), free_port()
    database = f"jdbc:postgresql://{HOST}:{url.port}/{url.database}"
    options = "-u", database, "-n", url.username, "-p", PASSWORD, "--silent=true", f"--run={schema}"
    run(*java, "sqlline.SqlLine", "--isolation=TRANSACTION_READ_COMMITTED", *options, cwd=folder)
    settings = {
        "javax.jdo.option.ConnectionURL": database,
        "javax.jdo.option.ConnectionDriverName": "org.postgresql.Driver",
        "javax.jdo.option.ConnectionUserName": url.username,
        "javax.jdo.option.ConnectionPassword": PASSWORD,
        "metastore.thrift.bind.host": HOST,
        "metastore.warehouse.dir": f"file://{folder}/warehouse",
        "metastore.expression.proxy": "org.apache.hadoop.hive.metastore.DefaultPartitionExpressionProxy",
        "metastore.task.threads.always": "org.apache.hadoop.hive.metastore.events.EventCleanerTask",
        "metastore.task.threads.remote": "org.apache.hadoop.hive.metastore.events.EventCleanerTask",
        "metastore.metadata.transformer.class": " ",
        "metastore.disallow.incompatible.col.type.changes": "false",
    }
    entries = (
        f"<property><name>{key}</name><value>{value}</value></property>" for key, value in settings.items()
    )
    (folder / "metastore-site.xml").write_text(f"<configuration>{''.join(entries)}</configuration>")
    with Process(
        [
            *java,
            "org.apache.hadoop.hive.metastore.HiveMetaStore",
            "-p",
            str(port),
        ],
        log=folder / "hive.log",
        ready=lambda: accepts(port),
        stop_signal=signal.SIGKILL,
    ):
        yield {"uri": f"thrift://{HOST}:{port}", "warehouse": f"file://{folder}/warehouse"}
