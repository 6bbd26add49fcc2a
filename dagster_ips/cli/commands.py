"""The commands, and their own options."""

from __future__ import annotations

import datetime as dt
import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import click
import dagster as dg
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from dagster_ips.cli import display
from dagster_ips.cli.invocation import DIFFERENT, FAILED, OK, Invocation, with_definitions
from dagster_ips.errors import IPSError
from dagster_ips.operations.clean.command import Cleanup, clean
from dagster_ips.operations.doctor.command import doctor
from dagster_ips.operations.explain import explain
from dagster_ips.operations.plan import plan
from dagster_ips.operations.project import Project
from dagster_ips.operations.reset.command import Reset, reset
from dagster_ips.operations.reset.new_cursor import Point
from dagster_ips.operations.status.command import status
from dagster_ips.operations.verify.command import verify

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}
_yes = click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")
_dry_run = click.option("--dry-run", is_flag=True, help="Show what would be done, and stop.")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dagster-ips")
def main() -> None:
    """Inspect and repair incremental assets. Write an asset key as analytics/playback_daily.

    The exit status is 0 for success, 1 if verify finds a difference, and 2 for any error.
    """


@main.command("status")
@with_definitions
def status_command(call: Invocation) -> int:
    """Show cursors, lag and watermarks. Starts no JVM."""
    assets = status(call.defs, call.asset_key)
    _finish_listing(call, assets, display.show_status)
    return FAILED if any(asset.state == "error" for asset in assets) else OK


@main.command("plan")
@with_definitions
@click.option("--full-refresh", is_flag=True, help="Plan as if the run had the tag ips/full_refresh=true.")
def plan_command(call: Invocation, full_refresh: bool) -> int:
    """Show what the next run would do, and why. Starts no JVM."""
    plans = plan(call.defs, call.asset_key, full_refresh=full_refresh)
    _finish_listing(call, plans, display.show_plans)
    return FAILED if any(planned.mode == "error" for planned in plans) else OK


@main.command("doctor")
@with_definitions
def doctor_command(call: Invocation) -> int:
    """Check that the catalog, its storage and Spark support what the assets need, using a scratch table."""
    diagnoses = doctor(call.defs, call.asset_key)
    _finish_listing(call, diagnoses, display.show_diagnoses)
    return FAILED if any(each.result == "failed" for each in diagnoses) else OK


def _parse_config(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> dict[str, Any] | None:
    if text is None:
        return None
    with suppress(ValueError):
        if isinstance(config := json.loads(text), dict):
            return config
    raise click.BadParameter('Give a JSON object, such as {"rate": 2}.')


_config = click.option("--config", callback=_parse_config, help="The function's config, as a JSON object.")


def _require_config_parameter(call: Invocation, config: dict[str, Any] | None) -> None:
    if config:
        with Project(call.defs) as project:
            chosen = project.select(call.asset_key)
        if not any({"config", "context"} & set(asset.incremental.other_parameters) for asset in chosen):
            raise IPSError(
                f"None of the assets {[asset.key for asset in chosen]} takes config. Remove --config."
            )


@main.command("explain")
@with_definitions
@_config
def explain_command(call: Invocation, config: dict[str, Any] | None) -> int:
    """Show how the query is maintained, and what would make it cheaper."""
    _require_config_parameter(call, config)
    results = explain(call.defs, call.asset_key, config=config)
    _finish_listing(call, results, display.show_explanations)
    return FAILED if any(each.result == "error" for each in results) else OK


@main.command("verify")
@with_definitions
@click.option("-p", "--partition", "partitions", multiple=True, help="A partition key, or FIRST...LAST.")
@_config
@click.option(
    "--samples", type=click.IntRange(0), default=10, show_default=True, help="Missing and extra rows to show."
)
@click.option("--ignore", multiple=True, metavar="COLUMN", help="A column to leave out of the comparison.")
@click.option("--tolerance", type=float, default=0.0, help="By how much floats may differ, such as 1e-9.")
@click.option("--sample-keys", type=int, metavar="N", help="Compare only N keys, drawn at random.")
@click.option("--sample-partitions", type=int, metavar="N", help="Compare only N random partitions.")
@click.option("--seed", type=int, help="The seed of an earlier result, to repeat its sample.")
def verify_command(call: Invocation, config: dict[str, Any] | None, **options: Any) -> int:
    """Recompute the function over the whole sources, as of the cursors, and compare it with the target."""
    _require_config_parameter(call, config)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    is_live = call.stderr.is_terminal
    with Progress(*columns, console=call.stderr, transient=True, disable=not is_live) as spinner:
        task = spinner.add_task("reading the definitions")

        def progress(key: str, step: str) -> None:
            spinner.update(task, description=f"{key}: {step}")
            if not is_live:
                click.echo(f"{key}: {step}", err=True)

        results = verify(call.defs, call.asset_key, config=config, progress=progress, **options)
    _finish_listing(call, results, display.show_verifications)
    found = {result.result for result in results}
    return FAILED if "error" in found else DIFFERENT if "different" in found else OK


def _parse_point(text: str) -> Point:
    if text in ("latest", "current"):
        return text
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    try:
        return dt.datetime.fromisoformat(re.sub("Z$", "+00:00", text))
    except ValueError:
        raise click.BadParameter(
            f"{text!r} is not a snapshot id, an ISO time, 'latest' or 'current'."
        ) from None


def _parse_points(
    _context: click.Context, _option: click.Parameter, texts: Sequence[str]
) -> Point | dict[str, Point] | None:
    points = {name: _parse_point(point) for name, _, point in (text.rpartition("=") for text in texts)}
    if len(points) < len(texts) or ("" in points and len(points) > 1):
        raise click.BadParameter(
            "Give one POINT for all sources, or SOURCE=POINT once for each source to move."
        )
    return points.get("", points or None)


@main.command("reset")
@with_definitions
@click.option(
    "--to",
    multiple=True,
    callback=_parse_points,
    metavar="[SOURCE=]POINT",
    help="The last snapshot to treat as processed: an id, an ISO time (UTC by default), latest or current.",
)
@click.option("--forget", is_flag=True, help="Forget the cursor, so that the next run is a first run.")
@_yes
@_dry_run
def reset_command(
    call: Invocation, to: Point | dict[str, Point] | None, forget: bool, yes: bool, dry_run: bool
) -> int:
    """Move or forget a cursor. No row of the target changes."""
    prompt = _Prompt(call, display.show_reset, yes=yes, dry_run=dry_run)
    result = reset(call.defs, call.asset_key, to=to, forget=forget, confirm=prompt.confirm)
    call.finish(result, prompt.show_result)
    return OK


def _parse_duration(_context: click.Context, _option: click.Parameter, text: str) -> dt.timedelta:
    if match := re.fullmatch(r"(\d{1,8}(?:\.\d+)?)([smhd])", text):
        return dt.timedelta(**{_UNITS[match[2]]: float(match[1])})
    raise click.BadParameter("Give a number and a unit, such as 30m, 12h or 7d.")


@main.command("clean")
@with_definitions
@click.option(
    "--older-than",
    default="1d",
    show_default=True,
    callback=_parse_duration,
    help="How long to keep the objects of a run that the Dagster instance in DAGSTER_HOME does not know.",
)
@click.option("--saved", is_flag=True, help="Also drop saved captures that are not committed.")
@_yes
@_dry_run
def clean_command(call: Invocation, older_than: dt.timedelta, saved: bool, yes: bool, dry_run: bool) -> int:
    """Drop the ICDC tables, state tables, staging branches and pins that nothing needs."""
    if call.failed_locations:
        raise IPSError(
            f"The code locations {call.failed_locations} did not load, so their assets would look removed "
            "and nothing was cleaned. Fix those code locations so that they load."
        )
    prompt = _Prompt(call, display.show_cleanup, yes=yes, dry_run=dry_run)
    with dg.DagsterInstance.get() if os.environ.get("DAGSTER_HOME") else nullcontext() as instance:
        result = clean(
            call.defs,
            call.asset_key,
            instance=instance,
            older_than=older_than,
            saved=saved,
            confirm=prompt.confirm,
        )
    call.finish(result, prompt.show_result)
    return FAILED if result.errors else OK


def _finish_listing(call: Invocation, results: Sequence[Any], show: Callable[[Console, Any], None]) -> None:
    if not results:
        click.echo("The definitions have no incremental asset.", err=True)
    call.finish(results, show)


@dataclass
class _Prompt:
    """Asks for confirmation of a change, and then prints the result without repeating the proposal."""

    call: Invocation
    show: Callable[[Console, Any], None]
    yes: bool
    dry_run: bool
    was_asked: bool = False

    @property
    def confirm(self) -> Callable[[object], bool] | None:
        return None if self.yes and not self.dry_run else self._ask

    def _ask(self, proposal: object) -> bool:
        self.was_asked = not self.dry_run
        return self.was_asked and self.call.confirm(proposal, self.show)

    def show_result(self, console: Console, result: Reset | Cleanup) -> None:
        if not self.was_asked or (isinstance(result, Cleanup) and result.errors):
            self.show(console, result)
        if self.was_asked or not result.is_applied:
            console.print("Done." if result.is_applied else "Nothing was changed.")
