"""Load each table once in a tick, and report new snapshots of external tables to Dagster."""

from __future__ import annotations

from collections.abc import Sequence

import dagster as dg

from dagster_ips.assets import dagster_internals
from dagster_ips.assets.metadata import DATA_VERSION, materialization, table_metadata
from dagster_ips.assets.source import TABLE, catalog_in
from dagster_ips.batch.catalogs import CatalogConfig, Catalogs
from dagster_ips.batch.definition import SourceDefinition
from dagster_ips.errors import CatalogTimeoutError, IPSError, MissingTableError
from dagster_ips.iceberg import cursor as cursors
from dagster_ips.iceberg.table import TableState


class Tables:
    """A cache of table metadata.

    A run plans its own batch, so a stale entry at worst launches a no-op run.
    """

    def __init__(self, catalogs: Catalogs) -> None:
        self._catalogs = catalogs
        self._results: dict[tuple[str, str], TableState | IPSError] = {}
        self._timeouts: dict[str, IPSError] = {}

    def read(self, table: str, catalog: CatalogConfig | None = None) -> TableState | IPSError:
        lake = self._catalogs.open(catalog, table)
        if (lake.name, table) not in self._results:
            try:
                self._results[lake.name, table] = self._timeouts.get(lake.name) or lake.load(table)
            except CatalogTimeoutError as error:
                # A timeout on each of this catalog's other tables would use up the tick.
                self._results[lake.name, table] = self._timeouts[lake.name] = error
            except IPSError as error:
                self._results[lake.name, table] = error
        return self._results[lake.name, table]

    @property
    def are_cheap_to_poll(self) -> bool:
        """Whether every table came from a SQL catalog that answered. A service may throttle or bill polls."""
        return all(
            isinstance(result, TableState | MissingTableError) and self._catalogs.lakes[catalog].is_sql
            for (catalog, _), result in self._results.items()
        )

    def load(self, source: SourceDefinition) -> TableState:
        if isinstance(result := self.read(source.table, source.catalog), IPSError):
            raise result
        return result

    def find(self, table: str) -> TableState | None:
        if isinstance(result := self.read(table), MissingTableError):
            return None
        if isinstance(result, IPSError):
            raise result
        return result

    def is_built(self, table: str) -> bool:
        """Whether a table has a snapshot. A first run creates its target before it publishes to it."""
        found = self.find(table)
        return found is not None and found.head is not None

    def source_events(
        self, instance: dg.DagsterInstance, specs: Sequence[dg.AssetSpec]
    ) -> list[dg.AssetMaterialization]:
        """A materialization for each external table that was loaded, unless Dagster has recorded its head."""
        results = ((spec.key, self._result_for(spec)) for spec in specs)
        seen = {key: table for key, table in results if isinstance(table, TableState)}
        latest, events = dagster_internals.latest_materializations(instance, list(seen)), []
        for key, table in seen.items():
            is_known = key in latest and (latest[key].tags or {}).get(DATA_VERSION) == str(table.head)
            # An incremental asset in another code location reports its own batches.
            is_reported = cursors.PREFIX + key.to_user_string() in table.properties
            if table.head is not None and not is_reported and not is_known:
                metadata = {**table_metadata(table, table.head), "dagster_ips/snapshot": str(table.head)}
                events.append(materialization(key, table.head, metadata))
        return events

    def _result_for(self, spec: dg.AssetSpec) -> TableState | IPSError | None:
        catalog = catalog_in(spec.metadata)
        try:
            name = catalog.resolved_name() if catalog else self._catalogs.own.name
        except IPSError as error:
            return error
        return self._results.get((name, spec.metadata.get(TABLE, "")))
