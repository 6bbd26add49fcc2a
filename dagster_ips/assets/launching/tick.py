"""One evaluation of the sensor: plan each asset, and launch it or say why not."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter

import dagster as dg

from dagster_ips.assets import dagster_internals, run_tags
from dagster_ips.assets.incremental import Incremental
from dagster_ips.assets.launching.backoff import Backoff, batch_id, retry_series_id
from dagster_ips.assets.launching.groups import Groups, Launch
from dagster_ips.assets.launching.requests import checks_to_run, planned_inputs
from dagster_ips.assets.launching.tables import Tables
from dagster_ips.assets.metadata import lag_seconds
from dagster_ips.batch.decide.decision import Mode, Plan, decide
from dagster_ips.batch.decide.pending import find_pending_work
from dagster_ips.batch.decide.request import Request
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.pins import pin_cursor
from dagster_ips.batch.state import quarantine
from dagster_ips.errors import IPSError
from dagster_ips.iceberg import cursor_lookup
from dagster_ips.phases import Phase
from dagster_ips.query.identity.code_digest import code_digest
from dagster_ips.reasons import Cause, Reason

# Dagster ends a tick after 60 s. After 10 s, run config omits the ranges. After 40 s, the remaining assets
# wait for the next tick.
_SECONDS_FOR_RANGES, _SECONDS_FOR_PLANS = 10, 40
# An asset whose batches take longer than this would hold up the other assets of a shared run.
_SLOW_SECONDS = 30
_MIN_LAG_SECONDS, _MIN_LAG_SECONDS_IN_A_RUN, _MAX_LAG_INTERVAL_SECONDS = 60, 600, 3600
_UP_TO_DATE = "up to date"


@dataclass
class Tick:
    context: dg.SensorEvaluationContext
    env: Environment
    tables: Tables
    assets: Mapping[dg.AssetKey, tuple[dg.AssetsDefinition, Incremental]]
    """All the incremental assets of the code location."""
    busy: Mapping[dg.AssetKey, str]
    backoff: Backoff
    one_run_per_asset: bool
    has_remote_driver: bool
    """With a remote driver, slow assets share a run too, because each run would start a cluster."""
    code_digests: dict[dg.AssetKey, str]
    """Cached across ticks, because code changes only when its location is reloaded."""
    groups: Groups = field(default_factory=Groups)
    lines: dict[dg.AssetKey, str] = field(default_factory=dict)
    """For each asset, a line that says whether it was launched, and why."""
    warnings: list[str] = field(default_factory=list)
    lags: list[dg.AssetObservation] = field(default_factory=list)
    _launched: set[dg.AssetKey] = field(default_factory=set)
    _started: float = field(default_factory=time.monotonic)

    def evaluate(self, keys: Sequence[dg.AssetKey]) -> None:
        """Plan the assets in the given order. Then launch or skip each one, upstream assets first."""
        targets = {incremental.definition.table for _, incremental in self.assets.values()}
        planned = {}
        for key in keys:
            with self._reporting_errors(key):
                planned[key] = self._plan(key, targets)
        graph = {key: sorted(self._upstream(key)) for key in sorted(planned)}
        for key in (key for key in TopologicalSorter(graph).static_order() if key in planned):
            plan, unbuilt = planned[key]
            with self._reporting_errors(key):
                self.lines[key] = self._decide(key, plan, unbuilt)
                if plan and plan.mode is not Mode.NOOP and key not in self._launched:
                    self._observe_lag(key, plan)

    def report(self, warned: set[str]) -> str:
        """Log each asset's line, and return one line for the tick.

        Dagster prints the result on every tick, and prints the log too, except its debug lines. So an error
        is a warning only when it is not in `warned`, which holds the errors of the previous tick.
        """
        for warning in self.warnings:
            if warning not in warned:
                self.context.log.warning(warning)
        warned.clear()
        warned.update(self.warnings)
        lines = {key: f"{key.to_user_string()}: {line}" for key, line in sorted(self.lines.items())}
        for key, line in lines.items():
            self.context.log.log(logging.INFO if key in self._launched else logging.DEBUG, line)
        others = [line for key, line in lines.items() if self.lines[key] != _UP_TO_DATE]
        if (count := len(lines) - len(others)) > 1:
            return " | ".join([*others, f"{count} assets: {_UP_TO_DATE}"])
        return " | ".join(lines.values()) or "No incremental asset is selected."

    @contextmanager
    def _reporting_errors(self, key: dg.AssetKey) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            text = str(error) if isinstance(error, IPSError) else self.env.describe(error)
            self.lines[key] = " ".join(text.split())
            self.warnings.append(f"{key.to_user_string()}: {text}")

    def _upstream(self, key: dg.AssetKey) -> set[dg.AssetKey]:
        asset, incremental = self.assets[key]
        return dagster_internals.input_keys(asset, incremental.inputs.values())

    def _has_time(self, seconds: float) -> bool:
        return time.monotonic() - self._started < seconds

    def _plan(self, key: dg.AssetKey, targets: Collection[str]) -> tuple[Plan | None, list[str]]:
        """The asset's next batch, or no plan and the source tables that have not been built yet."""
        definition, tables = self.assets[key][1].definition, self.tables
        if not self._has_time(_SECONDS_FOR_PLANS):
            raise IPSError("the catalog is slow, and this tick ran out of time")
        # Load the target before its sources. Otherwise its cursor could be ahead of the loaded sources.
        tables.read(definition.table)
        for lookup in definition.lookups.values():
            tables.read(lookup.table, lookup.catalog)  # Only to report its snapshot to Dagster.
        sources = {source.full_name: source for source in definition.sources.values()}
        if unbuilt := [table for table in sources if table in targets and not tables.is_built(table)]:
            for table in sources.keys() - unbuilt:
                tables.load(sources[table])  # Raises if an external source is missing.
            return None, unbuilt
        work = find_pending_work(definition, Request(), load=tables.load, find=tables.find)
        plan = decide(work, self.env.sessions.time_zone())
        pin_cursor(self.env, plan, is_sensor=True)
        with suppress(IPSError):  # The sensor may lack permission to read the quarantine table.
            if plan.mode is Mode.NOOP and quarantine.is_behind(self.env, plan):
                reason = Reason(Cause.NEW_AUDITS, "its quarantine table is out of date")
                plan = replace(plan, mode=Mode.INCREMENTAL, reason=reason)
        return plan, []

    def _decide(self, key: dg.AssetKey, plan: Plan | None, unbuilt: Sequence[str]) -> str:
        if key in self.busy:
            running = sorted(each.to_user_string() for each in self._upstream(key) if each in self.busy)
            in_flight = f"run {self.busy[key]} is in flight"
            return f"waiting for {', '.join(running)}; {in_flight}" if running else in_flight
        pending = plan if plan and plan.mode is not Mode.NOOP and not self._has_run_this_code(plan) else None
        if pending and not self.busy.keys().isdisjoint(self._upstream(key)):
            # The running upstream asset has compacted its table or added columns, and is about to publish its
            # batch. Wait for that batch.
            is_early = pending.has_only_compactions or pending.reason.cause is Cause.NEW_SOURCE_SCHEMA
            pending = None if is_early else pending
        launched = [self.assets[each][1].definition.table for each in self._upstream(key) & self._launched]
        if pending or launched:
            launch = self._launch(key, plan, batch_id(pending) if pending else None)
            if isinstance(launch, str):
                return launch
            if self.groups.add(launch, launched, unbuilt):
                self._launched.add(key)
                return f"launched; {pending.reason.text}" if pending else "launched, to follow its upstream"
        if plan and plan.reason.cause is Cause.WAITING:
            return plan.reason.text
        awaited = [
            each.to_user_string() + (f" (run {self.busy[each]})" if each in self.busy else "")
            for each in sorted(self._upstream(key))
            if each in self.busy or self.lines.get(each, _UP_TO_DATE) != _UP_TO_DATE
        ]
        if awaited:
            return f"waiting for {', '.join(awaited)}"
        return f"waiting for the first run that builds {', '.join(unbuilt)}" if unbuilt else _UP_TO_DATE

    def _launch(self, key: dg.AssetKey, plan: Plan | None, batch: str | None) -> Launch | str:
        """The asset's entry in a run, or the reason to skip the asset."""
        asset, incremental = self.assets[key]
        definition = incremental.definition
        if key not in self.code_digests:
            self.code_digests[key] = code_digest(incremental)
        target = self.tables.find(definition.table)
        stored = (
            plan.stored if plan else cursor_lookup.find_latest(target, definition.owners) if target else None
        )
        series = retry_series_id(
            definition.owner, self.code_digests[key], target, stored.snapshot if stored else None
        )
        failures, skip = self.backoff.check(asset, series, batch)
        if skip:
            return skip
        if asset.partitions_def and dagster_internals.last_partition_key(asset.partitions_def) is None:
            return "its partitions_def has no partition yet, and Dagster needs one for a run"
        inputs = planned_inputs(self.env, plan, lambda: self._has_time(_SECONDS_FOR_RANGES)) if plan else {}
        repository = self.context.repository_def
        assert repository
        ops = [asset.op, *dagster_internals.check_ops(repository, checks_to_run(repository, key))]
        follows_upstream = not self._launched.isdisjoint(self._upstream(key))
        return Launch(
            asset,
            definition,
            inputs={name: inputs.get(name, {}) for name in incremental.inputs.values()},
            batch=batch,
            series=series,
            attempt=failures + 1,
            resource_keys={name for op in ops for name in op.required_resource_keys},
            runs_alone=(
                self.one_run_per_asset
                # A retry runs alone, unless an upstream batch in the same run may bring the fix.
                or (failures > 0 and not follows_upstream)
                or definition.linger_seconds > 0
                # Missing config would fail the whole run.
                or any(map(dagster_internals.requires_config, ops))
                or (not self.has_remote_driver and self._is_slow(key))
            ),
        )

    def _is_slow(self, key: dg.AssetKey) -> bool:
        """Whether the asset's last batch was incremental, and slow even without start-up and upkeep."""
        last = dagster_internals.latest_materializations(self.context.instance, [key]).get(key)
        metadata = {name: entry.value for name, entry in last.metadata.items()} if last else {}
        phases = (
            metadata.get(f"dagster_ips/seconds/{phase.value}")
            for phase in Phase
            if phase not in (Phase.STARTUP, Phase.UPKEEP)
        )
        seconds = sum(value for value in phases if isinstance(value, float))
        return metadata.get("dagster_ips/mode") == Mode.INCREMENTAL.value and seconds > _SLOW_SECONDS

    def _has_run_this_code(self, plan: Plan) -> bool:
        """Whether the sensor has already run the asset for this digest of its code.

        Code that stores the time of its import has a different digest in each process, so the sensor's digest
        never matches the one that the run recorded. Such code must not be launched on every tick.
        """
        if plan.reason.cause is not Cause.NEW_CODE or not (plan.cursor and plan.cursor.run_id):
            return False
        last, definition = self.context.instance.get_run_by_id(plan.cursor.run_id), plan.definition
        return (
            last is not None
            and run_tags.value_for(last, run_tags.CODE_TAG, definition.owner) == definition.code_digest
        )

    def _observe_lag(self, key: dg.AssetKey, plan: Plan) -> None:
        """Report lag as an observation, because a stuck asset has no materialization to show it on.

        The lag doubles between observations, so that they do not bury the asset's last batch in the UI.
        """
        seconds = lag_seconds(plan)
        if seconds >= (_MIN_LAG_SECONDS_IN_A_RUN if key in self.busy else _MIN_LAG_SECONDS):
            last = self.context.instance.fetch_observations(key, limit=1).records
            if not last or self.backoff.now - last[0].timestamp >= min(
                seconds / 2, _MAX_LAG_INTERVAL_SECONDS
            ):
                self.lags.append(dg.AssetObservation(key, metadata={"dagster_ips/lag_seconds": seconds}))
