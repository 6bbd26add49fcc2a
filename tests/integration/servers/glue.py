"""An imitation of AWS Glue's catalog, by moto."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.integration.servers.process import HOST, Process, accepts, free_port


@contextmanager
def glue_catalog(folder: Path) -> Iterator[dict[str, str]]:
    """Yields PyIceberg's properties for it."""
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "--host", HOST, "--port", str(port)]
    with Process(command, log=folder / "glue.log", ready=lambda: accepts(port)):
        yield {"type": "glue", "glue.endpoint": f"http://{HOST}:{port}", "glue.region": "us-east-1"}
