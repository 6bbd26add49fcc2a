"""One sensor for all incremental assets. It keeps no progress of its own, and starts no JVM."""

import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import dagster as dg

from dagster_ips.arguments import check_number
from dagster_ips.assets import dagster_internals
from dagster_ips.assets.incremental import VERIFY_CHECK, Incremental, incremental_assets
from dagster_ips.assets.metadata import (
    lag_seconds,
    materialization,
    ranges_json,
    snapshot_text,
    table_metadata,
)
from dagster_ips.assets.run_tags import ATTEMPT_TAG, BATCH_TAG, CODE_TAG, SERIES_TAG
from dagster_ips.assets.source import TABLE
from dagster_ips.batch.decision import Mode, Plan, decide
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.pending import Request, find_pending_work
from dagster_ips.batch.pins import pin_cursor
from dagster_ips.errors import IPSError, MissingTableError
from dagster_ips.iceberg import cursor as cursors, icdc
from dagster_ips.iceberg.extent import estimate_ranges
from dagster_ips.iceberg.schema import digest
from dagster_ips.iceberg.table import TableState
from dagster_ips.query.code_digest import code_digest
from dagster_ips.reasons import Cause

_IN_FLIGHT = [
    getattr(dg.DagsterRunStatus, name)
    for name in ("QUEUED", "NOT_STARTED", "STARTING", "STARTED", "CANCELING")
]
# Dagster ends a tick after 60 s. Past these, ranges are left out, and then assets wait for the next tick.
_SECONDS_FOR_RANGES, _SECONDS_FOR_PLANS = 10, 40
_SECONDS_BETWEEN_LAGS = 60
MAX_BACKOFF_SECONDS = 3600


def build_ips_sensor(
    selection: dg.AssetSelection | str | Sequence[Any] | None = None,
    *,
    name: str = "ips_sensor",
    io_manager_key: str = "ips",
    max_attempts: int = 5,
    backoff_seconds: float = 30,
    minimum_interval_seconds: int | None = None,
    default_status: dg.DefaultSensorStatus = dg.DefaultSensorStatus.STOPPED,
    description: str | None = "Runs incremental assets whose Iceberg sources have changed.",
    tags: Mapping[str, str] | None = None,
    **sensor_arguments: Any,
) -> dg.SensorDefinition:
    """Build a sensor that launches a run for each incremental asset whose sources are ahead of its cursors.

    Args:
        selection: The assets to run, as anything that Dagster takes for a selection. By default all the
            incremental assets that use this IO manager.
        name: The sensor's name.
        io_manager_key: The resource key of the `IPSIOManager`.
        max_attempts: After this many failures since the last success, the sensor launches a run at most once
            an hour, and none for a batch that has failed this many times.
        backoff_seconds: The wait after the first failure. It doubles with each further one, up to an hour.
            A success, or a change to the asset's definition or code, starts the count again.
        minimum_interval_seconds: The least time between two ticks. Dagster's default is 30.
        default_status: Whether the sensor runs before someone turns it on.
        description: Shown in the UI.
        tags: The sensor's own tags. Its runs do not get them.
        **sensor_arguments: Any other argument of Dagster's `@sensor`, such as `metadata` and `owners`.

    Returns:
        The sensor, to list in `Definitions`.

    Raises:
        DefinitionError: If `max_attempts` is less than 1, or `backoff_seconds` is negative.

    Example:
        ```python
        import dagster as dg
        import my_project

        import dagster_ips as ips

        sensor = ips.build_ips_sensor(
            minimum_interval_seconds=10, default_status=dg.DefaultSensorStatus.RUNNING
        )
        defs = dg.Definitions.merge(my_project.defs, dg.Definitions(sensors=[sensor]))
        ```
    """
    check_number(name, "max_attempts", max_attempts, minimum=1)
    check_number(name, "backoff_seconds", backoff_seconds)
    code_digests: dict[dg.AssetKey, str] = {}

    def evaluate(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        repository = context.repository_def
        if repository is None:
            raise IPSError(
                f"{name}: the context has no definitions. Use build_sensor_context(definitions=...)."
            )
        assets = incremental_assets(repository.assets_defs_by_key.values())
        chosen = dagster_internals.sensor_selection(sensor, repository)
        manager = getattr(context.resources, io_manager_key)
        with manager.environment(context.log, retry_timeout_seconds=1) as env:
            targets = {found.definition.table for _, found in assets.values()}
            tick = _Tick(context, env, max_attempts, backoff_seconds, targets, code_digests)
            busy = _in_flight(context, repository)
            # Starting somewhere else each minute keeps a slow catalog from starving the same assets.
            keys = [k for k in assets if k in chosen and assets[k][1].io_manager_key == io_manager_key]
            offset = int(time.time() // 60 * 37) % len(keys) if len(keys) > 100 else 0
            for key in keys[offset:] + keys[:offset]:
                tick.evaluate(*assets[key], busy.get(key))
            specs = dagster_internals.external_specs(repository)
            events = tick.source_events([spec for spec in specs if spec.metadata.get(TABLE) in tick.seen])
        for skip in tick.skips:
            context.log.info(skip)
        explanation = None if tick.requests else "\n".join(tick.skips) or "No incremental asset is selected."
        return dg.SensorResult(
            run_requests=tick.requests, skip_reason=explanation, asset_events=[*events, *tick.lags]
        )

    sensor = dg.sensor(
        name=name,
        asset_selection=dg.AssetSelection.all() if selection is None else selection,
        required_resource_keys={io_manager_key, *sensor_arguments.pop("required_resource_keys", ())},
        minimum_interval_seconds=minimum_interval_seconds,
        default_status=default_status,
        description=description,
        tags=tags,
        **sensor_arguments,
    )(evaluate)
    return sensor


def _in_flight(
    context: dg.SensorEvaluationContext, repository: dg.RepositoryDefinition
) -> dict[dg.AssetKey, str]:
    """For each asset that a queued or started run includes, that run's id."""
    busy: dict[dg.AssetKey, str] = {}
    for record in context.instance.get_run_records(dg.RunsFilter(statuses=_IN_FLIGHT)):
        run = record.dagster_run
        keys = dagster_internals.run_selection(run)
        if (
            keys is None
            and repository.has_job(run.job_name)
            and not dagster_internals.is_from_another_location(run, context)
        ):
            keys = [spec.key for spec in dagster_internals.job_specs(repository.get_job(run.job_name))]
        busy |= dict.fromkeys(keys or (), run.run_id)
    return busy


@dataclass
class _Tick:
    """One evaluation of the sensor, which reads each table once and collects requests, skips and events."""

    context: dg.SensorEvaluationContext
    env: Environment
    max_attempts: int
    backoff_seconds: float
    targets: set[str]
    code_digests: dict[dg.AssetKey, str]
    """Kept from tick to tick: code changes only when its location is loaded again."""
    started: float = field(default_factory=time.monotonic)
    requests: list[dg.RunRequest] = field(default_factory=list)
    skips: list[str] = field(default_factory=list)
    lags: list[dg.AssetObservation] = field(default_factory=list)
    seen: dict[str, TableState] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # The run plans for itself, so a reading that is a moment old can at worst launch a no-op.
        self._cached = cache(self._read)

    def _read(self, table: str) -> TableState | IPSError:
        try:
            self.seen[table] = self.env.lake.load(table)
        except IPSError as error:
            return error
        return self.seen[table]

    def _load(self, table: str) -> TableState:
        answer = self._cached(table)
        if isinstance(answer, IPSError):
            raise answer
        return answer

    def _find(self, table: str) -> TableState | None:
        return None if isinstance(self._cached(table), MissingTableError) else self._load(table)

    def _is_built(self, table: str) -> bool:
        """Whether a table has a snapshot. A first run creates its target before it publishes to it."""
        found = self._find(table)
        return found is not None and found.head is not None

    def evaluate(self, asset: dg.AssetsDefinition, incremental: Incremental, busy_run: str | None) -> None:
        definition = incremental.definition
        try:
            if time.monotonic() - self.started > _SECONDS_FOR_PLANS:
                skip: str | None = "the catalog is slow, and this tick ran out of time"
            elif unbuilt := [
                source.table
                for source in definition.sources.values()
                if source.table in self.targets and not self._is_built(source.table)
            ]:
                skip = f"waiting for the first run that builds {', '.join(unbuilt)}"
            else:
                work = find_pending_work(definition, Request(), load=self._load, find=self._find)
                plan = decide(work, self.env.sessions.time_zone())
                pin_cursor(self.env, plan, is_sensor=True)
                skip = f"run {busy_run} is in flight" if busy_run else self._request(asset, incremental, plan)
                if skip and plan.mode is not Mode.NOOP:
                    self._observe_lag(asset.key, plan)
        except Exception as error:
            skip = str(error) if isinstance(error, IPSError) else self.env.describe(error)
            self.context.log.warning(f"{definition.owner}: {skip}")
        if skip:
            self.skips.append(f"{definition.owner}: {skip}")

    def _observe_lag(self, key: dg.AssetKey, plan: Plan) -> None:
        """Report lag as an observation, because a stuck asset has no materialization to show it on."""
        seconds = lag_seconds(plan)
        if seconds >= _SECONDS_BETWEEN_LAGS:
            last = self.context.instance.fetch_observations(key, limit=1).records
            if not last or time.time() - last[0].timestamp >= _SECONDS_BETWEEN_LAGS:
                self.lags.append(dg.AssetObservation(key, metadata={"dagster_ips/lag_seconds": seconds}))

    def _request(self, asset: dg.AssetsDefinition, incremental: Incremental, plan: Plan) -> str | None:
        """Add a run request, or return the reason to skip the asset."""
        if plan.mode is Mode.NOOP or self._has_run_this_code(plan):
            return "up to date"
        if asset.key not in self.code_digests:
            self.code_digests[asset.key] = code_digest(incremental)
        batch, series = _batch_name(plan), _series_name(plan, self.code_digests[asset.key])
        failures, skip = self._backoff(series, batch)
        if skip:
            return skip
        partitions_def = asset.partitions_def
        partition = dagster_internals.last_partition_key(partitions_def) if partitions_def else None
        if partitions_def and partition is None:
            return "its partitions_def has no partition yet, and Dagster needs one for a run"
        inputs = {}
        for source in plan.sources:
            has_time = plan.mode is not Mode.REFUSED and time.monotonic() - self.started < _SECONDS_FOR_RANGES
            fields = source.table.fields
            columns = plan.definition.range_columns(source.name, fields, plan.cursor) if has_time else []
            prefix = icdc.name_prefix(self.env.icdc_namespace, plan.definition.owner, source.name)
            if incremental.inputs[source.name] == source.name:
                ranges = estimate_ranges(source.table, source.from_snapshot, source.goal, columns)
                inputs[source.name] = {
                    "from_snapshot": snapshot_text(source.from_snapshot),
                    "to_snapshot": snapshot_text(source.goal),
                    "icdc_table": f"{self.env.lake.name}.{prefix}",
                    "ranges": ranges_json(ranges),
                }
        tags = {BATCH_TAG: batch, SERIES_TAG: series, ATTEMPT_TAG: str(failures + 1)}
        self.requests.append(
            dg.RunRequest(
                # Dagster drops a request whose key a run has, and any count of runs can repeat.
                run_key=f"{batch}:{failures + 1}:{uuid.uuid4().hex[:8]}",
                asset_selection=[asset.key],
                asset_check_keys=self._checks_to_run(asset.key),
                partition_key=partition,
                run_config={"ops": {asset.op.name: {"inputs": inputs}}},
                tags={**tags, CODE_TAG: plan.definition.code_digest or ""} if plan.is_derived else tags,
            )
        )
        return None

    def _checks_to_run(self, key: dg.AssetKey) -> list[dg.AssetCheckKey] | None:
        """All the asset's checks but `verify`, which has a schedule. To Dagster, `None` means all."""
        assert self.context.repository_def
        specs = dagster_internals.check_specs(self.context.repository_def, key)
        wanted = [spec.key for spec in specs if VERIFY_CHECK not in spec.metadata]
        return wanted if len(wanted) < len(specs) else None

    def _has_run_this_code(self, plan: Plan) -> bool:
        """Code that holds the time of its import has a new digest in each process, and needs one run only."""
        if plan.reason.cause is not Cause.NEW_CODE or not (plan.cursor and plan.cursor.run_id):
            return False
        last = self.context.instance.get_run_by_id(plan.cursor.run_id)
        return last is not None and last.tags.get(CODE_TAG) == plan.definition.code_digest

    def _backoff(self, series: str, batch: str) -> tuple[int, str | None]:
        """The failures since the last success, and the reason to launch no run now, if there is one."""
        records = self.context.instance.get_run_records(
            dg.RunsFilter(tags={SERIES_TAG: series}), limit=int(min(self.max_attempts, 100))
        )
        runs = [record.dagster_run for record in records]
        # A success that left its own batch pending counts as a failure, or it would repeat on each tick.
        if not runs or (runs[0].is_success and runs[0].tags.get(BATCH_TAG) != batch):
            return 0, None
        # The tag outlives deleted runs. The count covers re-executions, which copy the tag.
        failures = max(len(runs), *(int(run.tags.get(ATTEMPT_TAG, 1)) for run in runs))
        is_exhausted = failures >= self.max_attempts
        if is_exhausted and all(run.tags.get(BATCH_TAG) == batch for run in runs):
            return failures, (
                f"gave up after {failures} attempts; see run {runs[0].run_id}. Fix the cause and materialize "
                "the asset, or wait for a new source snapshot"
            )
        cap = max(MAX_BACKOFF_SECONDS, self.backoff_seconds)
        backoff = cap if is_exhausted else min(cap, self.backoff_seconds * 2 ** min(failures - 1, 64))
        wait = (records[0].end_time or records[0].update_timestamp.timestamp()) + backoff - time.time()
        failed = f"{failures} attempts" if is_exhausted else f"attempt {failures} of {self.max_attempts}"
        skip = f"{failed} failed; trying again in {wait:.0f} s. See run {runs[0].run_id}"
        return failures, skip if wait > 0 else None

    def source_events(self, specs: list[dg.AssetSpec]) -> list[dg.AssetMaterialization]:
        """A materialization for each external table whose head is not yet recorded in Dagster."""
        latest = dagster_internals.latest_materializations(
            self.context.instance, [spec.key for spec in specs]
        )
        events = []
        for spec in specs:
            table, event = self.seen[spec.metadata[TABLE]], latest.get(spec.key)
            is_known = event is not None and (event.tags or {}).get("dagster/data_version") == str(table.head)
            # An incremental asset in another code location reports its own batches.
            is_reported = cursors.PREFIX + spec.key.to_user_string() in table.properties
            if table.head is not None and not is_reported and not is_known:
                metadata = {**table_metadata(table, table.head), "dagster_ips/snapshot": str(table.head)}
                events.append(materialization(spec.key, table.head, metadata))
        return events


def _series_name(plan: Plan, code: str) -> str:
    """An id that lasts until the cursor moves or the code changes. A rollback, seen in the log, is a move."""
    log = plan.target.snapshot_log if plan.target else []
    became_head = [entry for entry in log if entry["snapshot-id"] == plan.stored.snapshot]
    return digest([plan.definition.owner, code, plan.stored.snapshot, became_head[-1:]])


def _batch_name(plan: Plan) -> str:
    """An id that lasts while the same work is pending. The snapshot log makes it differ after a rollback."""
    log = plan.target.snapshot_log if plan.target else []
    heads = [
        (s.name, s.table.uuid, s.goal, s.table.schema_digest, s.definition.event_time) for s in plan.sources
    ]
    return digest([plan.definition.owner, plan.definition.fingerprint(None).model_dump(), heads, log[-1:]])
