"""Run the tests in `deployed/` on each deployment, in a process of its own.

To run them directly: IPS_DEPLOYMENT=postgres+cluster pytest tests/integration/deployed/test_behaviour.py
"""

import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

from tests.integration.servers.install import pyspark_folder

DEPLOYED = Path(__file__).with_name("deployed")
OLDER_SPARKS = {"3.5": "3.5.10", "4.0": "4.0.5"}

# Each deployment takes minutes, so the others are left to the matrix.
EVERY_TIME = ["rest+connect"]
MATRIX = map("+".join, product(["rest", "postgres"], ["local", "connect", "cluster", *OLDER_SPARKS]))
METASTORES = ["hive+local", "hive-no-locks+local", "glue+local"]


def run_on(deployment: str, *arguments: str | Path) -> None:
    environment = {**os.environ, "IPS_DEPLOYMENT": deployment}
    if version := OLDER_SPARKS.get(deployment.partition("+")[2]):
        environment["PYTHONPATH"] = str(pyspark_folder(version))
    # A session that this process started would otherwise lend its Spark to the child.
    for name in ("SPARK_HOME", "SPARK_CONNECT_MODE_ENABLED", "SPARK_REMOTE"):
        environment.pop(name, None)
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--durations=5", *arguments]
    assert subprocess.call(command, env=environment) == 0, f"Tests failed on {deployment}: see their output."


@pytest.mark.parametrize(
    "deployment",
    [
        pytest.param(each, marks=() if each in EVERY_TIME else pytest.mark.matrix)
        for each in [*MATRIX, *METASTORES]
    ],
)
def test_the_shared_behaviour_holds(deployment: str) -> None:
    run_on(deployment, DEPLOYED / "test_behaviour.py")


def test_a_declared_and_a_derived_plan_work_on_the_oldest_spark() -> None:
    run_on("postgres+3.5", DEPLOYED / "test_behaviour.py", "-k", "MergeRows or star or clock")


@pytest.mark.matrix
@pytest.mark.parametrize("deployment", METASTORES)
def test_a_second_writer_loses_nothing(deployment: str) -> None:
    run_on(deployment, DEPLOYED / "test_second_writer.py")


def test_restrictions_outages_secrets_and_request_counts_on_a_rest_catalog() -> None:
    topics = ("restricted_catalogs", "unreliable_catalogs", "secrets", "requests", "outages")
    run_on("rest+local", *(DEPLOYED / f"test_{topic}.py" for topic in topics))


@pytest.mark.matrix
def test_the_example_runs_unchanged_on_kafka_a_cluster_a_rest_catalog_and_s3() -> None:
    run_on("rest+cluster", DEPLOYED / "example.py")
