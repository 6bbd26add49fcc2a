"""Drop a table along with its own files. Never a purge, which deletes whatever the manifests point at."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from urllib.parse import urlparse

from pyiceberg.manifest import ManifestFile

from dagster_ips.errors import MissingTableError
from dagster_ips.iceberg import retention
from dagster_ips.iceberg.lake import Lake
from dagster_ips.iceberg.manifests import Manifests, in_parallel, read_list
from dagster_ips.iceberg.metadata_file import logged_files
from dagster_ips.iceberg.table import TableState


def drop(lake: Lake, table: TableState) -> None:
    """Drop a table whose name is unique, as a state table's is, and delete its files.

    A file is the table's own only if the table lists it, and it lies in a folder that is named for the
    table. So a file that was imported from another table stays.
    """
    lake.require_writable(table.name)
    groups = lake.with_retries(table.name, lambda: _listed_files(table))
    metadata_files = [table.metadata_location, *logged_files(table.metadata)]
    drop_with_files(lake, table.name, groups, metadata_files, partial(_delete, table))


def drop_with_files(
    lake: Lake,
    name: str,
    groups: Iterable[Collection[str]],
    metadata_files: Collection[str],
    delete: Callable[[Collection[str]], None],
) -> None:
    """Delete each group of files, drop the table from the catalog, and then delete its metadata files.

    Each group must come before the group that lists it, so that an interrupted drop can be repeated. The
    table is dropped late, since nothing leads to its files afterwards and no credentials are vended for them.
    """
    for files in groups:
        lake.with_retries(name, partial(delete, files))
    with suppress(MissingTableError):
        lake.with_retries(name, lambda: lake.catalog.drop_table(name))
    lake.with_retries(name, partial(delete, metadata_files))


def _listed_files(table: TableState) -> list[set[str]]:
    """The data and delete files, the manifests, and the manifest lists of all the table's snapshots."""
    lists = {snapshot.manifest_list for snapshot in table.snapshots.values() if snapshot.manifest_list}
    if table.is_encrypted:
        # Encrypted manifests cannot be listed here. Without the lists, nobody can decrypt the other files.
        return [lists]
    manifests, files = dict[str, ManifestFile](), set[str]()
    for location in lists:
        with suppress(FileNotFoundError):
            manifests |= {row.manifest_path: row for row in read_list(table.io, location)}
    for manifest in manifests.values():
        with suppress(FileNotFoundError):
            files |= {file.file_path for _, file in Manifests(table).stream([manifest])}
    return [files, set(manifests), lists]


def _own_folders(table: TableState, path: str) -> list[str]:
    """The file's parent folders, up to the one named after the table. Empty if there is no such folder."""
    name, parts = table.name.rpartition(".")[2], path.split("/")[:-1]
    for depth, part in enumerate(parts):
        # A catalog may add a suffix to the name, or name the folder by the table's UUID.
        if (part.partition("-")[0] == name or part == table.uuid) and ".." not in parts:
            return ["/".join(parts[:end]) for end in range(len(parts), depth, -1)]
    return []


def _delete(table: TableState, paths: Iterable[str]) -> None:
    def delete(path: str) -> None:
        with suppress(FileNotFoundError):
            table.io.delete(path)
        if urlparse(path).scheme in ("", "file"):
            folder, _, name = path.rpartition("/")
            with suppress(OSError):
                os.remove(f"{urlparse(folder).path}/.{name}.crc")  # Hadoop's checksum.
            with suppress(OSError):
                for folder in _own_folders(table, path):
                    os.rmdir(urlparse(folder).path)

    if retention.may_delete_files(table):
        list(in_parallel(delete, [path for path in paths if _own_folders(table, path)]))
