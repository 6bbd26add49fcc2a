"""A FileIO for vended credentials, which expire. PyIceberg never asks for new ones."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable

from pyiceberg.io import FileIO, InputFile, OutputFile

_EXPIRY_MS = re.compile(r"token-expires-at|^expiration-time$")
# A service need not say when its credentials expire, and may hand out some that it has cached.
_LONGEST_USE_SECONDS = 60


class RenewingIO(FileIO):
    """Calls `load` for new credentials after half of their remaining lifetime, or a minute at most."""

    def __init__(self, io: FileIO, load: Callable[[], FileIO]) -> None:
        self._load = load
        self._lock = threading.Lock()
        self._use(io)

    def _use(self, io: FileIO) -> None:
        now = time.time()
        given = (str(value) for key, value in io.properties.items() if _EXPIRY_MS.search(key))
        halves = [(int(value) / 1000 - now) / 2 for value in given if value.isdigit()]
        self._io, self.properties = io, io.properties
        self._renew_at = now + min([*halves, _LONGEST_USE_SECONDS])

    def _current(self) -> FileIO:
        with self._lock:
            if time.time() >= self._renew_at:
                self._use(self._load())
            return self._io

    def new_input(self, location: str) -> InputFile:
        return self._current().new_input(location)

    def new_output(self, location: str) -> OutputFile:
        return self._current().new_output(location)

    def delete(self, location: str | InputFile | OutputFile) -> None:
        self._current().delete(location)
