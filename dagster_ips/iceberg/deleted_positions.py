"""Find the rows that a change's position delete files delete, by reading those files on the driver.

Spark replaces a data file's delete file with one that repeats the earlier positions. Without this module, a
batch must scan the data file twice, with the old deletes and with the new ones, and compare the results.
"""

from __future__ import annotations

from collections.abc import Mapping

import pyarrow as pa

from dagster_ips.iceberg.capture import FileSet, Pair
from dagster_ips.iceberg.deletes import DeleteIndex, read_position_deletes
from dagster_ips.iceberg.manifests import Entry
from dagster_ips.iceberg.table import TableState

Positions = Mapping[str, set[int]]
"""Row positions, by the path of their data file."""

_MAX_NEW_POSITIONS = 100_000


def newly_deleted(table: TableState, pair: Pair) -> Positions | None:
    """The positions that are deleted after the change and were live before it. `pair` has `same_files`.

    Returns `None` if the change also restores a row, or if the deletes are too many or cannot be read here.
    """
    deletes = list({delete.key: delete for delete in (*pair.before.deletes, *pair.after.deletes)}.values())
    if any(delete.is_equality_delete for delete in deletes):
        return None
    read = read_position_deletes(table, deletes, ["file_path", "pos"])
    if len(read) < len(deletes):
        return None
    by_key = {delete.key: _by_path(rows) for delete, rows in read.items()}

    def deleted(side: FileSet) -> dict[str, set[int]]:
        index = DeleteIndex(table, side.deletes)

        def of_file(data: Entry) -> set[int]:
            return {at for each in index.applying_to(data) for at in by_key[each.key].get(data.path, ())}

        return {data.path: of_file(data) for data in side.data}

    before, after = deleted(pair.before), deleted(pair.after)
    if before.keys() != after.keys() or any(before[path] - after[path] for path in before):
        return None
    new = {path: after[path] - before[path] for path in after}
    return new if sum(map(len, new.values())) <= _MAX_NEW_POSITIONS else None


def _by_path(rows: pa.Table) -> dict[str, list[int]]:
    grouped = rows.unify_dictionaries().group_by("file_path").aggregate([("pos", "list")])
    return dict(zip(grouped["file_path"].to_pylist(), grouped["pos_list"].to_pylist(), strict=True))
