"""Find the files that differ between two snapshots, from metadata alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from pyiceberg.manifest import ManifestFile

from dagster_ips.iceberg.deletes import DeleteIndex, are_exact
from dagster_ips.iceberg.history import segments
from dagster_ips.iceberg.manifests import DATA, DELETES, Entry, Manifests, live_files, live_rows
from dagster_ips.iceberg.table import Snapshot, TableState


@dataclass(frozen=True)
class FileSet:
    """A snapshot restricted to some of its data files, with the delete files that apply to them."""

    whole: tuple[ManifestFile, ...] = ()
    """Manifests that belong with all their entries, and so are never decoded."""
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
    """Part of a change: the rows of `after`, less the rows of `before`."""

    before: FileSet
    after: FileSet
    same_files: bool = False
    """The two sides hold the same data files, and differ only in their deletes."""

    def must_read(self, side: FileSet) -> bool:
        """Among the same files only deleted rows can differ, so a side with no deletes says nothing."""
        return side.files > 0 and (bool(side.deletes) or not self.same_files)


@dataclass(frozen=True)
class ChangeSet:
    """The change between two snapshots is the sum of its pairs."""

    manifests: Manifests
    from_snapshot: int | None
    to_snapshot: int | None
    pairs: tuple[Pair, ...]
    main: FileSet
    """At least the added rows, and at most the rows at `to_snapshot`."""
    is_one_step: bool = True
    """No row is added by one pair and removed by another."""

    @property
    def source(self) -> TableState:
        return self.manifests.table

    @property
    def is_append_only(self) -> bool:
        return not any(pair.before.files for pair in self.pairs)

    @property
    def sides(self) -> list[FileSet]:
        """What must be read to know the changed rows."""
        return [side for pair in self.pairs for side in (pair.before, pair.after) if pair.must_read(side)]


def capture_whole(manifests: Manifests, snapshot: int | None) -> ChangeSet:
    whole = FileSet((*manifests.of(snapshot, DATA).values(), *manifests.of(snapshot, DELETES).values()))
    return ChangeSet(manifests, None, snapshot, (Pair(FileSet(), whole),) if whole.files else (), whole)


def capture(manifests: Manifests, start_exclusive: int | None, end_inclusive: int | None) -> ChangeSet:
    if start_exclusive is None:
        return capture_whole(manifests, end_inclusive)
    stretches = segments(manifests.table, start_exclusive, end_inclusive, partial(_may_keep_rows, manifests))
    steps = [step for a, b in stretches if (step := _diff(manifests, a, b))[0]]
    ends = manifests, start_exclusive, end_inclusive
    if len(steps) <= 1:
        return ChangeSet(*ends, *(steps[0] if steps else ((), FileSet())))
    pairs = _fold(manifests, [pair for step, _ in steps for pair in step])
    if not any(pair.before.files for pair in pairs):
        # Had a delete file here reached the rows of an earlier step, that would be a pair with a `before`.
        return ChangeSet(*ends, pairs, _joined([pair.after for pair in pairs]))
    # Comparing the two ends rereads whatever was compacted, and yet can be the smaller of the two.
    direct = ChangeSet(*ends, *_diff(*ends))
    stepwise = ChangeSet(*ends, pairs, direct.main, is_one_step=False)
    return min(direct, stepwise, key=lambda change: sum(side.rows for side in change.sides))


def _may_keep_rows(manifests: Manifests, compaction: Snapshot) -> bool:
    """False where the manifest lists' counts show that a `replace` snapshot changed the live rows.

    A delete file may name rows that are gone already, so the counts only bound how many it removes.
    """
    (rows_before, deletes_before), (rows, deletes) = (
        [sum(map(live_rows, manifests.of(snapshot, content).values())) for content in (DATA, DELETES)]
        for snapshot in (compaction.parent, compaction.id)
    )
    if rows > rows_before or deletes > deletes_before:
        return False
    if rows == rows_before:  # Deletes that went with nothing in their place may have brought rows back.
        return bool(deletes) or not deletes_before
    has_equality_deletes = manifests.table.total(compaction.parent, "total-equality-deletes") > 0
    return has_equality_deletes or rows >= rows_before - deletes_before


def _diff(manifests: Manifests, a: int | None, b: int | None) -> tuple[tuple[Pair, ...], FileSet]:
    """The pairs and the main side for any two snapshots, related or not."""
    removed, whole, added = _differing(manifests, a, b, DATA)
    dropped_deletes, whole_deletes, new_deletes = _differing(manifests, a, b, DELETES)
    after = _restrict(manifests, b, added, whole)
    pairs = [Pair(_restrict(manifests, a, removed), after)] if removed or after.files else []
    # Delete files that went away count too: a rollback brings their rows back.
    changed = [*dropped_deletes, *new_deletes, *manifests.entries(whole_deletes)]
    if not changed:
        return tuple(pairs), after
    index = DeleteIndex(manifests.table, changed, read_paths=True)

    def hit(snapshot: int | None, skip: Iterable[Entry]) -> list[Entry]:
        candidates = manifests.entries(filter(index.may_reach, manifests.of(snapshot, DATA).values()))
        skipped = set(skip)
        return [e for e in candidates if e not in skipped and any(index.applying_to(e))]

    hit_before, hit_after = hit(a, removed), hit(b, [*added, *manifests.entries(whole)])
    if hit_after:
        is_unique = len({entry.path for entry in hit_after}) == len(hit_after)
        if is_unique and not dropped_deletes and are_exact(manifests.table, a, b, changed):
            # Older deletes would only cancel, at the price of a second scan.
            new = dict.fromkeys(delete for entry in hit_after for delete in index.applying_to(entry))
            sides = FileSet(data=tuple(hit_before)), FileSet(data=tuple(hit_after), deletes=tuple(new))
        else:
            sides = _restrict(manifests, a, hit_before), _restrict(manifests, b, hit_after)
        pairs.append(Pair(*sides, is_unique))
    main = _restrict(manifests, b, [*added, *hit_after], whole) if dropped_deletes and hit_after else after
    return tuple(pairs), main


def _differing(
    manifests: Manifests, a: int | None, b: int | None, content: int
) -> tuple[list[Entry], list[ManifestFile], list[Entry]]:
    """Files only in `a`; manifests wholly new in `b`; other files only in `b`. Shared manifests stay shut."""
    old, new = manifests.of(a, content), manifests.of(b, content)
    gone = [manifest for path, manifest in old.items() if path not in new]
    newest_gone = max((manifest.sequence_number for manifest in gone), default=-1)
    arrived = [manifest for path, manifest in new.items() if path not in old]
    whole = [manifest for manifest in arrived if manifest.min_sequence_number > newest_gone]
    mixed = [manifest for manifest in arrived if manifest.min_sequence_number <= newest_gone]
    removed, added = _cancel(manifests.entries(gone), manifests.entries(mixed))
    return removed, whole, added


def _cancel(before: Sequence[Entry], after: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Both sides without the files that they share, as multisets."""
    waiting: dict[object, list[Entry]] = defaultdict(list)
    for entry in before:
        waiting[entry.key].append(entry)
    added = []
    for entry in after:
        if twins := waiting.get(entry.key):
            twins.pop()
        else:
            added.append(entry)
    return [entry for twins in waiting.values() for entry in twins], added


def _restrict(
    manifests: Manifests, snapshot: int | None, data: Sequence[Entry], whole: Sequence[ManifestFile] = ()
) -> FileSet:
    ages = [*(entry.sequence_number for entry in data), *(m.min_sequence_number for m in whole)]
    if not ages:
        return FileSet()
    oldest = min(ages)
    recent = [m for m in manifests.of(snapshot, DELETES).values() if m.sequence_number >= oldest]
    deletes: dict[Entry, None] = {}
    if recent:
        index = DeleteIndex(manifests.table, manifests.entries(recent))
        deletes = {d: None for entry in (*data, *manifests.entries(whole)) for d in index.applying_to(entry)}
    return FileSet(tuple(whole), tuple(data), tuple(deletes))


def _fold(manifests: Manifests, pairs: Sequence[Pair]) -> tuple[Pair, ...]:
    """Join the pairs that have no delete files, so that a file added and later removed is never read."""
    plain = [pair for pair in pairs if not (pair.before.deletes or pair.after.deletes)]
    whole = [manifest for pair in plain for manifest in pair.after.whole]
    before = [entry for pair in plain for entry in pair.before.data]
    after = [entry for pair in plain for entry in pair.after.data]
    if before:
        before, after = _cancel(before, [*after, *manifests.entries(whole)])
        whole = []
    folded = Pair(FileSet(data=tuple(before)), FileSet(tuple(whole), tuple(after)))
    rest = tuple(pair for pair in pairs if pair.before.deletes or pair.after.deletes)
    return (folded, *rest) if before or folded.after.files else rest


def _joined(sides: Sequence[FileSet]) -> FileSet:
    if len(sides) == 1:
        return sides[0]
    return FileSet(
        tuple(manifest for side in sides for manifest in side.whole),
        tuple(entry for side in sides for entry in side.data),
        tuple({delete.key: delete for side in sides for delete in side.deletes}.values()),
    )
