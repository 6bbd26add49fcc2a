"""Capture and the sensor on large metadata. Neither needs a JVM, and each is measured in a new process."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import dagster as dg
import psutil

from benchmarks.report import Table
from benchmarks.site import Site
from benchmarks.synthetic import SCHEMA, append_commits
from dagster_ips import (
    Changes,
    ExternalWrite,
    IcebergCatalog,
    IPSIOManager,
    Source,
    build_ips_sensor,
    changes_between,
    iceberg_source,
    incremental_asset,
)

_COMMITS = 100


def _alone(function: Callable[..., tuple[float, int]], *arguments: Any) -> tuple[float, int, str]:
    """Seconds, what the function counted, and the process's peak memory in MB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_memory, function, *arguments).result()


def _with_memory(function: Callable[..., tuple[float, int]], *arguments: Any) -> tuple[float, int, str]:
    result = function(*arguments)
    # Not getrusage, whose peak starts at that of the parent.
    lines = Path("/proc/self/status").read_text().splitlines() if psutil.LINUX else []
    peaks = [f"{int(line.split()[1]) / 1024:,.0f}" for line in lines if line.startswith("VmHWM")]
    return *result, peaks[0] if peaks else "?"


def _capture(warehouse: Path, table: str, end: int) -> tuple[float, int]:
    catalog, start = IcebergCatalog.local(warehouse), time.perf_counter()
    with changes_between(catalog, table, from_snapshot=1, to_snapshot=end) as changes:
        name = changes.table.partition(".")[2]
        seconds, icdc = time.perf_counter() - start, catalog.load().load_table(name)
        return seconds, sum(m.added_files_count or 0 for m in icdc.snapshots()[0].manifests(icdc.io))


def _plan_files(warehouse: Path, table: str, end: int) -> tuple[float, int]:
    catalog, start = IcebergCatalog.local(warehouse), time.perf_counter()
    scan = (
        catalog.load()
        .load_table(table)
        .incremental_append_scan(from_snapshot_id_exclusive=1, to_snapshot_id_inclusive=end)
    )
    files = len(list(scan.plan_files()))
    return time.perf_counter() - start, files


def capture_cost(site: Site, files: int) -> Iterator[Table]:
    tables, rows = site.catalog.load(), []
    tables.create_namespace_if_not_exists("scale")
    for count in (files // 10, files):
        name, commits = f"scale.files_{count}", _COMMITS * count // files
        tables.create_table(name, SCHEMA)
        append_commits(tables, name, 1 + commits, count // commits)
        (ours, found, memory), (theirs, planned, their_memory) = (
            _alone(function, site.warehouse, name, 1 + commits) for function in (_capture, _plan_files)
        )
        if not found == planned == count:
            raise AssertionError(f"{name}: captured {found} files, and PyIceberg planned {planned}.")
        rows.append(
            (f"{count:,}", f"{ours / theirs:.3f}", f"{ours:.2f}", f"{theirs:.2f}", memory, their_memory)
        )
    header = (
        "Appended files",
        "Time ratio",
        "Capture and ICDC table, s",
        "PyIceberg, s",
        "Peak MB",
        "PyIceberg's",
    )
    yield Table(header, rows)


def _definitions(warehouse: Path, sources: list[str]) -> dg.Definitions:
    def nothing(rows: Changes) -> None:
        """The sensor's work does not depend on the function."""

    specs = {table: iceberg_source(table) for table in sources}
    assets = [
        incremental_asset(
            f"{table}_copy", sources={"rows": Source(spec, range_columns=["c1"])}, strategy=ExternalWrite()
        )(nothing)
        for table, spec in specs.items()
    ]
    resources = {"ips": IPSIOManager(catalog=IcebergCatalog.local(warehouse))}
    return dg.Definitions([*specs.values(), *assets], sensors=[build_ips_sensor()], resources=resources)


def _tick(warehouse: Path, sources: list[str]) -> tuple[float, int]:
    defs = _definitions(warehouse, sources)
    sensor = defs.resolve_sensor_def("ips_sensor")
    with (
        dg.instance_for_test({"telemetry": {"enabled": False}}) as instance,
        dg.build_sensor_context(instance, definitions=defs, resources=defs.resources) as context,
    ):
        context.log.setLevel("ERROR")
        start = time.perf_counter()
        requests = sensor.evaluate_tick(context).run_requests
        return time.perf_counter() - start, len(requests or ())


def sensor_cost(site: Site, assets: int, snapshots: int, files: int) -> Iterator[Table]:
    tables, sources = site.catalog.load(), [f"ticks.source_{i}" for i in range(assets)]
    tables.create_namespace_if_not_exists("ticks")
    for name in sources:
        tables.create_table(name, SCHEMA)
        append_commits(tables, name, 10, 1)
        (asset,) = (
            a for a in _definitions(site.warehouse, [name]).assets or () if isinstance(a, dg.AssetsDefinition)
        )
        site.run(asset, "full")
    idle, idle_runs, _ = _alone(_tick, site.warehouse, sources)
    append_commits(tables, sources[0], snapshots, files // snapshots)
    behind, runs, _ = _alone(_tick, site.warehouse, sources)
    if (idle_runs, runs) != (0, 1):
        raise AssertionError(f"The ticks asked for {idle_runs} and {runs} runs, not for 0 and 1.")
    pending = f"The same, one with {snapshots:,} snapshots and {files:,} files pending"
    ticks = {f"{assets} assets, each with its own source, idle": idle, pending: behind}
    yield Table(
        ("Sensor tick", "Seconds", "Of Dagster's 60"),
        [(k, f"{s:.1f}", f"{s / 60:.0%}") for k, s in ticks.items()],
    )
