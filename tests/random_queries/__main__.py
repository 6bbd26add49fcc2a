"""A long run of random queries, which goes on after a failure: `python -m tests.random_queries --help`."""

import argparse
import logging
import os
import shutil
import sys
import tempfile
import traceback
from collections import Counter
from itertools import count
from pathlib import Path

from dagster_ips import IcebergCatalog
from tests.quick_spark import start_quick_spark
from tests.random_queries.explore import explore

_QUERIES_PER_HISTORY = 50
_MAX_BROKEN_HISTORIES = 10
_SHORT_RUN = 500
_SPARK_SETTINGS = {
    "spark.master": "local[1]",
    "spark.driver.memory": "3g",
    "spark.cleaner.periodicGC.interval": "3min",
}


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.random_queries", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="SEED/INDEX", help="run these cases alone")
    add("--queries", type=int, default=os.environ.get("SOAK_QUERIES", 3000), help="how many to check")
    add("--seed", type=int, default=os.environ.get("SOAK_SEED", 100), help="of the first history")
    add("--attempts", type=int, default=60, help="the most runs spent on shrinking a case; 0 shrinks none")
    add("--max-shrunk", type=int, default=5, help="the most cases to shrink")
    return parser.parse_args()


def _work(arguments, counts):
    """Each seed, with the indexes of its cases."""
    if arguments.cases:
        chosen = [tuple(map(int, case.split("/"))) for case in arguments.cases]
        for seed in dict.fromkeys(seed for seed, _ in chosen):
            yield seed, [index for each, index in chosen if each == seed]
        return
    for seed in count(arguments.seed):
        left = arguments.queries - counts["checked"]
        if left <= 0 or counts["broken histories"] >= _MAX_BROKEN_HISTORIES:
            return
        yield seed, range(min(left + 2, _QUERIES_PER_HISTORY))


def main(folder, classes):
    arguments, counts = _arguments(), Counter()
    shrinking = {"attempts": arguments.attempts, "max_shrunk": arguments.max_shrunk}
    catalog = IcebergCatalog.local(folder)
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    is_long = not arguments.cases and arguments.queries > _SHORT_RUN
    spark = start_quick_spark(catalog, classes, is_long=is_long, **_SPARK_SETTINGS)
    # PySpark logs the stack of each expression that Spark refuses.
    logging.disable(logging.ERROR)
    for seed, indexes in _work(arguments, counts):
        try:
            for text in explore(spark, catalog, seed, indexes, counts, **shrinking):
                print(f"\n{text}\n", flush=True)
        except Exception:
            counts["broken histories"] += 1
            print(f"Seed {seed} could not be played:\n{traceback.format_exc()[:6000]}")
        print(f"After seed {seed}: {', '.join(f'{n} {what}' for what, n in counts.items())}", flush=True)
        for tables in filter(Path.is_dir, Path(folder).iterdir()):
            shutil.rmtree(tables)
    spark.stop()
    print(f"{counts['findings']} findings in {counts['checked']} queries.")
    return 1 if counts["findings"] or counts["broken histories"] else 0


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory(prefix="random-queries-") as warehouse,
        tempfile.TemporaryDirectory() as classes,
    ):
        sys.exit(main(warehouse, classes))
