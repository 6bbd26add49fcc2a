"""Projects in which every table changes at once, against the same functions as ordinary assets."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import dagster as dg
from pyspark.sql import DataFrame

from benchmarks.meter import Cost, in_turns, measure
from benchmarks.report import Table, progress
from benchmarks.site import Site
from benchmarks.tpch import over_views
from dagster_ips import iceberg_source, incremental_asset

_FIRST_BATCHES = 3


@dataclass(frozen=True)
class Project:
    name: str
    """The namespace of the sources."""
    models: Mapping[str, tuple[str, Sequence[str]]]
    """Each model's SQL, and the sources and earlier models that it reads."""
    change: Callable[[Site, int], None]
    """Commits the changes of the batch with this number."""

    def _table(self, name: str, contender: str) -> str:
        return f"{self.name}_{contender}.{name}" if name in self.models else f"{self.name}.{name}"

    def scan_sources(self, site: Site) -> None:
        """Read each source once. A batch whose keys skip no file cannot cost less."""
        for name in {name for _, reads in self.models.values() for name in reads} - self.models.keys():
            site.spark.table(f"{self.name}.{name}").write.format("noop").mode("append").save()

    def incremental_assets(self) -> list[dg.AssetsDefinition]:
        return [
            incremental_asset(
                self._table(name, "auto"), sources={n: iceberg_source(self._table(n, "auto")) for n in reads}
            )(over_views(query, reads))
            for name, (query, reads) in self.models.items()
        ]

    def ordinary_assets(self) -> list[dg.AssetsDefinition]:
        def key(name: str) -> dg.AssetKey:
            return dg.AssetKey(self._table(name, "plain").split("."))

        def asset(name: str, query: str, reads: Sequence[str]) -> dg.AssetsDefinition:
            def function(**tables: DataFrame) -> DataFrame:
                return over_views(query, reads)(**tables)

            parameters = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in reads]
            function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
            ins = {n: dg.AssetIn(key(n), input_manager_key="ips") for n in reads}
            return dg.asset(key=key(name), ins=ins, io_manager_key="ips")(function)

        return [asset(name, *model) for name, model in self.models.items()]


def against_rebuild(site: Site, project: Project, batches: int, rebuilds: int | None) -> Iterator[Table]:
    """Each contender takes one Dagster run for each batch, with default settings.

    Given `rebuilds`, only that many of the last runs have a rebuild. The first of those stands for the rest.
    """
    contenders = {"auto": project.incremental_assets(), "plain": project.ordinary_assets()}
    costs: dict[str, list[Cost]] = {name: [] for name in contenders}
    modes: dict[str, list[list[str]]] = {name: [] for name in contenders}

    def run(name: str) -> None:
        modes[name].append(site.run_all(contenders[name]))

    run_count = 1 + _FIRST_BATCHES + batches
    skipped = max(run_count - rebuilds, 0) if rebuilds else 0
    for number in range(run_count):
        if number:
            project.change(site, number)
        names = in_turns(["plain", "auto"], number) if number >= skipped else ["auto"]
        for name in names:
            costs[name].append(measure(partial(run, name)))
        progress(f"run {number + 1}: {', '.join(f'{n} {costs[n][-1].cpu_seconds:.1f} s' for n in names)}")
    costs["plain"] = costs["plain"][:1] * skipped + costs["plain"]
    for name in project.models:
        site.require_equal(f"{project.name}_auto.{name}", f"{project.name}_plain.{name}")

    def row(title: str, runs: slice) -> tuple[str, ...]:
        ours, plain = (fmean(cost.cpu_seconds for cost in each[runs]) for each in costs.values())
        jobs = (f"{fmean(cost.jobs for cost in each[runs]):.0f}" for each in costs.values())
        last = modes["auto"][runs][-1]
        incremental = f"{last.count('incremental')} of {len(last)}"
        runtime = fmean(cost.runtime_seconds for cost in costs["auto"][runs])
        seconds = (f"{each:.1f}" for each in (ours, runtime, plain))
        return title, f"{ours / plain:.2f}", *seconds, *jobs, incremental

    rows = [row("First build", slice(0, 1))]
    rows += [row(f"Batch {n}", slice(n, n + 1)) for n in range(1, 1 + _FIRST_BATCHES + batches)]
    rows.append(row(f"Mean from batch {_FIRST_BATCHES + 1}", slice(1 + _FIRST_BATCHES, None)))
    scan, rebuild = measure(partial(project.scan_sources, site)), costs["plain"][-1]
    seconds = (f"{each:.1f}" for each in (scan.cpu_seconds, scan.runtime_seconds, rebuild.cpu_seconds))
    rows.append(
        ("One scan of the sources", f"{scan.cpu_seconds / rebuild.cpu_seconds:.2f}", *seconds, "", "", "")
    )
    header = (
        "Run",
        "CPU ratio",
        "CPU s",
        "JIT and GC",
        "Rebuild, CPU s",
        "Jobs",
        "Rebuild's jobs",
        "Incremental",
    )
    yield Table(header, rows)
