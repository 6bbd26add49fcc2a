"""A process that runs one batch, and is killed at a step or waits there for its rival."""

import os
import signal
import sys
import time
from pathlib import Path

from dagster_ips import IcebergCatalog, MergeRows
from tests import faults
from tests.lake import Lake, start_spark


def latest(lake):
    return lake.asset("out", MergeRows(["id"], latest_by="v"), lambda rows: rows, {"rows": "src"})


def meet(folder):
    (folder / str(os.getpid())).touch()
    deadline = time.monotonic() + 500
    while len(list(folder.iterdir())) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)


if __name__ == "__main__":
    warehouse, namespace, what, where = sys.argv[1:]
    catalog = IcebergCatalog.local(warehouse)
    lake = Lake(start_spark(catalog), catalog, namespace)
    if what == "kill":
        fault = faults.at(where, lambda: os.kill(os.getpid(), signal.SIGKILL))
    else:
        fault = faults.at("pinned", lambda: meet(Path(where)))
    with fault:
        print(lake.run(latest(lake))["mode"])
