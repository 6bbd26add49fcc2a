"""Create an ICDC table in one commit, for REST services that do not register tables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dagster_ips.errors import IPSError
from dagster_ips.iceberg.lake import Lake
from dagster_ips.iceberg.metadata_file import Update
from dagster_ips.iceberg.schema import flatten
from dagster_ips.iceberg.table import TableState


def spec_ids(source: TableState) -> dict[int, int]:
    """The new id of each of the source's specs: the service counts from 0, and leaves no gaps."""
    return {old: new for new, old in enumerate(source.specs)}


def create(lake: Lake, staged: TableState, source: TableState, metadata: Mapping[str, Any]) -> None:
    if any(field.type == "variant" for field in source.fields.values()):
        raise IPSError(
            f"{source.name}: a variant column needs a catalog that registers tables, and {lake.name!r} does "
            "not. Allow the register endpoint for the ICDC namespace."
        )
    schema_ids = {schema["schema-id"]: new for new, schema in enumerate(source.schemas)}
    current = schema_ids[source.schema_id]
    updates: list[Update] = [
        {"action": "assign-uuid", "uuid": staged.uuid},
        {"action": "upgrade-format-version", "format-version": metadata["format-version"]},
        *({"action": "add-schema", "schema": {**s, "schema-id": i}} for i, s in enumerate(source.schemas)),
    ]
    for old, new in spec_ids(source).items():
        # The service validates a spec against the current schema, which may have dropped the spec's column.
        needed = {part["source-id"] for part in source.specs[old]}
        matching = (s for s in reversed(source.schemas) if needed <= {f.id for f in flatten(s).values()})
        schema_id = schema_ids[next(matching, source.schema)["schema-id"]]
        updates += [
            {"action": "set-current-schema", "schema-id": schema_id},
            {"action": "add-spec", "spec": {"spec-id": new, "fields": source.specs[old]}},
        ]
    updates += [
        {"action": "set-current-schema", "schema-id": current},
        {"action": "set-default-spec", "spec-id": spec_ids(source)[metadata["default-spec-id"]]},
        {"action": "add-sort-order", "sort-order": {"order-id": 0, "fields": []}},
        {"action": "set-default-sort-order", "sort-order-id": -1},
        {"action": "set-location", "location": staged.location},
        {"action": "set-properties", "updates": metadata["properties"]},
        *({"action": "add-snapshot", "snapshot": {**s, "schema-id": current}} for s in metadata["snapshots"]),
        *({"action": "set-snapshot-ref", "ref-name": name, **ref} for name, ref in metadata["refs"].items()),
    ]
    lake.commit(staged, [{"type": "assert-create"}], updates)

    created = lake.load(staged.name)
    specs_match = all(created.specs.get(new) == source.specs[old] for old, new in spec_ids(source).items())
    if created.fields != source.fields or not specs_match:
        raise IPSError(
            f"{source.name}: catalog {lake.name!r} renumbered the fields of its ICDC table, so the files "
            "would read as other columns. Allow the register endpoint for the ICDC namespace."
        )
