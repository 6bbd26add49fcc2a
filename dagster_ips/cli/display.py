"""Show results to a person, or as JSON to a program."""

from __future__ import annotations

import datetime as dt
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dagster_ips.assets.metadata import ranges_json, snapshot_text
from dagster_ips.operations.clean.command import Cleanup
from dagster_ips.operations.plan import AssetPlan
from dagster_ips.operations.reset.command import Reset
from dagster_ips.operations.status.command import AssetStatus
from dagster_ips.operations.verify.command import Verification

_COLOURS = {
    **dict.fromkeys(("up to date", "noop", "equal"), "green"),
    **dict.fromkeys(("refused", "error", "different"), "red"),
}


def as_json(result: object) -> str:
    return json.dumps(_plain(result), indent=2)


def _plain(value: Any, field: str = "") -> Any:
    if field.endswith("_snapshot"):
        return snapshot_text(value)
    if field == "ranges":
        return ranges_json(value)
    if is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name), f.name) for f in fields(value)}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value.isoformat() if isinstance(value, dt.datetime) else value


def _heading(console: Console, key: str, state: str, detail: str = "") -> None:
    text = Text.assemble((key, "bold"), ": ", (state, _COLOURS.get(state, "yellow")))
    console.print(text + Text(f" ({detail})" if detail else ""), soft_wrap=True)


def _lines(console: Console, lines: Iterable[str], style: str = "") -> None:
    for line in lines:
        console.print(Text(f"  {line}", style), soft_wrap=True)


def _table(console: Console, headers: Iterable[str], rows: Sequence[Iterable[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for header in headers:
        table.add_column(Text(header), overflow="fold")
    for row in rows:
        table.add_row(*(Text("-" if cell is None else str(cell)) for cell in row))
    if rows:
        console.print(table)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _duration(seconds: float) -> str:
    units = (("d", 86_400), ("h", 3600), ("min", 60))
    return next(
        (f"{seconds / size:.1f} {unit}" for unit, size in units if seconds >= size), f"{seconds:.0f} s"
    )


def _time(moment: dt.datetime | None) -> str:
    return "none yet" if moment is None else f"{moment:%Y-%m-%d %H:%M:%S} UTC"


def show_status(console: Console, assets: Sequence[AssetStatus]) -> None:
    for asset in assets:
        _heading(console, asset.asset_key, asset.state, "" if asset.state == "up to date" else asset.reason)
        lines = []
        if asset.published_at:
            lines.append(
                f"published {_time(asset.published_at)}" + f" by run {asset.run_id}" * bool(asset.run_id)
            )
        if asset.held_back_by:
            lines.append(f"watermark {_time(asset.watermark)}, held back by {asset.held_back_by}")
        for s in asset.sources:
            cursor = (
                f"cursor {s.cursor_snapshot}{', pinned' * s.is_pinned}" if s.cursor_snapshot else "no cursor"
            )
            lines.append(f"{s.name} ({s.table}): {cursor}")
            if s.lag_snapshots != 0:
                steps = "no lineage" if s.lag_snapshots is None else _count(s.lag_snapshots, "snapshot")
                lag = f"{steps}, {_count(s.lag_rows, 'row')}, {_duration(s.lag_seconds)}"
                lines.append(f"  lag to {s.head_snapshot}: {lag}")
        _lines(console, lines)
        stale = "has changed, so older rows may be stale; a full refresh applies it to them"
        _lines(console, (f"the lookup {name} {stale}" for name in asset.changed_lookups), "yellow")


def show_plans(console: Console, plans: Sequence[AssetPlan]) -> None:
    for plan in plans:
        _heading(console, plan.asset_key, plan.mode, plan.reason)
        if plan.mode in ("incremental", "full"):
            lines = [f"strategy {plan.strategy}"]
            for s in plan.sources:
                lines += [
                    f"{s.name} ({s.table}): {s.from_snapshot or 'start'} -> {s.to_snapshot or 'empty'}",
                    f"  {s.files:,} of {_count(s.files_total, 'file')}, "
                    f"{s.rows:,} of {_count(s.rows_total, 'row')}, "
                    + ("appends only" if s.is_append_only else "with removals"),
                    *(f"  {name}: {values}" for name, values in s.ranges.items()),
                ]
            _lines(console, lines)
        _lines(console, plan.notes, "yellow")


def show_verifications(console: Console, results: Sequence[Verification]) -> None:
    for r in results:
        counts = f"{_count(r.stored_rows, 'row')} stored, {r.expected_rows:,} expected"
        scope = f", in {_count(len(r.partitions), 'partition')}" * bool(r.partitions)
        _heading(console, r.asset_key, r.result, r.reason or counts + scope)
        for word, columns in (("missing", r.missing_columns), ("extra", r.extra_columns)):
            _lines(console, [f"{word} columns: {', '.join(columns)}"] * bool(columns))
        _sample(console, f"{_count(r.missing_rows, 'row')} missing", r.missing_rows, r.missing_sample)
        _sample(console, _count(r.extra_rows, "extra row"), r.extra_rows, r.extra_sample)
        _lines(console, r.exceptions, "yellow")
        if r.result == "different":
            _lines(
                console,
                [
                    "Check that the function is deterministic and fits its strategy, and whether it was "
                    "edited or its cursor reset. Then backfill, or run with the tag ips/full_refresh=true."
                ],
            )


def _sample(console: Console, title: str, count: int, rows: Sequence[Mapping[str, str | None]]) -> None:
    _lines(console, [title + (", such as:" if rows else "")] * bool(count))
    if rows:
        _table(console, rows[0], [["NULL" if v is None else v for v in row.values()] for row in rows])


def show_reset(console: Console, reset: Reset) -> None:
    _heading(console, reset.asset_key, "cursor reset" if reset.is_applied else "cursor to reset")
    for move in reset.sources:
        effect = move.effect + (f" {_count(move.snapshots, 'snapshot')}" if move.snapshots else "")
        ends = f"{move.from_snapshot or 'none'} -> {move.to_snapshot or 'none'}"
        _lines(console, [f"{move.name} ({move.table}): {ends}, {effect}"])
    _lines(console, reset.warnings, "yellow")


def show_cleanup(console: Console, cleanup: Cleanup) -> None:
    for verb, items in (
        ("Dropped" if cleanup.is_applied else "To drop", cleanup.dropped),
        ("Kept", cleanup.kept),
    ):
        console.print(Text(f"{verb}: {len(items) or 'nothing'}", "bold"))
        for item in items:
            name = f"{item.ref} on {item.table}" if item.ref else item.table
            _lines(console, [f"{item.kind} {name}: {item.reason}"])
    _lines(console, (f"Not looked at: {message}" for message in cleanup.unreadable), "yellow")
    _lines(console, (f"Not dropped: {message}" for message in cleanup.errors), "red")
