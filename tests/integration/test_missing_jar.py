"""A session without Iceberg's jar needs a JVM of its own."""

import subprocess
import sys

from tests.test_definitions import ONE_RUN


def test_a_missing_jar_gets_one_clear_message(tmp_path):
    script = ONE_RUN.replace(
        "catalog=catalog", "catalog=ips.IcebergCatalog(name='lake', properties=catalog.properties, jars=[])"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    message = done.stderr[done.stderr.rindex("IPSError: ") :]
    assert "out.plays: Spark cannot open catalog 'lake'" in message
    assert "iceberg-spark-runtime" in message and "\tat " not in message
