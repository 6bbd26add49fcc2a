"""Show what each run read beside what a lookback job would."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import dagster as dg
from rich import box
from rich.table import Table

from example_project.demo.lookback import Read


@dataclass(frozen=True)
class RunReport:
    """One run of an asset, as its materialization tells it. `read` is of its first source."""

    asset: str
    mode: str
    days_touched: int | None
    read: Read


def report_runs(results: Iterable[dg.ExecuteInProcessResult]) -> Iterator[RunReport]:
    """A report for each asset of each run, from the asset's last materialization."""
    for result in results:
        events = (event.materialization for event in result.get_asset_materialization_events())
        yield from map(_report, {event.asset_key: event for event in events}.values())


def _report(materialization: dg.AssetMaterialization) -> RunReport:
    def value(suffix: str) -> str:
        found = (entry.value for key, entry in materialization.metadata.items() if key.endswith(suffix))
        return str(next(found))

    return RunReport(
        asset=materialization.asset_key.path[-1],
        mode=value("dagster_ips/mode"),
        days_touched=int(value("dagster_ips/partitions_changed")) if materialization.partition else None,
        read=Read(rows=int(value("/rows_read")), files=int(value("/files_read"))),
    )


def cycle_table(runs: list[tuple[RunReport, Read]]) -> Table:
    """A row for each run, with what a lookback job would read in its place."""
    table = Table("\nasset", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    lookback = "lookback"
    for heading in ("days\ntouched", "rows\nread", f"{lookback}\nrows", "files\nread", f"{lookback}\nfiles"):
        table.add_column(heading, justify="right", style="dim" if lookback in heading else "")
    table.add_column("\nshare", justify="right", style="bold")
    for run, other in runs:
        compared = run.mode == "incremental"
        table.add_row(
            run.asset,
            "" if run.days_touched is None else f"{run.days_touched}",
            f"{run.read.rows:,}",
            f"{other.rows:,}" if compared else "",
            f"{run.read.files:,}",
            f"{other.files:,}" if compared else "",
            f"{run.read.rows / other.rows:.0%}" if compared else run.mode,
        )
    return table
