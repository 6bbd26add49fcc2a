"""Apache Hive's standalone metastore, over Derby, with its tables on the local disk."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.integration.servers.install import maven_archive, maven_jars, run
from tests.integration.servers.process import HOST, SMALL_JVM, Process, accepts, free_port

# Later ones have dropped a call that Spark's own Hive client makes.
_VERSION = "4.0.0"
_SERVER = f"org.apache.hive:hive-standalone-metastore-server:{_VERSION}"
_HADOOP = ("org.apache.hadoop:hadoop-client-api:3.4.2", "org.apache.hadoop:hadoop-client-runtime:3.4.2")


@contextmanager
def hive_metastore(folder: Path) -> Iterator[dict[str, str]]:
    """Yields PyIceberg's properties for it."""
    home = maven_archive("hive", f"{_SERVER}:tar.gz:bin")
    jars = [*maven_jars("hadoop", _HADOOP, transitive=False), *sorted(home.glob("lib/*.jar"))]
    java = ["java", *SMALL_JVM, "-Xmx512m", "-cp", os.pathsep.join(map(str, [folder, *jars]))]
    scripts = home / "scripts/metastore/upgrade/derby"
    database, port = f"jdbc:derby:{folder / 'metastore'};create=true", free_port()
    schema = scripts / f"hive-schema-{_VERSION}.derby.sql"
    options = "-u", database, "-n", "APP", "-p", "unused", "--silent=true", f"--run={schema}"
    run(*java, "-Dderby.system.durability=test", "sqlline.SqlLine", *options, cwd=folder)
    settings = {
        "javax.jdo.option.ConnectionURL": database,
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
            "-Dderby.system.durability=test",
            "org.apache.hadoop.hive.metastore.HiveMetaStore",
            "-p",
            str(port),
        ],
        log=folder / "hive.log",
        ready=lambda: accepts(port),
        stop_signal=signal.SIGKILL,
    ):
        yield {"uri": f"thrift://{HOST}:{port}", "warehouse": f"file://{folder}/warehouse"}
