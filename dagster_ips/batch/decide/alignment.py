"""Choose versions of an asset's sources that reflect the same snapshot of each table they share.

If `a` and `b` both read one table, and `b` has fallen behind, an asset that joins them reads the latest
version of `a` that `b` has caught up with. Needs no JVM.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import combinations, permutations, starmap, takewhile

from dagster_ips.batch.decide.origins import Origins, combined, disagreement, origins_of
from dagster_ips.batch.decide.peers import commit_time, stop_times
from dagster_ips.batch.decide.spans import SourceSpan
from dagster_ips.iceberg import cursor_lookup, history
from dagster_ips.iceberg.table import MAIN

Choice = list[int]
"""For each source, an index into its `versions`."""


@dataclass(frozen=True)
class Wait:
    """Why an asset cannot read the latest versions of its sources."""

    text: str
    is_blocked: bool = False
    """No versions agree, not even those at the cursor, so no batch of any kind can run."""


@dataclass(frozen=True)
class _Source:
    span: SourceSpan
    _origins: dict[int | None, Origins] = field(default_factory=dict)

    def origins(self, snapshot: int | None) -> Origins:
        if snapshot not in self._origins:
            self._origins[snapshot] = origins_of(self.span.table, self.span.definition.branch, snapshot)
        return self._origins[snapshot]

    @property
    def has_start(self) -> bool:
        """Whether the batch may leave this source at its start snapshot, and so read nothing of it."""
        span = self.span
        return not span.lost_position if span.position else span.from_snapshot is not None

    @cached_property
    def versions(self) -> list[int | None]:
        """The snapshots at which the batch may end, oldest first."""
        span, table = self.span, self.span.table
        later = [*takewhile(lambda each: each.id != span.from_snapshot, table.ancestors(span.goal))]
        start = [span.from_snapshot] * self.has_start
        if span.goal is not None and cursor_lookup.upstream_cursor(table, span.goal):
            found = [*(each.id for each in later if cursor_lookup.is_stored_in(each)), *start]
            # A version with an older schema is left out, as it would read as NULL in the new columns.
            schema_id = table.snapshots[span.goal].schema_id
            found = [at for at in found if at is None or table.snapshots[at].schema_id == schema_id]
        else:
            heads = history.former_heads(table, is_main=span.definition.branch == MAIN)
            found = [*(each.id for each in later if each.id in heads), *start]
        return [*reversed([at for at in found if at != span.goal]), span.goal]

    @property
    def limit(self) -> int:
        """The position of the last version that the source's size limits allow."""
        return self._position(self.span.to_snapshot)

    @property
    def furthest(self) -> int:
        """The position of the last version that one batch can reach, whatever its size.

        With `deletes="ignore"`, a delete in a longer batch would cancel an insert that must be kept.
        """
        span = self.span
        steps = history.between(span.table, span.from_snapshot, span.goal)
        if not (steps and span.definition.ignores_deletes):
            return len(self.versions) - 1
        heads = {at for at in self.versions if at is not None}
        end = history.batch_end(steps, history.Limits(stop_before_removals=True), heads)
        return max(self._position(end), int(self.versions[0] == span.from_snapshot))

    def _position(self, end: int | None) -> int:
        beyond = {each.id for each in history.between(self.span.table, end, self.span.goal) or ()}
        return max(sum(at not in beyond for at in self.versions) - 1, 0)

    def at(self, position: int) -> Origins:
        return self.origins(self.versions[position])

    def latest_agreeing(self, other: Origins, up_to: int) -> int | None:
        return next((i for i in range(up_to, -1, -1) if not disagreement(self.at(i), other)), None)


def align(
    spans: Sequence[SourceSpan], peers: Callable[[], Sequence[Origins]]
) -> tuple[tuple[SourceSpan, ...], Wait | None]:
    """Move the spans' ends back until they agree. Also returns the reason, if any span is held back.

    `peers` gives the origins of the tables that a downstream asset combines with this asset's target.
    """
    sources = [_Source(span) for span in spans if span.definition.align]
    if all(s.span.from_snapshot == s.span.goal for s in sources):
        return tuple(spans), None
    out_of_step = _peers_out_of_step(sources, peers)
    if not out_of_step and not any(starmap(_may_disagree, combinations(sources, 2))):
        return tuple(spans), None

    latest = [len(source.versions) - 1 for source in sources]
    goal = _latest_agreeing(sources, latest)
    if goal is None:
        return tuple(map(_unmoved, spans)), Wait(_awaited(sources, latest), is_blocked=True)
    stop = _shared_stop(sources, goal, out_of_step)
    end = _within_limits(sources, stop)
    aligned = {
        s.span.name: replace(
            s.span,
            to_snapshot=s.versions[end[i]],
            goal=s.versions[goal[i]],
            shared_stop=s.versions[stop[i]],
            withheld=s.span.goal if goal[i] != latest[i] else None,
        )
        for i, s in enumerate(sources)
    }
    wait = Wait(_awaited(sources, latest)) if goal != latest else None
    return tuple(aligned.get(span.name, span) for span in spans), wait


def _may_disagree(first: _Source, second: _Source) -> bool:
    ours, theirs = (each.origins(each.span.goal) for each in (first, second))
    is_capped = any(each.span.to_snapshot != each.span.goal for each in (first, second))
    return bool(ours.keys() & theirs.keys() if is_capped else disagreement(ours, theirs))


def _unmoved(span: SourceSpan) -> SourceSpan:
    at = span.from_snapshot if span.from_snapshot in span.table.snapshots else None
    return replace(span, from_snapshot=at, to_snapshot=at, goal=at, withheld=span.goal)


def _latest_agreeing(sources: Sequence[_Source], bounds: Choice) -> Choice | None:
    """Step back whichever source is ahead of another, until all agree."""
    choice = list(bounds)
    while pair := next(
        (
            (i, j)
            for i, j in combinations(range(len(sources)), 2)
            if disagreement(sources[i].at(choice[i]), sources[j].at(choice[j]))
        ),
        None,
    ):
        i, j = pair
        if (earlier := sources[j].latest_agreeing(sources[i].at(choice[i]), choice[j])) is not None:
            choice[j] = earlier
        elif choice[i] == 0:
            return None
        else:
            choice[i] -= 1
    return choice


def _advances(sources: Sequence[_Source], choice: Choice) -> bool:
    return any(s.versions[i] != s.span.from_snapshot for s, i in zip(sources, choice, strict=True))


def _within_limits(sources: Sequence[_Source], stop: Choice) -> Choice:
    """The batch's end. If no versions within the size limits agree, it is the first that agree past them."""
    limits = [source.limit for source in sources]
    furthest = [min(source.furthest, last) for source, last in zip(sources, stop, strict=True)]

    def bounds(extra: int) -> Choice:
        return [min(limit + extra, last) for limit, last in zip(limits, furthest, strict=True)]

    @cache
    def end(extra: int) -> Choice | None:
        found = _latest_agreeing(sources, bounds(extra))
        return found if found and _advances(sources, found) else None

    enough = 0  # Doubled, so that a long backlog's later versions are not read for every batch.
    while end(enough) is None and bounds(enough) != furthest:
        enough = 2 * enough or 1
    least = bisect_left(range(enough), True, key=lambda extra: end(extra) is not None)
    # At `furthest` the versions may disagree until the run's next batch, which is better than a lost row.
    return end(least) or furthest


def _peers_out_of_step(sources: Sequence[_Source], peers: Callable[[], Sequence[Origins]]) -> list[Origins]:
    """The peers that reflect neither this batch's start snapshots nor its end snapshots.

    A run that the sensor launched has no such peer, because all its assets get the same end snapshots.
    """
    steps = (history.between(s.span.table, s.span.from_snapshot, s.span.goal) for s in sources)
    if sum(2 if each is None else len(each) for each in steps) < 2:
        return []  # There is no snapshot in between to stop at.
    ends = [combined(s.origins(s.span.goal) for s in sources)]
    if all(source.has_start for source in sources):
        ends.append(combined(s.origins(s.span.from_snapshot) for s in sources))
    return [peer for peer in peers() if all(disagreement(peer, end) for end in ends)]


def _shared_stop(sources: Sequence[_Source], goal: Choice, peers: Sequence[Origins]) -> Choice:
    """The earliest versions at which the peers stop too, or the goal if there are none before it."""
    if not peers:
        return goal
    shared = {key for s, i in zip(sources, goal, strict=True) for key in s.at(i)} & combined(peers).keys()
    times = [[commit_time(s.at(i), shared) for i in range(n + 1)] for s, n in zip(sources, goal, strict=True)]
    starts = [each[0] for s, each in zip(sources, times, strict=True) if s.has_start and each[0]]
    for moment in stop_times(
        [commit_time(peer, shared) for peer in peers],
        start=max(starts, default=None),
        end=max(each[-1] for each in times),
    ):
        bounds = [max((i for i, at in enumerate(each) if at <= moment), default=0) for each in times]
        if (found := _latest_agreeing(sources, bounds)) and _advances(sources, found):
            return found
    return goal


def _awaited(sources: Sequence[_Source], latest: Choice) -> str:
    texts = []
    for (first, i), (second, j) in permutations(zip(sources, latest, strict=True), 2):
        if origin := disagreement(first.at(i), second.at(j)):
            behind, ahead = first.span.table.name, second.span.table.name
            shared = origin.table.partition(".")[2] or "a source that they share"
            if second.latest_agreeing(first.at(i), j) is not None:
                where = "" if shared == ahead else f" on {shared}"
                return f"waiting for {behind} to catch up with {ahead}{where}"
            texts.append(f"waiting for {behind} and {ahead} to reflect the same snapshot of {shared}")
    return texts[0]
