"""Let assets that are joined downstream stop at the same snapshots, though they run at different times.

Two assets that each read up to the head of a busy source would never reflect the same snapshot, and an asset
that joins them would wait forever. So an asset that is out of step with such a *peer* ends one batch early,
at a moment that both choose without talking to each other. Needs no JVM.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import suppress

from dagster_ips.batch.decide.origins import Origins, origins_of
from dagster_ips.batch.definition import Definition
from dagster_ips.errors import IPSError
from dagster_ips.iceberg.table import MAIN, TableState


def peers(
    definition: Definition, others: Iterable[Definition], find: Callable[[str], TableState | None]
) -> list[Origins]:
    """The latest version of each table that a downstream asset combines with this asset's target."""
    reads: dict[str, set[str]] = defaultdict(set)
    readers: dict[str, set[str]] = defaultdict(set)
    for each in (definition, *others):
        for source in (source.full_name for source in each.sources.values() if source.align):
            reads[each.table].add(source)
            readers[source].add(each.table)
    upstream, downstream = _reachable(definition.table, reads), _reachable(definition.table, readers)
    joined = {table for reader in downstream - {definition.table} for table in reads[reader]}
    found = []
    for name in sorted(joined - upstream - downstream):
        if not upstream.isdisjoint(_reachable(name, reads)):
            with suppress(IPSError):  # A peer that cannot be read must not stop this asset.
                if (table := find(name)) and table.head is not None:
                    found.append(origins_of(table, MAIN, table.head))
    return found


def _reachable(start: str, edges: Mapping[str, Set[str]]) -> set[str]:
    found, unvisited = {start}, [start]
    while unvisited:
        new = edges.get(unvisited.pop(), set()) - found
        found |= new
        unvisited += new
    return found


def data_time(origins: Origins, shared: Set[tuple[str, str]]) -> int:
    """When the newest of the shared snapshots was committed, of the tables that no asset writes. Or 0."""
    return max((origin.committed_ms or 0 for key, origin in origins.items() if key in shared), default=0)


def moments(peer_times: Sequence[int], start: int | None, end: int) -> list[int]:
    """The data times between a batch's start and end at which it should stop, earliest first.

    A peer that is ahead has stopped at its own time already. But peers that run at once may each see only
    older versions of the others. So there is also the roundest time, in binary, since the slowest of them:
    a time that is rounder than any near it is the choice of every batch that passes it.
    """
    found = set(peer_times)
    first = min(filter(None, (start, *peer_times)), default=end)
    if start is not None and first < end:
        zeros = ((first - 1) ^ (end - 1)).bit_length() - 1
        found.add((end - 1) >> zeros << zeros)
    return sorted(moment for moment in found if (start or 1) <= moment < end)
