"""Show results to a person, or as JSON to a program."""

from __future__ import annotations

import datetime as dt
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from textwrap import shorten
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from dagster_ips.assets.metadata import ranges_json, snapshot_text
from dagster_ips.operations.clean.command import Cleanup
from dagster_ips.operations.doctor.report import Diagnosis
from dagster_ips.operations.explain import Explanation
from dagster_ips.operations.plan import AssetPlan
from dagster_ips.operations.reset.command import Reset
from dagster_ips.operations.status.command import AssetStatus
from dagster_ips.operations.verify.command import Verification

_COLOURS = {
    **dict.fromkeys(("up to date", "noop", "equal", "ok"), "green"),
    **dict.fromkeys(("refused", "error", "different", "failed"), "red"),
}
# From this many assets on, `status` and `explain` start with one line for each.
_MANY_ASSETS = 4
_DIFFERENCE_REMEDY = (
    "Check that the function is deterministic and fits its strategy, and whether its cursor was reset. "
    "Then backfill, or run with the tag ips/full_refresh=true."
)


def as_json(result: object) -> str:
    return json.dumps(_to_json(result), indent=2)


def _to_json(value: Any, field: str = "") -> Any:
    if field.endswith("_snapshot"):
        return snapshot_text(value)
    if field == "ranges":
        return ranges_json(value)
    if is_dataclass(value):
        return {f.name: _to_json(getattr(value, f.name), f.name) for f in fields(value)}
    if isinstance(value, tuple | list):
        return [_to_json(item) for item in value]
    return value.isoformat() if isinstance(value, dt.datetime) else value


def _heading(console: Console, key: str, state: str, detail: str = "") -> None:
    text = Text.assemble((key, "bold"), ": ", (state, _COLOURS.get(state, "yellow")))
    console.print(text + Text(f" ({detail})" if detail else ""), soft_wrap=True)


def _print(console: Console, *lines: str, style: str = "") -> None:
    for line in lines:
        console.print(Text(f"  {line}", style), soft_wrap=True)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def _duration(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s"


def _time(moment: dt.datetime | None) -> str:
    return "none yet" if moment is None else f"{moment:%Y-%m-%d %H:%M:%S} UTC"


def _overview(console: Console, lines: Sequence[tuple[str, str, str]]) -> None:
    """One line for each asset's key, state and remark, and then the number of assets in each state."""
    key_width, state_width = (max(len(line[i]) for line in lines) for i in (0, 1))
    for key, state, remark in lines:
        colour = _COLOURS.get(state, "yellow")
        line = Text.assemble(f"{key:{key_width}}  ", (f"{state:{state_width}}", colour), f"  {remark}")
        line.rstrip()
        console.print(line, soft_wrap=True)
    counts = Counter(state for _, state, _ in lines).most_common()
    total = ", ".join(f"{number:,} {state}" for state, number in counts)
    console.print(Text(f"{_count(len(lines), 'asset')}: {total}", "bold"), soft_wrap=True)


def _lag(asset: AssetStatus) -> str:
    if asset.state != "behind" or not any(source.lag_snapshots != 0 for source in asset.sources):
        return "" if asset.state == "up to date" else _first_sentence(asset.reason)
    rows, seconds = sum(s.lag_rows for s in asset.sources), max(s.lag_seconds for s in asset.sources)
    return f"{_count(rows, 'row')}, {_duration(seconds)}"


def _first_sentence(text: str) -> str:
    return shorten(text.partition(". ")[0], 100, placeholder=" ...")


def _needs_attention(asset: AssetStatus) -> bool:
    is_routine = asset.state in ("up to date", "behind", "never run")
    return not is_routine or bool(asset.warnings or asset.changed_lookups or asset.lost_state_tables)


def show_status(console: Console, assets: Sequence[AssetStatus]) -> None:
    if len(assets) >= _MANY_ASSETS:
        _overview(console, [(asset.asset_key, asset.state, _lag(asset)) for asset in assets])
        console.print("Give an asset's key to see its cursors.")
        assets = [asset for asset in assets if _needs_attention(asset)]
    for asset in assets:
        _heading(console, asset.asset_key, asset.state, "" if asset.state == "up to date" else asset.reason)
        if asset.published_at:
            by_run = f" by run {asset.run_id}" if asset.run_id else ""
            _print(console, f"published {_time(asset.published_at)}{by_run}")
        if asset.held_back_by:
            _print(console, f"watermark {_time(asset.watermark)}, held back by {asset.held_back_by}")
        for s in asset.sources:
            pinned = ", pinned" if s.is_pinned else ""
            cursor = f"cursor {s.cursor_snapshot}{pinned}" if s.cursor_snapshot else "no cursor"
            _print(console, f"{s.name} ({s.table}): {cursor}")
            if s.lag_snapshots != 0:
                steps = "no lineage" if s.lag_snapshots is None else _count(s.lag_snapshots, "snapshot")
                lag = f"{steps}, {_count(s.lag_rows, 'row')}, {_duration(s.lag_seconds)}"
                _print(console, f"  lag to {s.head_snapshot}: {lag}")
        for name in asset.state_tables:
            is_lost = name in asset.lost_state_tables
            detail = " is lost; the next batch needs a full refresh" if is_lost else ""
            _print(console, f"state table {name}{detail}", style="yellow" if is_lost else "")
        stale = "has changed, so older rows may be stale; a full refresh updates those rows"
        _print(console, *(f"the lookup {name} {stale}" for name in asset.changed_lookups), style="yellow")
        _print(console, *asset.warnings, style="yellow")


def show_plans(console: Console, plans: Sequence[AssetPlan]) -> None:
    for plan in plans:
        _heading(console, plan.asset_key, plan.mode, plan.reason)
        if plan.mode in ("incremental", "full"):
            _print(console, f"strategy {plan.strategy}")
            for s in plan.sources:
                ends = f"{s.from_snapshot or 'start'} -> {s.to_snapshot or 'empty'}"
                files = f"{s.files:,} of {_count(s.files_total, 'file')}"
                rows = f"{s.rows:,} of {_count(s.rows_total, 'row')}"
                changes = "appends only" if s.is_append_only else "with removals"
                _print(console, f"{s.name} ({s.table}): {ends}", f"  {files}, {rows}, {changes}")
                _print(console, *(f"  {name}: {values}" for name, values in s.ranges.items()))
        if plan.verdict:
            _print(
                console,
                f"verdict {plan.verdict}: {plan.verdict_reason}",
                style=_COLOURS.get(plan.verdict, ""),
            )
        _print(console, *plan.notes, style="yellow")


def show_explanations(console: Console, results: Sequence[Explanation]) -> None:
    if len(results) >= _MANY_ASSETS:
        causes = ("" if each.result == "incremental" else _first_sentence(each.text) for each in results)
        _overview(console, [(r.asset_key, r.result, cause) for r, cause in zip(results, causes, strict=True)])
        console.print()
    for result in results:
        _heading(console, result.asset_key, result.result, result.strategy)
        if result.verdict:
            _print(console, f"verdict: {result.verdict}", style=_COLOURS.get(result.verdict, ""))
        _print(console, *result.text.splitlines())


def show_verifications(console: Console, results: Sequence[Verification]) -> None:
    for r in results:
        _heading(console, r.asset_key, r.result, r.reason or r.scope)
        for word, columns in (("missing", r.missing_columns), ("extra", r.extra_columns)):
            if columns:
                _print(console, f"{word} columns: {', '.join(columns)}")
        if r.missing_rows:
            _sample(console, f"{_count(r.missing_rows, 'row')} missing", r.missing_sample)
        if r.extra_rows:
            _sample(console, _count(r.extra_rows, "extra row"), r.extra_sample)
        _print(console, *r.exceptions, style="yellow")
        if r.result == "different":
            _print(console, _DIFFERENCE_REMEDY)


def _sample(console: Console, title: str, rows: Sequence[Mapping[str, str | None]]) -> None:
    _print(console, f"{title}, such as:" if rows else title)
    if rows:
        table = Table(*(Column(Text(name), overflow="fold") for name in rows[0]), box=box.SIMPLE_HEAD)
        for row in rows:
            table.add_row(*(Text("NULL" if cell is None else cell) for cell in row.values()))
        console.print(table)


def show_reset(console: Console, reset: Reset) -> None:
    _heading(console, reset.asset_key, "cursor reset" if reset.is_applied else "cursor to reset")
    for move in reset.sources:
        effect = move.effect + (f" {_count(move.snapshots, 'snapshot')}" if move.snapshots else "")
        ends = f"{move.from_snapshot or 'none'} -> {move.to_snapshot or 'none'}"
        _print(console, f"{move.name} ({move.table}): {ends}, {effect}")
    _print(console, *reset.warnings, style="yellow")


def show_cleanup(console: Console, cleanup: Cleanup) -> None:
    dropped = "Dropped" if cleanup.is_applied else "To drop"
    for verb, items in ((dropped, cleanup.dropped), ("Kept", cleanup.kept)):
        console.print(Text(f"{verb}: {len(items) or 'nothing'}", "bold"))
        for item in items:
            name = f"{item.ref} on {item.table}" if item.ref else item.table
            _print(console, f"{item.kind} {name}: {item.reason}")
    _print(console, *(f"Not checked: {message}" for message in cleanup.unreadable), style="yellow")
    _print(console, *(f"Not dropped: {message}" for message in cleanup.errors), style="red")


def show_diagnoses(console: Console, diagnoses: Sequence[Diagnosis]) -> None:
    for each in diagnoses:
        _heading(console, f"{each.catalog}: {each.check}", each.result, each.detail)
        if each.remedy:
            _print(console, each.remedy)
