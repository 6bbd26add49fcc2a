"""Why a batch is incremental, full, refused or not needed."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


class Cause(Enum):
    NOTHING_PENDING = auto()
    WAITING = auto()
    NEW_SNAPSHOTS = auto()
    NEW_SOURCE_SCHEMA = auto()
    NEW_CODE_VERSION = auto()
    NEW_CODE = auto()
    NEW_KEY = auto()
    NEW_AUDITS = auto()
    NEW_FROZEN = auto()
    CLOCK = auto()
    BACKFILL = auto()
    FIRST_RUN = auto()
    REFRESH_REQUESTED = auto()
    TARGET_HAS_OTHER_ROWS = auto()
    KEY_CHANGED = auto()
    # The rest rule out an incremental batch, and lead to the fallback.
    CURSOR_LOST = auto()
    DEFINITION_CHANGED = auto()
    SOURCE_HISTORY_LOST = auto()
    TARGET_ALTERED = auto()
    OUTPUT_CHANGED = auto()
    ROWS_REMOVED = auto()
    QUERY_NOT_INCREMENTAL = auto()
    STATE_LOST = auto()
    LOOKUP_CHANGED = auto()
    FULL_IS_CHEAPER = auto()
    SCHEMA_ALTERS_ROWS = auto()
    LIBRARY_FAULT = auto()


@dataclass(frozen=True)
class Reason:
    """A cause for code to test, and its details for the user to read."""

    cause: Cause
    text: str


class NeedsFallback(Exception):
    """Raised while a batch is computed, when its rows show that it cannot be applied incrementally."""

    def __init__(self, cause: Cause, text: str) -> None:
        super().__init__(text)
        self.reason = Reason(cause, text)


class BrokenInvariant(Exception):
    """The derived plan did something that a correct plan never does. The message says what."""


class NotIncremental(Exception):
    """No incremental plan can be derived from the query. A declared strategy is trusted in its place.

    `why` continues a sentence about the query, as in "it has the operator MapInPandas".
    """

    def __init__(self, why: str) -> None:
        super().__init__(f"the query is not incremental, as {why}")
        self.why = why


class NeverIncremental(NotIncremental):
    """The query is known to give wrong rows when it runs in batches, so no strategy is trusted with it."""
