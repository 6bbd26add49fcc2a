"""Start a server process, wait until it answers, and stop it."""

import os
import random
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

HOST = "127.0.0.1"

# Clients get dummy keys and never look for a cloud's metadata service or a developer's own credentials.
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "unused",
    "AWS_SECRET_ACCESS_KEY": "unused",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "DAGSTER_DISABLE_TELEMETRY": "1",
    "SPARK_LOCAL_IP": HOST,
}

# These JVMs live for minutes on few cores, where quick compilation and a simple collector win.
SMALL_JVM = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")

_START_SECONDS = 240
_handed_out: set[int] = set()


def free_port() -> int:
    """A port below the range for outgoing connections, so that it stays free while its server restarts."""
    while True:
        port = random.SystemRandom().randrange(20000, 32000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind((HOST, port))
            if port not in _handed_out:
                _handed_out.add(port)
                return port


def accepts(port: int) -> bool:
    with socket.create_connection((HOST, port), timeout=5):
        return True


def http_get(url: str) -> bytes:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=10) as response:
        return bytes(response.read())


class Process:
    """A server that runs inside a `with` block. `ready` returns false or raises OSError until it answers."""

    def __init__(
        self,
        command: Sequence[str | Path],
        *,
        log: Path,
        ready: Callable[[], object],
        environment: Mapping[str, str] | None = None,
        user: str | None = None,
        stop_signal: signal.Signals = signal.SIGTERM,
    ) -> None:
        self.log = log
        self._command = command
        self._ready = ready
        self._environment = {**os.environ, **ENVIRONMENT, **(environment or {})}
        self._user = user
        self._stop_signal = stop_signal
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Process":
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        with self.log.open("ab") as log:
            self._child = subprocess.Popen(
                self._command,
                cwd=self.log.parent,
                env=self._environment,
                user=self._user,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            self._wait_until_ready(self._child)
        except BaseException:
            self.stop()
            raise

    def stop(self, *, is_crash: bool = False) -> None:
        """Stop the server and every process that it started. In a crash, none has time to tidy up."""
        child, self._child = self._child, None
        if child is None:
            return
        if not is_crash:
            child.send_signal(self._stop_signal)
            with suppress(subprocess.TimeoutExpired):
                child.wait(timeout=20)
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()

    def _wait_until_ready(self, child: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while child.poll() is None and time.monotonic() < deadline:
            with suppress(OSError):
                if self._ready():
                    return
            time.sleep(0.2)
        raise RuntimeError(f"The server did not start. {self.log} ends:\n{self.log.read_text()[-4000:]}")
