"""Real processes, killed at each step of a batch or racing each other."""

import hashlib
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests import faults
from tests.integration.victim import latest

ROOT = Path(__file__).parents[2]


def start(lake, *arguments):
    folder = lake.catalog.properties["warehouse"].removeprefix("file://")
    command = [sys.executable, "-m", "tests.integration.victim", folder, lake.namespace, *arguments]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


# Each takes a JVM. The unit tests crash a run at all of the steps.
EVERY_TIME = ("rows removed", "published")


def prepare(lake):
    lake.create("src", "id int, v int")
    lake.insert("src", "(1, 1), (2, 1)")
    lake.run(latest(lake))
    lake.insert("src", "(1, 2), (3, 1)")
    return {file: hashlib.sha256(file.read_bytes()).digest() for file in lake.data_files("src")}


OLD, NEW = [(1, 1), (2, 1)], [(1, 2), (2, 1), (3, 1)]


@pytest.mark.parametrize(
    "step",
    [pytest.param(step, marks=() if step in EVERY_TIME else pytest.mark.matrix) for step in faults.STEPS],
)
def test_a_run_killed_at_any_step_shows_no_half_batch_and_the_next_is_right(lake, step):
    checksums = prepare(lake)
    victim = start(lake, "kill", step)
    output = victim.communicate(timeout=600)[0]
    assert victim.returncode == -signal.SIGKILL, output
    is_published = step == "published"
    assert lake.rows("out") == (NEW if is_published else OLD)

    lake.insert("src", "(4, 1)")
    run = lake.run(latest(lake))
    assert (run["mode"], run["rows_written"]) == ("incremental", 1 if is_published else 3)
    assert lake.rows("out") == [*NEW, (4, 1)]
    assert list(lake.state("out").refs) == ["main"]
    # The pins of the last two cursors, and that of a batch which was pinned and never published.
    assert len(lake.state("src").refs) == (4 if step == "pinned" else 3)
    assert {file: hashlib.sha256(file.read_bytes()).digest() for file in checksums} == checksums


def test_two_processes_that_stage_the_same_batch_publish_it_once(lake, tmp_path):
    prepare(lake)
    racers = [start(lake, "meet", str(tmp_path)) for _ in range(2)]
    outputs = [racer.communicate(timeout=600)[0] for racer in racers]
    assert sorted(output.split()[-1] for output in outputs) == ["incremental", "noop"], outputs
    assert lake.rows("out") == NEW
