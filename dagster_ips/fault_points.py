"""Named points in the library at which a test can inject a fault, such as a crash or a second writer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto


class FaultPoint(Enum):
    """Each point is named for what has just happened."""

    UPKEEP_STEP_DONE = auto()
    """Upkeep has set properties, expired snapshots or compacted. The batch has not begun."""
    CAPTURED = auto()
    """An ICDC table was created."""
    COMPUTED = auto()
    """The rows to write are computed and the target's DDL has run. Nothing is staged."""
    STATE_WRITTEN = auto()
    """A state table has its new rows, which count only once the target is published."""
    ROWS_REMOVED = auto()
    """The staging branch holds the removals, and not yet the new rows."""
    STAGED = auto()
    """The batch is staged and audited."""
    PINNED = auto()
    PUBLISHED = auto()
    FAILED = auto()
    """A batch failed, and its staging branch is about to be dropped."""
    COMMIT_PREPARED = auto()
    """A commit is about to be sent to the catalog."""
    COMMIT_APPLIED = auto()
    """The catalog has applied a commit, and its response has not arrived."""
    POLLED = auto()
    """A lingering run found no work."""
    LANDING_CHECKED = auto()
    """A landing run has checked its checkpoint, and has not claimed the table."""


_actions: list[tuple[FaultPoint, Callable[[], object]]] = []


def reach(point: FaultPoint) -> None:
    """Run the actions that are injected at this point. Outside tests there are none."""
    for action in [action for at, action in _actions if at is point]:
        action()


@contextmanager
def inject(point: FaultPoint, action: Callable[[], object]) -> Iterator[None]:
    """Within the block, call `action` each time that any thread reaches the point."""
    _actions.append((point, action))
    try:
        yield
    finally:
        _actions.remove((point, action))
