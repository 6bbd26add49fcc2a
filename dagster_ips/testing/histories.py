"""Split rows into histories of inserts and deletes, and shrink a history that fails. Needs no Spark."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from random import Random

_MAX_SHRINK_ATTEMPTS = 60


@dataclass(frozen=True, order=True)
class Step:
    """One row arrives in a source, or is deleted from it."""

    source: str
    row: int
    """The row's position among the rows that the user gave."""
    is_delete: bool = False


History = tuple[tuple[Step, ...], ...]
"""The steps before each run."""


def histories(
    sizes: Mapping[str, int], deletable: Collection[str], count: int, seed: int
) -> Iterator[History]:
    """Generate `count` histories: the rows in order, then reversed so that every row is late, then shuffled.

    All but the first history also delete rows. Each source gets a row in the first batch, since a function
    that runs a Spark action may need one.
    """
    rng = Random(seed)
    for number in range(count):
        rows = {name: [Step(name, row) for row in range(size)] for name, size in sizes.items()}
        for steps in rows.values():
            if number == 1:
                steps.reverse()
            elif number:
                rng.shuffle(steps)
        batches: list[list[Step]] = [[], [], []]
        for steps in rows.values():
            later = len(steps) - 1
            cuts = sorted(rng.randint(0, later) for _ in "ab") if number > 1 else [later // 3, later * 2 // 3]
            for batch, (start, end) in zip(batches, pairwise([-1, *cuts, later]), strict=True):
                batch += steps[start + 1 : end + 1]
        if number:
            live = [step for name in deletable for step in rng.sample(rows[name], len(rows[name]) // 2)]
            deletes = [Step(step.source, step.row, is_delete=True) for step in live]
            # Some arrive together with the last new rows, and some of the deleted rows come back.
            early = [step for step, row in zip(deletes, live, strict=True) if row not in batches[2]][::2]
            batches[2] += early
            batches += [[step for step in deletes if step not in early], live[::2] if number > 1 else []]
        yield tuple(tuple(batch) for batch in batches if batch)


def shrink(history: History, fails: Callable[[History], int | None]) -> History:
    """Remove steps and runs while the history still fails.

    `fails` returns the first failing batch, if any.
    """
    tried = {history}
    while True:
        for smaller in _smaller(history):
            if smaller and smaller not in tried and len(tried) <= _MAX_SHRINK_ATTEMPTS:
                tried.add(smaller)
                if (last := fails(smaller)) is not None:
                    history = smaller[: last + 1]
                    break
        else:
            return history


def _smaller(history: History) -> Iterator[History]:
    """Smaller versions of the history, with the largest reductions first."""
    if len(history) > 2:
        yield _valid([[step for batch in history[:-1] for step in batch], history[-1]])
    steps = [(i, step) for i, batch in enumerate(history) for step in batch]
    size = max(len(steps) // 2, 1)
    while size:
        for start in range(0, len(steps), size):
            kept = steps[:start] + steps[start + size :]
            yield _valid([[step for at, step in kept if at == i] for i in range(len(history))])
        size //= 2
    for i in range(len(history) - 1):
        yield _valid([*history[:i], history[i] + history[i + 1], *history[i + 2 :]])


def _valid(batches: Sequence[Sequence[Step]]) -> History:
    """The same rows after each batch, with no step that does nothing and no empty batch."""
    found: list[tuple[Step, ...]] = []
    before: set[Step] = set()
    for live in live_rows(batches):
        deletes = (Step(step.source, step.row, is_delete=True) for step in sorted(before - live))
        if steps := (*sorted(live - before), *deletes):
            found.append(steps)
        before = live
    return tuple(found)


def live_rows(history: Sequence[Sequence[Step]]) -> Iterator[set[Step]]:
    """After each batch, the rows that are in the sources, as their insert steps."""
    live: set[Step] = set()
    for batch in history:
        for step in batch:
            (live.discard if step.is_delete else live.add)(Step(step.source, step.row))
        yield set(live)
