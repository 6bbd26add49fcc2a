"""Create an ICDC table in one commit, for REST services that do not register tables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table import update as change
from pyiceberg.table.snapshots import Snapshot
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER

from dagster_ips.errors import IPSError
from dagster_ips.iceberg.lake import Lake
from dagster_ips.iceberg.schema import flatten
from dagster_ips.iceberg.table import TableState


def spec_ids(source: TableState) -> dict[int, int]:
    """The ids that the service will give the source's specs: it counts from 0, and leaves no gaps."""
    return {old: new for new, old in enumerate(source.specs)}


def create(lake: Lake, staged: TableState, source: TableState, metadata: Mapping[str, Any]) -> None:
    if any(field.type == "variant" for field in source.fields.values()):
        raise IPSError(
            f"{source.name}: a variant column needs a catalog that registers tables, and {lake.name!r} does "
            "not. Allow the register endpoint for the ICDC namespace."
        )
    schema_ids = {schema["schema-id"]: new for new, schema in enumerate(source.schemas)}
    current = schema_ids[source.schema_id]
    updates: list[change.TableUpdate] = [
        change.AssignUUIDUpdate.model_validate({"uuid": staged.uuid}),
        change.UpgradeFormatVersionUpdate.model_validate({"format-version": metadata["format-version"]}),
    ]
    for new, schema in enumerate(source.schemas):
        updates.append(change.AddSchemaUpdate(schema=Schema.model_validate({**schema, "schema-id": new})))
    for old, new in spec_ids(source).items():
        # A spec is checked against the current schema, which may have lost the spec's column since.
        needed = {part["source-id"] for part in source.specs[old]}
        holding = (s for s in reversed(source.schemas) if needed <= {f.id for f in flatten(s).values()})
        updates += [
            _use_schema(schema_ids[next(holding, source.schema)["schema-id"]]),
            change.AddPartitionSpecUpdate(
                spec=PartitionSpec.model_validate({"spec-id": new, "fields": source.specs[old]})
            ),
        ]
    updates += [
        _use_schema(current),
        change.SetDefaultSpecUpdate.model_validate(
            {"spec-id": spec_ids(source)[metadata["default-spec-id"]]}
        ),
        change.AddSortOrderUpdate.model_validate({"sort-order": UNSORTED_SORT_ORDER}),
        change.SetDefaultSortOrderUpdate.model_validate({"sort-order-id": -1}),
        change.SetLocationUpdate(location=staged.location),
        change.SetPropertiesUpdate(updates=metadata["properties"]),
    ]
    for snapshot in metadata["snapshots"]:
        updates.append(
            change.AddSnapshotUpdate(snapshot=Snapshot.model_validate({**snapshot, "schema-id": current}))
        )
    for name, ref in metadata["refs"].items():
        updates.append(change.SetSnapshotRefUpdate.model_validate({"ref-name": name, **ref}))
    lake.commit(staged, [change.AssertCreate()], updates)

    made = lake.load(staged.name)
    if made.fields != source.fields or any(
        made.specs.get(new) != source.specs[old] for old, new in spec_ids(source).items()
    ):
        raise IPSError(
            f"{source.name}: catalog {lake.name!r} renumbered the fields of its ICDC table, so the files "
            "would read as other columns. Allow the register endpoint for the ICDC namespace."
        )


def _use_schema(schema_id: int) -> change.SetCurrentSchemaUpdate:
    return change.SetCurrentSchemaUpdate.model_validate({"schema-id": schema_id})
