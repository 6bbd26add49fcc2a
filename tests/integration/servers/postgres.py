"""A PostgreSQL server that asks for a password."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from tests.integration.servers.install import conda_programs, run
from tests.integration.servers.process import HOST, Process, free_port

PASSWORD = "pg/secret@of-the-tests"


@dataclass(frozen=True)
class Postgres:
    uri: str
    process: Process


@contextmanager
def postgres_server() -> Iterator[Postgres]:
    programs = _programs()
    port = free_port()
    # PostgreSQL refuses to run as root, and its stand-in cannot enter pytest's folders.
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory(prefix="ips-postgres-") as name:
        folder = Path(name)
        (folder / "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)
        login = ("--username=ips", "--auth=scram-sha-256", "--pwfile=password")
        run(
            programs / "initdb",
            "--pgdata=data",
            "--no-sync",
            "--no-locale",
            "-EUTF8",
            *login,
            cwd=folder,
            user=user,
        )
        is_ready = [str(programs / "pg_isready"), "--quiet", f"--host={HOST}", f"--port={port}"]
        with Process(
            [programs / "postgres", "-D", "data", "-F", "-h", HOST, "-p", str(port), "-k", ""],
            log=folder / "postgres.log",
            ready=lambda: subprocess.call(is_ready) == 0,
            user=user,
            stop_signal=signal.SIGINT,
        ) as process:
            yield Postgres(
                f"postgresql+psycopg2://ips:{quote(PASSWORD, safe='')}@{HOST}:{port}/postgres", process
            )


def _programs() -> Path:
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return Path(initdb).resolve().parent if initdb else conda_programs("postgresql")
