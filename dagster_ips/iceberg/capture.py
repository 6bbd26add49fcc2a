"""Find the files that differ between two snapshots, from metadata alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

from pyiceberg.manifest import ManifestFile

from dagster_ips.iceberg.deletes import DeleteIndex, are_exact
from dagster_ips.iceberg.history import segments
from dagster_ips.iceberg.manifests import DATA, DELETES, Entry, Manifests, live_files, live_rows
from dagster_ips.iceberg.table import Snapshot, TableState


@dataclass(frozen=True)
class FileSet:
    """A snapshot restricted to some of its data files, with the delete files that apply to them."""

    whole: tuple[ManifestFile, ...] = ()
    """Manifests whose entries all belong to the set, and so are never decoded."""
    data: tuple[Entry, ...] = ()
    deletes: tuple[Entry, ...] = ()

    @property
    def data_manifests(self) -> list[ManifestFile]:
        return [manifest for manifest in self.whole if manifest.content == DATA]

    @property
    def files(self) -> int:
        return len(self.data) + sum(map(live_files, self.data_manifests))

    @property
    def rows(self) -> int:
        return sum(entry.rows for entry in self.data) + sum(map(live_rows, self.data_manifests))

    @property
    def delete_files(self) -> int:
        return len(self.deletes) + sum(live_files(m) for m in self.whole if m.content == DELETES)


@dataclass(frozen=True)
class Pair:
    """Part of a change: the rows of `after` minus the rows of `before`."""

    before: FileSet
    after: FileSet
    same_files: bool = False
    """The two sides hold the same data files, and differ only in their deletes."""

    def must_read(self, side: FileSet) -> bool:
        """Whether a side must be scanned. With `same_files`, only a side that has delete files must."""
        return side.files > 0 and (bool(side.deletes) or not self.same_files)


@dataclass(frozen=True)
class ChangeSet:
    """The files that differ between two snapshots. The change in rows is the sum over `pairs`."""

    manifests: Manifests
    from_snapshot: int | None
    to_snapshot: int | None
    pairs: tuple[Pair, ...]
    main: FileSet
    """The ICDC table's main branch: at least the added rows, and at most the rows at `to_snapshot`."""
    is_one_step: bool = True
    """No row is added by one pair and removed by another."""

    @property
    def source(self) -> TableState:
        return self.manifests.table

    @property
    def is_append_only(self) -> bool:
        return not any(pair.before.files for pair in self.pairs)

    @property
    def has_copied_rows(self) -> bool:
        """Whether the files may hold rows that were only rewritten, or were added and then removed again."""
        return not self.is_one_step or any(pair.before.files and not pair.same_files for pair in self.pairs)

    @property
    def sides(self) -> list[FileSet]:
        """The file sets that must be read to find the changed rows."""
        return [side for pair in self.pairs for side in (pair.before, pair.after) if pair.must_read(side)]


def capture_snapshot(manifests: Manifests, snapshot: int | None) -> ChangeSet:
    """A whole snapshot as a change that adds every row."""
    whole = FileSet((*manifests.of(snapshot, DATA).values(), *manifests.of(snapshot, DELETES).values()))
    return ChangeSet(manifests, None, snapshot, (Pair(FileSet(), whole),) if whole.files else (), whole)


def capture_sample(manifests: Manifests, snapshot: int | None, files: int, rng: Random) -> ChangeSet:
    """A random sample of up to `files` data files of a snapshot, opening at most that many manifests."""
    live = [manifest for manifest in manifests.of(snapshot, DATA).values() if live_files(manifest)]
    if len(live) > files:
        live = list(
            {m.manifest_path: m for m in rng.choices(live, list(map(live_files, live)), k=files)}.values()
        )
    entries = manifests.entries(live)
    chosen = _restrict(manifests, snapshot, rng.sample(entries, min(files, len(entries))))
    return ChangeSet(manifests, None, snapshot, (Pair(FileSet(), chosen),) if chosen.files else (), chosen)


def capture(manifests: Manifests, start_exclusive: int | None, end_inclusive: int | None) -> ChangeSet:
    """The change between two snapshots, leaving out compactions where the lineage allows."""
    if start_exclusive is None:
        return capture_snapshot(manifests, end_inclusive)
    spans = segments(manifests.table, start_exclusive, end_inclusive, partial(_may_keep_rows, manifests))
    steps = [step for a, b in spans if (step := _diff(manifests, a, b))[0]]
    ends = manifests, start_exclusive, end_inclusive
    if len(steps) <= 1:
        return ChangeSet(*ends, *(steps[0] if steps else ((), FileSet())))
    pairs = _merge_pairs(manifests, [pair for step, _ in steps for pair in step])
    if not any(pair.before.files for pair in pairs):
        # No delete file here applies to an earlier step's rows, or some pair would have a `before`.
        return ChangeSet(*ends, pairs, _union([pair.after for pair in pairs]))
    # A direct diff of the two snapshots rereads whatever was compacted, but can still be smaller.
    direct = ChangeSet(*ends, *_diff(*ends))
    stepwise = ChangeSet(*ends, pairs, direct.main, is_one_step=False)
    return min(direct, stepwise, key=lambda change: sum(side.rows for side in change.sides))


def _may_keep_rows(manifests: Manifests, compaction: Snapshot) -> bool:
    """Whether a `replace` snapshot can have left the live rows unchanged, going by the manifest lists.

    A delete file may name rows that are gone already, so the counts only bound how many it removes.
    """
    (rows_before, deletes_before), (rows, deletes) = (
        [sum(map(live_rows, manifests.of(snapshot, content).values())) for content in (DATA, DELETES)]
        for snapshot in (compaction.parent, compaction.id)
    )
    if rows > rows_before or deletes > deletes_before:
        return False
    if rows == rows_before:  # Dropping all delete files with no rewrite may have restored rows.
        return bool(deletes) or not deletes_before
    has_equality_deletes = manifests.table.total(compaction.parent, "total-equality-deletes") > 0
    return has_equality_deletes or rows >= rows_before - deletes_before


def _diff(manifests: Manifests, a: int | None, b: int | None) -> tuple[tuple[Pair, ...], FileSet]:
    """The pairs, and the ICDC table's main branch, for any two snapshots, whether or not they are related."""
    removed, whole, added = _diff_manifests(manifests, a, b, DATA)
    dropped_deletes, whole_deletes, new_deletes = _diff_manifests(manifests, a, b, DELETES)
    after = _restrict(manifests, b, added, whole)
    pairs = [Pair(_restrict(manifests, a, removed), after)] if removed or after.files else []
    # Removed delete files count too: a rollback restores the rows that they deleted.
    changed = [*dropped_deletes, *new_deletes, *manifests.entries(whole_deletes)]
    if not changed:
        return tuple(pairs), after
    index = DeleteIndex(manifests.table, changed, read_paths=True)

    def affected(snapshot: int | None, skip: Iterable[Entry]) -> list[Entry]:
        candidates = manifests.entries(filter(index.may_apply_to, manifests.of(snapshot, DATA).values()))
        skipped = set(skip)
        return [e for e in candidates if e not in skipped and any(index.applying_to(e))]

    affected_before, affected_after = affected(a, removed), affected(b, [*added, *manifests.entries(whole)])
    if affected_after:
        is_unique = len({entry.path for entry in affected_after}) == len(affected_after)
        if is_unique and not dropped_deletes and are_exact(manifests.table, a, b, changed):
            # Older delete files apply to both sides and cancel out, so leaving them out saves a second scan.
            new = dict.fromkeys(delete for entry in affected_after for delete in index.applying_to(entry))
            sides = (
                FileSet(data=tuple(affected_before)),
                FileSet(data=tuple(affected_after), deletes=tuple(new)),
            )
        else:
            sides = _restrict(manifests, a, affected_before), _restrict(manifests, b, affected_after)
        pairs.append(Pair(*sides, is_unique))
    main = (
        _restrict(manifests, b, [*added, *affected_after], whole)
        if dropped_deletes and affected_after
        else after
    )
    return tuple(pairs), main


def _diff_manifests(
    manifests: Manifests, a: int | None, b: int | None, content: int
) -> tuple[list[Entry], list[ManifestFile], list[Entry]]:
    """Returns the files only in `a`, the manifests wholly new in `b`, and the other files only in `b`.

    A manifest that both snapshots share is not read.
    """
    old, new = manifests.of(a, content), manifests.of(b, content)
    dropped = [manifest for path, manifest in old.items() if path not in new]
    newest_dropped = max((manifest.sequence_number for manifest in dropped), default=-1)
    new_only = [manifest for path, manifest in new.items() if path not in old]
    whole = [manifest for manifest in new_only if manifest.min_sequence_number > newest_dropped]
    mixed = [manifest for manifest in new_only if manifest.min_sequence_number <= newest_dropped]
    removed, added = _without_shared(manifests.entries(dropped), manifests.entries(mixed))
    return removed, whole, added


def _without_shared(before: Sequence[Entry], after: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Both sides without the files that they share, as multisets."""
    unmatched: dict[object, list[Entry]] = defaultdict(list)
    for entry in before:
        unmatched[entry.key].append(entry)
    added = []
    for entry in after:
        if matches := unmatched.get(entry.key):
            matches.pop()
        else:
            added.append(entry)
    return [entry for matches in unmatched.values() for entry in matches], added


def _restrict(
    manifests: Manifests, snapshot: int | None, data: Sequence[Entry], whole: Sequence[ManifestFile] = ()
) -> FileSet:
    """These data files of a snapshot, with the delete files that apply to them."""
    if not data and not whole:
        return FileSet()
    oldest = min([*(entry.sequence_number for entry in data), *(m.min_sequence_number for m in whole)])
    recent = [m for m in manifests.of(snapshot, DELETES).values() if m.sequence_number >= oldest]
    deletes: dict[Entry, None] = {}
    if recent:
        index = DeleteIndex(manifests.table, manifests.entries(recent))
        deletes = {d: None for entry in (*data, *manifests.entries(whole)) for d in index.applying_to(entry)}
    return FileSet(tuple(whole), tuple(data), tuple(deletes))


def _merge_pairs(manifests: Manifests, pairs: Sequence[Pair]) -> tuple[Pair, ...]:
    """Merge the pairs that have no delete files, so that a file added and later removed is never read."""
    plain = [pair for pair in pairs if not (pair.before.deletes or pair.after.deletes)]
    whole = [manifest for pair in plain for manifest in pair.after.whole]
    before = [entry for pair in plain for entry in pair.before.data]
    after = [entry for pair in plain for entry in pair.after.data]
    if before:
        before, after = _without_shared(before, [*after, *manifests.entries(whole)])
        whole = []
    merged = Pair(FileSet(data=tuple(before)), FileSet(tuple(whole), tuple(after)))
    rest = tuple(pair for pair in pairs if pair.before.deletes or pair.after.deletes)
    return (merged, *rest) if before or merged.after.files else rest


def _union(sides: Sequence[FileSet]) -> FileSet:
    if len(sides) == 1:
        return sides[0]
    return FileSet(
        tuple(manifest for side in sides for manifest in side.whole),
        tuple(entry for side in sides for entry in side.data),
        tuple({delete.key: delete for side in sides for delete in side.deletes}.values()),
    )
