"""What all commands share: where the definitions are, where output goes, and the exit status."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import click
from rich.console import Console

from dagster_ips.cli import loading
from dagster_ips.cli.display import as_json
from dagster_ips.cli.loading import CodeLocation, Loaded
from dagster_ips.errors import IPSError

T = TypeVar("T")
OK, DIFFERENT, FAILED = 0, 1, 2

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_OPTIONS = (
    click.argument("asset_key", required=False),
    click.option("-m", "--module", "modules", multiple=True, help="A module that holds the definitions."),
    click.option(
        "-f", "--file", "files", multiple=True, type=_FILE, help="A file that holds the definitions."
    ),
    click.option(
        "-w", "--workspace", multiple=True, type=_FILE, help="A workspace file. [default: workspace.yaml]"
    ),
    click.option("-a", "--attribute", help="With -m or -f, the variable that holds the definitions."),
    click.option("--json", "wants_json", is_flag=True, help="Print the result as JSON."),
)


@dataclass
class Invocation:
    """One call of a command: the shared options, the loaded definitions, and the result to print."""

    asset_key: str | None
    wants_json: bool
    defs: list[Loaded] = field(default_factory=list)
    failed_locations: list[str] = field(default_factory=list)
    """The code locations that failed to load."""
    stderr: Console = field(default_factory=lambda: Console(stderr=True))
    report: Callable[[], None] | None = None

    def load(self, locations: Sequence[CodeLocation]) -> None:
        for location in locations:
            if location.kind == loading.SERVER:
                click.echo(
                    f"{location.name}: skipped, as its code is on a gRPC server. Run the command there, "
                    "with -m.",
                    err=True,
                )
                continue
            try:
                self.defs += loading.load(location)
            except IPSError as error:
                if len(locations) == 1:
                    raise
                click.echo(f"Error: {error}", err=True)
                self.failed_locations.append(location.name)
        if not self.defs:
            raise IPSError("No code location was loaded. Name the definitions with -m MODULE or -f FILE.")

    def finish(self, result: T, show: Callable[[Console, T], None]) -> None:
        """Store the result, to be printed once stdout is no longer redirected."""
        self.report = lambda: click.echo(as_json(result)) if self.wants_json else show(Console(), result)

    def confirm(self, proposal: T, show: Callable[[Console, T], None]) -> bool:
        """Show a proposed change on stderr, and ask whether to apply it."""
        show(self.stderr, proposal)
        try:
            return click.confirm("Continue?", err=True)
        except click.Abort:
            raise IPSError(
                "There was no answer, so nothing was changed. Give --yes to skip the question."
            ) from None


def with_definitions(command: Callable[..., int]) -> Callable[..., None]:
    """Add the shared options to a command that takes an `Invocation` and returns an exit status."""

    @wraps(command)
    def run(
        asset_key: str | None,
        modules: Sequence[str],
        files: Sequence[Path],
        workspace: Sequence[Path],
        attribute: str | None,
        wants_json: bool,
        **options: Any,
    ) -> None:
        call = Invocation(asset_key, wants_json)
        try:
            with _stdout_to_stderr():
                call.load(_locations(modules, files, workspace, attribute))
                status = command(call, **options)
        except click.ClickException:
            raise
        except (Exception, KeyboardInterrupt) as error:
            # Python's own exit status for an exception is 1, which here means a difference.
            if not isinstance(error, IPSError | KeyboardInterrupt):
                traceback.print_exc()
            message = str(error) or type(error).__name__
            click.echo(f"Error: {message}", err=True)
            if wants_json:
                click.echo(as_json({"error": message}))
            sys.exit(FAILED)
        if call.report:
            call.report()
        sys.exit(FAILED if call.failed_locations else status)

    for option in reversed(_OPTIONS):
        option(run)
    return run


def _locations(
    modules: Sequence[str], files: Sequence[Path], workspaces: Sequence[Path], attribute: str | None
) -> list[CodeLocation]:
    named = [(loading.MODULE, name) for name in modules] + [(loading.FILE, str(f.resolve())) for f in files]
    if named and not workspaces:
        return [CodeLocation(kind, name, Path.cwd(), attribute) for kind, name in named]
    if named or attribute:
        raise click.UsageError(
            "Give either --workspace, or --module and --file. --attribute needs --module or --file."
        )
    default = Path("workspace.yaml")
    if not workspaces and not default.exists():
        raise click.UsageError("There is no workspace.yaml here. Give -m MODULE, -f FILE or -w WORKSPACE.")
    found = (location for file in workspaces or [default] for location in loading.read_workspace(file))
    return list(dict.fromkeys(found))


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """The user's code and the JVM both print, and only the result belongs on stdout."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
