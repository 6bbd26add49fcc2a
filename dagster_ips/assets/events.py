"""Tell Dagster what a batch did: which partitions it materialized, and from which upstream versions."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import dagster as dg

from dagster_ips.assets import dagster_internals, partitions, summary
from dagster_ips.assets.io_manager import Published
from dagster_ips.assets.metadata import DATA_VERSION, partition_metadata
from dagster_ips.assets.task import BatchReport
from dagster_ips.batch.decide.decision import Mode
from dagster_ips.batch.definition import Definition
from dagster_ips.spark.row_counts import PartitionValues, RowCounts

MAX_MARKED_PARTITIONS = 1000
"""The most partitions that one batch materializes, not counting a backfill's.

Each event takes about 13 ms.
"""


def step_output(
    context: dg.AssetExecutionContext, table: str, snapshot: int | None, metadata: Mapping[str, Any]
) -> dg.Output[Published]:
    """The event that ends a step, and materializes the run's own partitions."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dg.BetaWarning)  # For data_version.
        return dg.Output(
            Published(table),
            output_name=context.op_execution_context.output_for_asset_key(context.asset_key),
            metadata=metadata,
            data_version=dg.DataVersion(str(snapshot)),
        )


@dataclass(frozen=True)
class Reporter:
    """Yields the events of one asset's batches. The context may be that of another step of the run."""

    context: dg.AssetExecutionContext
    asset: dg.AssetsDefinition
    definition: Definition
    requested: Sequence[str]
    """The partitions of a backfill, which Dagster expects to see materialized."""

    @cached_property
    def spec(self) -> dg.AssetSpec:
        return dagster_internals.specs(self.asset)[0]

    def events(self, batch: BatchReport) -> Iterator[Any]:
        """The batch's materializations and, after the last batch, the Output of the asset's own step."""
        context = self.context
        output = step_output(context, self.definition.table, batch.snapshot, self._metadata(batch))
        is_deferred = batch.is_logged or dagster_internals.are_events_deferred(context.run)
        if batch.is_last and not self.spec.partitions_def and not is_deferred:
            yield output
            return
        if not batch.is_logged:
            added = dagster_internals.added_metadata(context)
            yield from self.materializations(replace(batch, metadata={**batch.metadata, **added}))
        if batch.is_last:
            with dagster_internals.deferring_events(context.run):
                yield output

    def materializations(self, batch: BatchReport) -> list[dg.AssetMaterialization]:
        batch = replace(batch, metadata=self._metadata(batch))
        tags = {**self._provenance(), DATA_VERSION: str(batch.snapshot)}
        marked = list(self._partition_events(batch, tags))
        return marked or [dg.AssetMaterialization(self.spec.key, metadata=batch.metadata, tags=tags)]

    def _metadata(self, batch: BatchReport) -> Mapping[str, Any]:
        if batch.is_idle:
            for last in self.context.instance.fetch_materializations(self.spec.key, limit=1).records:
                return summary.with_last_batch(batch.metadata, last)
        return batch.metadata

    def _partition_events(
        self, batch: BatchReport, tags: Mapping[str, str]
    ) -> Iterator[dg.AssetMaterialization]:
        """A materialization for each partition that the batch changed, brought up to date, or was asked for.

        Changed partitions come last, so that the asset's latest materialization is one of them.
        """
        if self.spec.partitions_def is None:
            return
        values, is_full, is_last = batch.changed_values, batch.mode is Mode.FULL, batch.is_last
        changed = partitions.changed_keys(self.spec.partitions_def, values)
        is_complete = values is None or values.is_complete
        are_exact = values is None or values.are_counts_exact
        caught_up = self._out_of_date(is_full) if (is_last or is_full) and is_complete else []
        keys = [*(key for key in caught_up if key not in changed), *changed][-MAX_MARKED_PARTITIONS:]
        requested = set(self.requested if is_last else ()).difference(keys)
        keys = [*(key for key in self.requested if key in requested), *keys]
        unchanged = [key for key in keys if key not in changed] if is_complete else []
        instance, asset = self.context.instance, self.spec.key
        versions = dagster_internals.latest_tag(instance, asset, DATA_VERSION, unchanged) if unchanged else {}
        for key in keys:
            is_known = are_exact if key in changed else is_complete
            rows = changed.get(key, RowCounts()) if is_known else None
            yield dg.AssetMaterialization(
                asset,
                partition=key,
                metadata=partition_metadata(batch.metadata, key, rows),
                tags={**tags, DATA_VERSION: versions.get(key, tags[DATA_VERSION])},
            )

    def report_start(self) -> None:
        """Show the partitions that are behind their upstream as running, and as failed if the run fails."""
        if self._plans_partitions and not self.definition.linger_seconds:
            own = self._own_events()
            self._report_planned([key for key in self._behind_upstream(own) if key in own])

    def report_blocked(self, changed: PartitionValues | None) -> None:
        """Show as failed the partitions of a batch that an audit stopped."""
        if self._plans_partitions and self.spec.partitions_def:
            self._report_planned(list(partitions.changed_keys(self.spec.partitions_def, changed)))

    @property
    def _plans_partitions(self) -> bool:
        return bool(self.spec.partitions_def) and dagster_internals.are_events_deferred(self.context.run)

    def _report_planned(self, keys: Sequence[str]) -> None:
        for key in keys[-MAX_MARKED_PARTITIONS:]:
            dagster_internals.report_planned(self.context, key)

    def _out_of_date(self, is_full: bool) -> list[str]:
        """The partitions that are now up to date, but that Dagster shows as missing, stale or failed."""
        if self.spec.partitions_def is None:
            return []
        definition, own = self.definition, self._own_events()
        planned = dagster_internals.latest_event_ids(self.context.instance, self.spec.key, planned=True)
        due = {key for key, event in planned.items() if event > own.get(key, 0)}
        keys = self.spec.partitions_def.get_partition_keys()
        # If the target starts late, ignores deletes or waits for a watermark, an empty partition may be one
        # that was never read, and so is not up to date.
        is_whole = not (definition.is_partial or definition.strategy.needs_watermark)
        due.update(key for key in self._behind_upstream(own) if is_whole or key in own)
        if is_whole:
            due.update(key for key in keys if is_full or key not in own)
        return [key for key in keys if key in due]

    def _own_events(self) -> Mapping[str, int]:
        return dagster_internals.latest_event_ids(self.context.instance, self.spec.key)

    def _behind_upstream(self, own: Mapping[str, int]) -> list[str]:
        """The partitions that are older than the source's partition with the same key."""
        context, behind = self.context, set[str]()
        for source in dagster_internals.input_keys(
            self.asset, self.asset.op.ins.keys() & self.definition.sources.keys()
        ):
            theirs = dagster_internals.latest_event_ids(context.instance, source)
            behind.update(key for key, event in theirs.items() if event > own.get(key, 0))
        keys = self.spec.partitions_def.get_partition_keys() if self.spec.partitions_def and behind else ()
        return [key for key in keys if key in behind]

    def _provenance(self) -> dict[str, str]:
        """The tags with which Dagster tracks staleness by data version, and not by materialization time.

        A partition gets no tags if an upstream asset is unpartitioned. Otherwise each commit to that asset
        would mark the partition as stale.
        """
        context, parents = self.context, [dep.asset_key for dep in self.spec.deps]
        if self.spec.partitions_def and not all(
            dagster_internals.is_partitioned(context.job_def, key) for key in parents
        ):
            return {}
        tags = {
            "dagster/code_version": self.spec.code_version or context.run.run_id,
            "dagster/data_version_is_user_provided": "true",
        }
        for key in parents:
            version, event_id = "INITIAL", "NULL"
            for record in (
                context.instance.fetch_materializations(key, limit=1).records
                or context.instance.fetch_observations(key, limit=1).records
            ):
                event = record.asset_materialization or record.asset_observation
                version, event_id = (
                    ((event and event.tags) or {}).get(DATA_VERSION, version),
                    str(record.storage_id),
                )
            tags[f"dagster/input_data_version/{key.to_user_string()}"] = version
            tags[f"dagster/input_event_pointer/{key.to_user_string()}"] = event_id
        return tags
