"""The tables that one tick reads, each once, and the events that report their new snapshots."""

from __future__ import annotations

from collections.abc import Sequence

import dagster as dg

from dagster_ips.assets import dagster_internals
from dagster_ips.assets.metadata import DATA_VERSION, materialization, table_metadata
from dagster_ips.assets.source import TABLE
from dagster_ips.errors import IPSError, MissingTableError
from dagster_ips.iceberg import cursor as cursors
from dagster_ips.iceberg.lake import Lake
from dagster_ips.iceberg.table import TableState


class Tables:
    """The run plans for itself, so a reading that is a moment old can at worst launch a no-op."""

    def __init__(self, lake: Lake) -> None:
        self._lake = lake
        self._answers: dict[str, TableState | IPSError] = {}

    def read(self, table: str) -> TableState | IPSError:
        if table not in self._answers:
            try:
                self._answers[table] = self._lake.load(table)
            except IPSError as error:
                self._answers[table] = error
        return self._answers[table]

    def load(self, table: str) -> TableState:
        if isinstance(answer := self.read(table), IPSError):
            raise answer
        return answer

    def find(self, table: str) -> TableState | None:
        return None if isinstance(self.read(table), MissingTableError) else self.load(table)

    def is_built(self, table: str) -> bool:
        """Whether a table has a snapshot. A first run creates its target before it publishes to it."""
        found = self.find(table)
        return found is not None and found.head is not None

    def source_events(
        self, instance: dg.DagsterInstance, specs: Sequence[dg.AssetSpec]
    ) -> list[dg.AssetMaterialization]:
        """A materialization for each external table that was read, if Dagster has no record of its head."""
        answers = ((spec.key, self._answers.get(spec.metadata.get(TABLE, ""))) for spec in specs)
        seen = {key: table for key, table in answers if isinstance(table, TableState)}
        latest, events = dagster_internals.latest_materializations(instance, list(seen)), []
        for key, table in seen.items():
            is_known = key in latest and (latest[key].tags or {}).get(DATA_VERSION) == str(table.head)
            # An incremental asset in another code location reports its own batches.
            is_reported = cursors.PREFIX + key.to_user_string() in table.properties
            if table.head is not None and not is_reported and not is_known:
                metadata = {**table_metadata(table, table.head), "dagster_ips/snapshot": str(table.head)}
                events.append(materialization(key, table.head, metadata))
        return events
