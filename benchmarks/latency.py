"""Time from a commit to a source until the commit that shows it in a target."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median, quantiles
from urllib.parse import urlparse

import dagster as dg
import pyarrow as pa
from pyspark.sql import DataFrame, functions as F

from benchmarks.report import Table, progress
from benchmarks.site import Site
from dagster_ips import AppendRows, IcebergCatalog, iceberg_source, incremental_asset
from dagster_ips.iceberg.lake import Lake
from dagster_ips.iceberg.table import TableState, read_metadata

ROWS_PER_COMMIT = 1000
_RETRY_TIMEOUT_SECONDS = 300
_LINGER_SECONDS = 10


def step(rows: DataFrame) -> DataFrame:
    return rows.withColumn("hops", F.col("hops") + 1)


def _published_ms(table: TableState) -> int:
    """When the first metadata file with today's head was written. A staged snapshot itself is older."""
    moment = Path(urlparse(table.metadata_location).path).stat().st_mtime_ns
    for entry in reversed(table.metadata.get("metadata-log") or ()):
        if read_metadata(table.io, entry["metadata-file"]).get("current-snapshot-id") != table.head:
            break
        moment = Path(urlparse(entry["metadata-file"]).path).stat().st_mtime_ns
    return moment // 1_000_000


class Chain:
    """A source and some stages after it, in a namespace of their own."""

    def __init__(self, catalog: IcebergCatalog, namespace: str, stages: int) -> None:
        self.tables = [f"{namespace}.stage_{number}" for number in range(stages + 1)]
        self._lake, self.rows_sent = Lake(catalog.name, catalog.load), 0

    def assets(self, linger_seconds: float = 0) -> list[dg.AssetsDefinition]:
        return [
            incremental_asset(
                target,
                sources={"rows": iceberg_source(source)},
                strategy=AppendRows(),
                linger_seconds=linger_seconds,
            )(step)
            for source, target in zip(self.tables, self.tables[1:], strict=False)
        ]

    def create_tables(self) -> None:
        self._lake.ensure_namespace(self.tables[0])
        for table in self.tables:
            self._lake.catalog.create_table(table, pa.schema({"id": pa.int64(), "hops": pa.int64()}))

    def send(self) -> int:
        """Returns the time of the commit."""
        rows = pa.table(
            {"id": range(self.rows_sent, self.rows_sent + ROWS_PER_COMMIT), "hops": [0] * ROWS_PER_COMMIT}
        )
        self._lake.ensure_namespace(self.tables[0])
        table = self._lake.catalog.create_table_if_not_exists(self.tables[0], rows.schema)
        table.append(rows)
        self.rows_sent += ROWS_PER_COMMIT
        return _published_ms(self._lake.load(self.tables[0]))

    def trip(self, poll_seconds: float = 0.1) -> float:
        """Send one commit, and wait until the last table's `main` has all its rows."""
        sent = self.send()
        return (self.arrival(poll_seconds=poll_seconds) - sent) / 1000

    def arrival(self, stage: int = -1, poll_seconds: float = 0.1) -> int:
        """The time of the commit that brought the last rows, however late a poll sees it."""
        deadline = time.monotonic() + _RETRY_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            table = self._lake.find(self.tables[stage])
            if table and table.total(table.head, "total-records") == self.rows_sent:
                return _published_ms(table)
            time.sleep(poll_seconds)
        raise TimeoutError(f"{self.tables[stage]} did not get exactly {self.rows_sent} rows.")


@contextmanager
def _streaming(site: Site, chain: Chain) -> Iterator[None]:
    with ExitStack() as queries:
        for source, target in zip(chain.tables, chain.tables[1:], strict=False):
            site.spark.sql(f"CREATE TABLE IF NOT EXISTS {target} (id bigint, hops bigint) USING iceberg")
            writer = step(site.spark.readStream.table(source)).writeStream
            query = writer.option("checkpointLocation", str(site.folder / target)).toTable(
                f"{site.catalog.name}.{target}"
            )
            queries.callback(query.stop)
        yield


@contextmanager
def _lingering(site: Site, chain: Chain) -> Iterator[None]:
    for asset in chain.assets():
        site.run(asset, None)
    with ThreadPoolExecutor() as pool:
        # An instance in memory cannot be shared between threads.
        sites = [replace(site, instance=dg.DagsterInstance.ephemeral()) for _ in chain.tables[1:]]
        assets = chain.assets(_LINGER_SECONDS)
        runs = [pool.submit(own.run, asset, None) for own, asset in zip(sites, assets, strict=True)]
        yield
        for run in runs:
            run.result()


def summary(seconds: Sequence[float]) -> tuple[str, str]:
    return f"{median(seconds):.2f}", f"{quantiles(seconds, n=20, method='inclusive')[-1]:.2f}"


def warm_latency(site: Site, commits: int) -> Iterator[Table]:
    """The two take turns, so that neither has the warmer JVM. The first trips of a turn do not count."""
    contenders: list[Callable[[Site, Chain], AbstractContextManager[None]]] = [_streaming, _lingering]
    rows: list[tuple[str, ...]] = []
    for title, stages, turns in (("", 3, 1), ("One stage", 1, 2), ("Chain of three", 3, 2)):
        chains = [Chain(site.catalog, f"latency_{len(rows)}_{turns}_{i}", stages) for i in range(2)]
        trips: list[list[float]] = [[], []]
        for turn in range(2 * turns):
            i = (0, 1, 1, 0)[turn]
            chains[i].send()
            with contenders[i](site, chains[i]):
                chains[i].arrival()
                trips[i] += [_paced_trip(chains[i]) for _ in range(2 + commits // 2)][2:]
        progress(f"{title or 'warm-up'}: {[summary(each) for each in trips]}")
        if title:
            site.require_equal(*(chain.tables[-1] for chain in chains))
            rows.append(
                (title, f"{median(trips[1]) / median(trips[0]):.2f}", *summary(trips[1]), *summary(trips[0]))
            )
    header = (
        "Seconds",
        "Ratio of medians",
        "`linger_seconds`, median",
        "95th",
        "Structured Streaming, median",
        "95th",
    )
    yield Table(header, rows)


def _paced_trip(chain: Chain) -> float:
    time.sleep(0.3)
    return chain.trip()
