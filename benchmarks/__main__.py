"""Run benchmarks, and print their tables: `python -m benchmarks --help`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import click

from benchmarks.ageing import ageing
from benchmarks.automatic import against_trusted, star_latency
from benchmarks.change_feed import change_feed_cost
from benchmarks.cold_start import cold_start
from benchmarks.cost import history_cost, pipeline_cost
from benchmarks.endurance import endurance
from benchmarks.latency import warm_latency
from benchmarks.layouts import layout_cost
from benchmarks.planning import planning_cost
from benchmarks.projects import against_rebuild
from benchmarks.report import Table, progress
from benchmarks.scale import capture_cost, sensor_cost
from benchmarks.sensor_path import sensor_latency
from benchmarks.shapes import shape_cost
from benchmarks.site import Site, scratch_site
from benchmarks.small_models import small_models
from benchmarks.strategies import overhead, range_floor, strategy_cost
from benchmarks.tpch import tpch, tpch_cost
from benchmarks.wide_mart import wide_mart

NAMES = (
    "pipeline",
    "wide-mart",
    "small-models",
    "strategies",
    "range-floor",
    "change-feed",
    "change-history",
    "layouts",
    "ageing",
    "history",
    "overhead",
    "shapes",
    "planning",
    "auto",
    "star",
    "tpch",
    "tpch-cost",
    "tpch-large",
    "cold-start",
    "latency",
    "sensor-latency",
    "endurance",
    "capture",
    "sensor",
)
_CHART = Path(__file__).parents[1] / "docs" / "images" / "cost.png"


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--rows", default=1_000_000, show_default=True, help="Events a day, a multiple of 10,000.")
@click.option(
    "--batches", default=14, show_default=True, help="Daily batches in a row. `pipeline` adds 24 hourly ones."
)
@click.option("--rewrites", default=2, show_default=True, help="Of those, how many the MERGEs by hand take.")
@click.option(
    "--rebuilds", type=click.IntRange(1), help="How many of a project's last runs have a rebuild beside them."
)
@click.option(
    "--commits",
    default=40,
    show_default=True,
    help="Commits to time. The other streaming benchmarks scale with it.",
)
@click.option(
    "--age",
    default=200,
    show_default=True,
    type=click.IntRange(30),
    help="The batch to set against the tenth.",
)
@click.option("--files", default=100_000, show_default=True, help="Files to capture, a multiple of 1,000.")
@click.option(
    "--scale", type=float, help="The scale factor: 0.1 for `tpch`, 5 for `tpch-cost`, 20 for `tpch-large`."
)
@click.option("--chart", default=_CHART, type=click.Path(path_type=Path), help="Where to draw the chart.")
def main(
    names: tuple[str, ...],
    rows: int,
    batches: int,
    rewrites: int,
    rebuilds: int | None,
    commits: int,
    age: int,
    files: int,
    scale: float | None,
    chart: Path,
) -> None:
    """Run the benchmarks NAMES, or all, in a temporary folder."""
    os.environ |= {"DAGSTER_DISABLE_TELEMETRY": "1", "SPARK_LOCAL_IP": "127.0.0.1"}
    benchmarks: dict[str, Callable[[Site], Iterator[Table]]] = {
        "pipeline": lambda site: pipeline_cost(site, rows, batches, rewrites, chart),
        "wide-mart": lambda site: against_rebuild(site, wide_mart(site, rows), min(batches, 3), rebuilds),
        "small-models": lambda site: against_rebuild(site, small_models(site), batches, rebuilds),
        "strategies": lambda site: strategy_cost(site, rows, min(batches, 4)),
        "range-floor": lambda site: range_floor(site, rows, min(batches, 8)),
        "change-feed": lambda site: change_feed_cost(site, rows, min(batches, 8), history=False),
        "change-history": lambda site: change_feed_cost(site, rows, min(batches, 4), history=True),
        "layouts": lambda site: layout_cost(site, rows),
        "ageing": lambda _: ageing(rows // 10, age),
        "history": lambda site: history_cost(site, rows // 10, min(batches, 6)),
        "overhead": lambda site: overhead(site, batches),
        "shapes": lambda _: shape_cost(),
        "planning": planning_cost,
        "auto": lambda site: against_trusted(site, rows, min(batches, 4)),
        "star": lambda site: star_latency(site, rows, min(batches, 5)),
        "tpch": lambda site: tpch(site, scale or 0.1),
        "tpch-cost": lambda site: tpch_cost(site, scale or 5),
        "tpch-large": lambda site: islice(tpch_cost(site, scale or 20), 3),
        "cold-start": lambda site: cold_start(site, min(batches, 3)),
        "latency": lambda site: warm_latency(site, commits),
        "sensor-latency": lambda site: sensor_latency(site, max(commits // 5, 2)),
        "endurance": lambda site: endurance(site, commits * 25 // 2),
        "capture": lambda site: capture_cost(site, files),
        "sensor": lambda site: sensor_cost(site, files // 500, files // 20, files),
    }
    with scratch_site() as site:
        for name in names or NAMES:
            progress(name)
            for table in benchmarks[name](site):
                click.echo(table)


if __name__ == "__main__":
    main()
