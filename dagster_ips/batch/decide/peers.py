"""Let assets that are joined downstream stop at the same snapshots, though they run at different times.

An asset's *peers* are the tables that share an upstream table with it, and that a downstream asset combines
with its target. If each of them read up to the head of a busy source, they would never reflect the same
snapshot, and the downstream asset would wait forever. So an asset that is out of step with a peer ends one
batch early, at a commit time that each can work out by itself. Needs no JVM.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import suppress

from dagster_ips.batch.decide.origins import Origins, origins_of
from dagster_ips.batch.definition import Definition
from dagster_ips.errors import IPSError
from dagster_ips.iceberg.table import MAIN, TableState


def latest_origins(
    definition: Definition, others: Iterable[Definition], find: Callable[[str], TableState | None]
) -> list[Origins]:
    """The origins of each peer's head."""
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


def commit_time(origins: Origins, shared: Set[tuple[str, str]]) -> int:
    """The latest commit time among the shared origins that no asset writes, or 0 if there is none."""
    return max((origin.committed_ms or 0 for key, origin in origins.items() if key in shared), default=0)


def stop_times(peer_times: Sequence[int], start: int | None, end: int) -> list[int]:
    """The commit times between a batch's start and end at which the batch may stop, earliest first.

    The first candidates are the times at which peers have stopped already. But peers that run at once see
    only each other's older versions. So one more candidate is the time with the most trailing zero bits
    between the slowest peer and the end. Batches with slightly different ends nearly always agree on it.
    """
    found = set(peer_times)
    first = min(filter(None, (start, *peer_times)), default=end)
    if start is not None and first < end:
        zeros = ((first - 1) ^ (end - 1)).bit_length() - 1
        found.add((end - 1) >> zeros << zeros)
    return sorted(moment for moment in found if (start or 1) <= moment < end)
