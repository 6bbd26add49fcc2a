"""One run of a landing asset: check the checkpoint, claim the table, land, and record where it ended."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import cast

from pyspark.sql import DataFrame, SparkSession

from dagster_ips.batch import upkeep
from dagster_ips.batch.environment import Environment
from dagster_ips.errors import CheckpointError, IPSError
from dagster_ips.fault_points import FaultPoint, reach
from dagster_ips.iceberg import cursor_lookup
from dagster_ips.iceberg.commits import CatalogCommitter
from dagster_ips.iceberg.table import TableState
from dagster_ips.landing import checkpoint_checks, epochs, sink
from dagster_ips.landing.arrivals import Arrivals
from dagster_ips.landing.checkpoint import Checkpoint, read_checkpoint
from dagster_ips.landing.definition import Landing
from dagster_ips.landing.epochs import Binding, LastLandedEpoch, epoch_of
from dagster_ips.landing.secrets import redact_secrets, without_secrets
from dagster_ips.spark import sql
from dagster_ips.spark.schema_change import plan_schema_change

POLL_SECONDS = 1.0
# How long a new run waits for the previous run to stop. The sink checks an epoch and commits it in two steps,
# so two overlapping queries could both land that epoch.
TAKEOVER_SECONDS = 5.0


@dataclass(frozen=True)
class Landed:
    """What has arrived since the run last reported."""

    table: TableState
    snapshot: int | None
    arrivals: Arrivals
    is_last: bool


@dataclass(frozen=True)
class _Start:
    """The table and the checkpoint as a run found them, and the epoch after which the run lands."""

    table: TableState | None
    binding: Binding | None
    checkpoint: Checkpoint
    landed: LastLandedEpoch
    adopted_mismatch: str | None = None
    """The mismatch that the user's adoption overrides."""


def land(
    env: Environment, landing: Landing, function: Callable[[SparkSession], object], *, adopt: bool
) -> Generator[Landed, None, None]:
    """Land the function's stream. Yields once at the end and, with `run_seconds`, after each micro-batch."""
    with without_secrets(env, landing.table):
        spark = env.sessions.get(landing.table)
        rows = function(spark)
        if getattr(rows, "isStreaming", None) is not True:
            raise IPSError(
                f"{landing.table}: the function returned a {type(rows).__name__} that is not a streaming "
                "DataFrame. Return one from spark.readStream, and do not start it."
            )
        yield from _Run(env, landing, spark, adopt).land(cast(DataFrame, rows))


class _Run:
    """One run's state. The run owns the table while the binding holds its token."""

    def __init__(self, env: Environment, landing: Landing, spark: SparkSession, adopt: bool) -> None:
        self.env, self.landing, self.spark, self.adopt = env, landing, spark, adopt
        self.name = sql.table(env.lake.name, landing.table)
        # The token has a random suffix, because a step's retries share their run's id.
        self.token = f"{env.run_id}/{uuid.uuid4().hex[:8]}"
        self.reported = epochs.NO_EPOCH
        self.unreported = Arrivals()
        self.last_seen: int | None = None
        """The newest snapshot that is known to hold all the epochs before it."""

    def land(self, rows: DataFrame) -> Iterator[Landed]:
        start = self._check()
        if start.binding is None or start.binding.run is None:
            yield from self._stream(rows, start)
        else:
            self.env.log.info(f"{self.landing.table}: taking over from run {start.binding.run}.")
            self._record(start.binding.model_copy(update={"run": self.token}))
            time.sleep(TAKEOVER_SECONDS)
            table = self._load()
            # An older run that ended at the same moment may have overwritten this run's claim.
            is_free = (binding := epochs.read_binding(table)) is not None and binding.run is None
            if is_free or self._is_ours(table):
                yield from self._stream(rows, self._check())
        table = self._load()
        if self._run_upkeep(table):
            table = self._load()
        yield Landed(table, table.head, self.unreported, is_last=True)

    def _run_upkeep(self, table: TableState) -> list[str]:
        """Compact and expire after the stream has stopped.

        While it runs, upkeep would delay noticing a takeover.
        """
        has_landed = self.reported != epochs.NO_EPOCH
        if not (has_landed and upkeep.is_on(self.env, table.name, table.properties)):
            return []
        binding = epochs.read_binding(table)
        is_free = binding is not None and binding.run is None
        return upkeep.run_due_steps(self.env, table, epochs.needed_snapshots(table)) if is_free else []

    def _load(self) -> TableState:
        return self.env.lake.load(self.landing.table)

    def _check(self) -> _Start:
        """Find where the run starts, or raise if the checkpoint does not match. Nothing is written."""
        name = self.landing.table
        after = self.env.lake.find(name)
        for _ in range(5):
            table = after
            checkpoint = read_checkpoint(self.spark, self.landing.checkpoint)
            binding = epochs.read_binding(table) if table else None
            landed = epochs.last_landed_epoch(table, binding) if table else LastLandedEpoch()
            cause = checkpoint_checks.mismatch(self.landing, table, binding, landed, checkpoint)
            # Read again if another run has claimed the table or landed a batch in the meantime.
            after = self.env.lake.find(name)
            is_same_claim = binding == (epochs.read_binding(after) if after else None)
            if is_same_claim and (not cause or (after and after.head) == (table and table.head)):
                break
        if table and cursor_lookup.upstream_cursor(table, table.head):
            raise IPSError(f"{name}: an incremental asset owns this table. Land in another table.")
        if cause and not self.adopt:
            raise CheckpointError(f"{name}: {cause}")
        has_planned = landed == LastLandedEpoch(checkpoint.query, checkpoint.planned)
        epoch = checkpoint.planned if has_planned else checkpoint.committed
        return _Start(table, binding, checkpoint, LastLandedEpoch(checkpoint.query, epoch), cause)

    def _stream(self, rows: DataFrame, start: _Start) -> Iterator[Landed]:
        query = start.landed.query
        claim = self._claim(rows, start)
        table = self._load()
        if not self._is_ours(table):
            return
        self.last_seen = next((s.id for s in epochs.snapshots_of(table, query)), None)
        if self.last_seen is None and claim.epoch > epochs.NO_EPOCH:
            self.last_seen = claim.snapshot
        try:
            with sink.stream_into(
                self.spark, rows, self.name, self.landing, table.properties, self.token
            ) as stream:
                query, has_ended = stream.id, False
                while not has_ended:
                    has_ended = stream.wait(POLL_SECONDS)
                    table = self._load()
                    if not self._is_ours(table):
                        break
                    yield from self._report(table, query)
                else:
                    if stream.failure:
                        raise stream.failure
            yield from self._report(self._load(), query)
        finally:
            self._release(claim.model_copy(update={"query": query}))

    def _claim(self, rows: DataFrame, start: _Start) -> Binding:
        """Create or evolve the table to fit the stream, and bind it to the checkpoint and to this run."""
        landing, landed = self.landing, start.landed
        change = plan_schema_change(
            landing.table,
            start.table,
            rows.schema,
            partition_by=landing.partition_by,
            former_partition_by=start.binding.partition_by if start.binding else (),
            properties=landing.table_properties,
        )
        if change.replaced:
            raise IPSError(
                f"{landing.table}: the stream's columns {list(change.replaced)} no longer fit the table's "
                "types, and landed rows cannot be rebuilt. Cast them to the table's types, or rename them."
            )
        table = change.apply(self.spark, self.env.lake)
        reach(FaultPoint.LANDING_CHECKED)
        if start.adopted_mismatch:
            cause = start.adopted_mismatch.split(". ")[0]
            self.env.log.warning(f"{landing.table}: adopting the checkpoint, although {cause}.")
        # The sink skips an epoch only if it finds its snapshot, which may have expired.
        is_hidden = landed.epoch > start.checkpoint.committed and not epochs.snapshots_of(table, landed.query)
        if landed.query and (start.adopted_mismatch or is_hidden):
            table = self._commit_marker(table, landed)
        claim = epochs.bind(table, landed, landing.partition_by, self.token)
        # If another run has claimed the table since the check, leave it the claim. This run has not waited
        # for that run to stop.
        if epochs.read_binding(self._load()) == start.binding:
            self._record(claim)
        return claim

    def _commit_marker(self, table: TableState, landed: LastLandedEpoch) -> TableState:
        if table.format_version < 3 and self.env.lake.can_commit(table):
            CatalogCommitter(self.env.lake).append_empty(table, landed.marker)
        else:
            sink.commit_marker(self.spark, self.name, landed)
        table = self._load()
        if [epoch_of(snapshot) for snapshot in epochs.snapshots_of(table, landed.query)] != [landed.epoch]:
            raise CheckpointError(
                f"{table.name}: this version of Spark cannot record the checkpoint's batch in a table of "
                "this format version, so nothing was landed. Run once with Spark 4."
            )
        return table

    def _record(self, binding: Binding) -> None:
        self.spark.catalog.refreshTable(self.name)
        properties = sql.table_properties({epochs.BINDING: binding.model_dump_json()})
        self.spark.sql(f"ALTER TABLE {self.name} SET {properties}")

    def _is_ours(self, table: TableState) -> bool:
        binding = epochs.read_binding(table)
        if binding is None:
            raise CheckpointError(
                f"{table.name}: the table was recreated, or lost the property {epochs.BINDING}, while this "
                "run was landing. Run again."
            )
        if binding.run != self.token:
            self.env.warn_once("takeover", f"{table.name}: a newer run has taken over, so this one ends.")
        return binding.run == self.token

    def _fault(self, table: TableState, query: str | None) -> str | None:
        """The cause and the remedy, if rows have gone missing or landed twice during the run."""
        return checkpoint_checks.epochs_out_of_order(table, query) or checkpoint_checks.break_in_history(
            table, query, self.last_seen
        )

    def _report(self, table: TableState, query: str) -> Iterator[Landed]:
        if cause := self._fault(table, query):
            raise CheckpointError(f"{table.name}: {cause}")
        for snapshot in reversed(epochs.snapshots_of(table, query)):
            if snapshot.summary.get(epochs.RUN) != self.token or epoch_of(snapshot) <= self.reported:
                continue
            self.reported, self.last_seen = epoch_of(snapshot), snapshot.id
            self.env.lake.with_retries(table.name, partial(self.unreported.add, table, snapshot))
            self.env.log.info(
                f"{table.name}: batch {self.reported} landed {snapshot.count('added-records'):,} rows."
            )
            if self.unreported.rows_overflowing:
                self.env.warn_once(
                    "overflow",
                    f"{table.name}: some event times are so far from 1970 that Iceberg's hours "
                    "overflow. Their rows have landed, but a filter on the event time may miss them. Set "
                    "such times to NULL in the function.",
                )
            if self.landing.run_seconds is not None:
                arrivals, self.unreported = self.unreported, Arrivals()
                yield Landed(table, snapshot.id, arrivals, is_last=False)

    def _release(self, claim: Binding) -> None:
        """Record the end of the run. The next run is correct without it, so a failure here is only logged."""
        try:
            table = self._load()
            binding = epochs.read_binding(table)
            if binding and binding.run == self.token and (landed := epochs.last_landed_epoch(table, claim)):
                ended = epochs.bind(table, landed, claim.partition_by, None)
                self._record(ended.model_copy(update={"fault": self._fault(table, claim.query)}))
        except Exception as error:
            cause = redact_secrets(self.env.describe(error))
            self.env.log.warning(
                f"{self.landing.table}: the end of the run was not recorded ({cause}). "
                f"The next run will wait {TAKEOVER_SECONDS:g} s before it starts."
            )
