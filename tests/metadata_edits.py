"""Give a table metadata that only another engine, or another clock, would write."""

import copy
import json
import uuid
from contextlib import contextmanager, suppress

from dagster_ips.iceberg.locator import PARSE_ERRORS
from dagster_ips.iceberg.table import write_bytes


@contextmanager
def edited_metadata(lake, table):
    state = lake.state(table)
    metadata = copy.deepcopy(state.metadata)
    yield metadata
    location = f"{state.metadata_folder}/00050-{uuid.uuid4()}.metadata.json"
    write_bytes(state.io, location, json.dumps(metadata).encode())
    lake.access.catalog.drop_table(state.name)
    with suppress(*PARSE_ERRORS):
        lake.access.catalog.register_table(state.name, location)


def stamp_last_commit_ahead(lake, table, seconds=90):
    with edited_metadata(lake, table) as metadata:
        metadata["last-updated-ms"] += seconds * 1000
        for key in ("snapshot-log", "snapshots"):
            metadata[key][-1]["timestamp-ms"] += seconds * 1000
