"""Write an ICDC table to the local disk, where only this process's Spark session finds it.

The folder has the layout of Iceberg's Hadoop catalog, so a table needs no registration.
"""

from __future__ import annotations

import json
import re
import shutil
import tempfile
import uuid
from functools import cache
from pathlib import Path

from pyiceberg.io.pyarrow import PyArrowFileIO

from dagster_ips.iceberg.capture import ChangeSet
from dagster_ips.iceberg.icdc import ICDCTable, write_snapshots
from dagster_ips.iceberg.schema import flatten
from dagster_ips.iceberg.table import TableState

_NAMESPACE = "icdc"
# Executors cannot open the driver's disk, so they must not be given the manifests to plan.
_PROPERTIES = {"read.data-planning-mode": "local", "read.delete-planning-mode": "local"}


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """The folder for this process's ICDC tables, which is deleted when the process ends."""
    return tempfile.TemporaryDirectory(prefix="dagster-ips-icdc-", ignore_cleanup_errors=True)


def folder() -> Path:
    return Path(_scratch().name)


def tasks_open_metadata(change: ChangeSet) -> bool:
    """Whether a task may load the table's metadata, as for an equality delete on a dropped column."""
    source = change.source
    known = {field.id for field in source.fields.values()}
    return any(
        at is not None and source.snapshots[at].summary.get("total-equality-deletes") != "0"
        for at in (change.from_snapshot, change.to_snapshot)
    ) and any(field.id not in known for each in source.schemas for field in flatten(each).values())


def create(change: ChangeSet, catalog: str, prefix: str) -> ICDCTable:
    """Write the change as a table. `catalog` is Spark's name for the folder. No data file is touched."""
    name = f"{re.sub(r'[^A-Za-z0-9_]', '_', prefix.rpartition('.')[2])[-100:]}_{uuid.uuid4().hex[:12]}"
    location = folder() / _NAMESPACE / name
    (location / "metadata").mkdir(parents=True)
    identity = {"location": f"file://{location}", "table-uuid": str(uuid.uuid4())}
    try:
        metadata = write_snapshots(
            change, TableState(name, "", identity, PyArrowFileIO()), _PROPERTIES, {}, []
        )
        (location / "metadata" / "v1.metadata.json").write_text(json.dumps(metadata))
        (location / "metadata" / "version-hint.text").write_text("1")
    except BaseException:
        shutil.rmtree(location, ignore_errors=True)
        raise
    return ICDCTable.of(catalog, f"{_NAMESPACE}.{name}", change, metadata)


def drop(table: ICDCTable) -> None:
    shutil.rmtree(folder().joinpath(*table.name.split(".")), ignore_errors=True)
