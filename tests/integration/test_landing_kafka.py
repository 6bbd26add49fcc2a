"""A real Kafka topic, landed by a process that is killed at the worst moment, and then over Spark Connect."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from pyiceberg.exceptions import NoSuchTableError

from dagster_ips.landing.epochs import EPOCH
from tests.integration.kafka_lander import NAMESPACE, catalog_in
from tests.integration.servers.process import Process
from tests.integration.servers.spark import connect_server

ROOT = Path(__file__).parents[2]


@pytest.mark.matrix
def test_a_topic_lands_exactly_once_across_a_kill_between_the_two_commits(kafka, tmp_path):
    catalog = catalog_in(tmp_path)
    tables = catalog.load()
    command = [sys.executable, "-m", "tests.integration.kafka_lander", tmp_path, kafka.bootstrap_servers]

    def ids():
        return sorted(tables.load_table(f"{NAMESPACE}.raw").scan().to_arrow()["id"].to_pylist())

    def has_second_batch():
        try:
            return any(s.summary[EPOCH] == "1" for s in tables.load_table(f"{NAMESPACE}.raw").snapshots())
        except NoSuchTableError:
            return False

    with Process(
        command,
        log=tmp_path / "killed.log",
        ready=has_second_batch,
        environment={"PYTHONPATH": str(ROOT)},
        stop_signal=signal.SIGKILL,
    ):
        landed = len(ids())
    pipe = tmp_path / "checkpoint/commits/1"
    assert landed > 100
    assert pipe.is_fifo()
    pipe.unlink()

    with connect_server(tmp_path / "connect", catalog.spark_config()) as remote:
        resumed = subprocess.run([*command, remote], cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert resumed.returncode == 0, resumed.stderr[-4000:]
    print(resumed.stdout)
    assert int(resumed.stdout.split()[-1]) == 300 - landed
    assert ids() == list(range(310))
