"""One evaluation of the sensor: plan each asset, and launch it or say why not."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter

import dagster as dg

from dagster_ips.assets import dagster_internals, run_tags
from dagster_ips.assets.incremental import Incremental
from dagster_ips.assets.launching.backoff import Backoff, batch_name, series_name
from dagster_ips.assets.launching.groups import Groups, Launch
from dagster_ips.assets.launching.in_flight import SLOW_SECONDS
from dagster_ips.assets.launching.requests import checks_to_run, planned_inputs
from dagster_ips.assets.launching.tables import Tables
from dagster_ips.assets.metadata import lag_seconds
from dagster_ips.batch.decide.decision import Mode, Plan, decide
from dagster_ips.batch.decide.pending import Request, find_pending_work
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.pins import pin_cursor
from dagster_ips.batch.state import quarantine
from dagster_ips.errors import IPSError
from dagster_ips.iceberg import cursor as cursors
from dagster_ips.phases import Phase
from dagster_ips.query.identity.code_digest import code_digest
from dagster_ips.reasons import Cause, Reason

# Dagster ends a tick after 60 s. Past these, ranges are left out, and then assets wait for the next tick.
_SECONDS_FOR_RANGES, _SECONDS_FOR_PLANS = 10, 40
_SECONDS_BETWEEN_LAGS = 60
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
    code_digests: dict[dg.AssetKey, str]
    """Kept from tick to tick: code changes only when its location is loaded again."""
    groups: Groups = field(default_factory=Groups)
    lines: dict[dg.AssetKey, str] = field(default_factory=dict)
    """What becomes of each asset, in words."""
    warnings: list[str] = field(default_factory=list)
    lags: list[dg.AssetObservation] = field(default_factory=list)
    _launched: set[dg.AssetKey] = field(default_factory=set)
    _started: float = field(default_factory=time.monotonic)

    def evaluate(self, keys: Sequence[dg.AssetKey]) -> None:
        """Plan the assets in this order. Then decide on each, after those upstream of it."""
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
        """The next batch, or else the sources that are yet to be built."""
        definition, tables = self.assets[key][1].definition, self.tables
        if not self._has_time(_SECONDS_FOR_PLANS):
            raise IPSError("the catalog is slow, and this tick ran out of time")
        tables.read(definition.table)  # Before its sources, or it could be ahead of them.
        for lookup in definition.lookups.values():
            tables.read(lookup.table, lookup.catalog)  # Only to report its snapshot.
        sources = {source.full_name: source for source in definition.sources.values()}
        if unbuilt := [table for table in sources if table in targets and not tables.is_built(table)]:
            for table in sources.keys() - unbuilt:
                tables.load(sources[table])  # A run could not make up for one that is missing.
            return None, unbuilt
        work = find_pending_work(definition, Request(), load=tables.load, find=tables.find)
        plan = decide(work, self.env.sessions.time_zone())
        pin_cursor(self.env, plan, is_sensor=True)
        with suppress(IPSError):  # The sensor needs no right to that table.
            if plan.mode is Mode.NOOP and quarantine.is_behind(self.env, plan):
                reason = Reason(Cause.NEW_AUDITS, "its quarantine table is out of date")
                plan = replace(plan, mode=Mode.INCREMENTAL, reason=reason)
        return plan, []

    def _decide(self, key: dg.AssetKey, plan: Plan | None, unbuilt: Sequence[str]) -> str:
        if key in self.busy:
            ahead = sorted(each.to_user_string() for each in self._upstream(key) if each in self.busy)
            return (
                f"waiting for {', '.join(ahead)}; " if ahead else ""
            ) + f"run {self.busy[key]} is in flight"
        pending = plan if plan and plan.mode is not Mode.NOOP and not self._has_run_this_code(plan) else None
        if pending and not self.busy.keys().isdisjoint(self._upstream(key)):
            # The upstream's upkeep or its new columns, which its batch is about to follow.
            is_early = pending.has_only_compactions or pending.reason.cause is Cause.NEW_SOURCE_SCHEMA
            pending = None if is_early else pending
        launched = [self.assets[each][1].definition.table for each in self._upstream(key) & self._launched]
        if pending or launched:
            launch = self._launch(key, plan, batch_name(pending) if pending else None)
            if isinstance(launch, str):
                return launch
            if self.groups.add(launch, launched, unbuilt):
                self._launched.add(key)
                return f"launched; {pending.reason.text}" if pending else "launched, to follow its upstream"
        awaited = [
            each.to_user_string() + (f" (run {self.busy[each]})" if each in self.busy else "")
            for each in sorted(self._upstream(key))
            if each in self.busy or self.lines.get(each, _UP_TO_DATE) != _UP_TO_DATE
        ]
        if awaited:
            return f"waiting for {', '.join(awaited)}"
        return f"waiting for the first run that builds {', '.join(unbuilt)}" if unbuilt else _UP_TO_DATE

    def _launch(self, key: dg.AssetKey, plan: Plan | None, batch: str | None) -> Launch | str:
        """The asset's part in a run, or the reason to skip it."""
        asset, incremental = self.assets[key]
        definition = incremental.definition
        if key not in self.code_digests:
            self.code_digests[key] = code_digest(incremental)
        target = self.tables.find(definition.table)
        stored = plan.stored if plan else cursors.find_latest(target, definition.owners) if target else None
        series = series_name(
            definition.owner, self.code_digests[key], target, stored.snapshot if stored else None
        )
        failures, skip = self.backoff.check(asset, series, batch)
        if skip:
            return skip
        if asset.partitions_def and dagster_internals.last_partition_key(asset.partitions_def) is None:
            return "its partitions_def has no partition yet, and Dagster needs one for a run"
        seen = planned_inputs(self.env, plan, lambda: self._has_time(_SECONDS_FOR_RANGES)) if plan else {}
        repository = self.context.repository_def
        assert repository
        ops = [asset.op, *dagster_internals.check_ops(repository, checks_to_run(repository, key))]
        follows = not self._launched.isdisjoint(self._upstream(key))
        return Launch(
            asset,
            definition,
            inputs={name: seen.get(name, {}) for name in incremental.inputs.values()},
            batch=batch,
            series=series,
            attempt=failures + 1,
            resource_keys={name for op in ops for name in op.required_resource_keys},
            runs_alone=(
                self.one_run_per_asset
                or (failures > 0 and not follows)  # Its upstream's next batch may bring the fix.
                or definition.linger_seconds > 0
                or any(map(dagster_internals.requires_config, ops))  # Dagster would refuse the whole run.
                or self._is_slow(key)
            ),
        )

    def _is_slow(self, key: dg.AssetKey) -> bool:
        """Whether the asset's last batch was incremental, and slow even without start-up and upkeep."""
        last = dagster_internals.latest_materializations(self.context.instance, [key]).get(key)
        facts = {name: entry.value for name, entry in last.metadata.items()} if last else {}
        phases = (
            facts.get(f"dagster_ips/seconds/{phase.value}")
            for phase in Phase
            if phase not in (Phase.STARTUP, Phase.UPKEEP)
        )
        seconds = sum(value for value in phases if isinstance(value, float))
        return facts.get("dagster_ips/mode") == Mode.INCREMENTAL.value and seconds > SLOW_SECONDS

    def _has_run_this_code(self, plan: Plan) -> bool:
        """Code that holds the time of its import has a new digest in each process, and needs one run only."""
        if plan.reason.cause is not Cause.NEW_CODE or not (plan.cursor and plan.cursor.run_id):
            return False
        last, definition = self.context.instance.get_run_by_id(plan.cursor.run_id), plan.definition
        return (
            last is not None
            and run_tags.value_for(last, run_tags.CODE_TAG, definition.owner) == definition.code_digest
        )

    def _observe_lag(self, key: dg.AssetKey, plan: Plan) -> None:
        """Report lag as an observation, because a stuck asset has no materialization to show it on."""
        seconds = lag_seconds(plan)
        if seconds >= _SECONDS_BETWEEN_LAGS:
            last = self.context.instance.fetch_observations(key, limit=1).records
            if not last or time.time() - last[0].timestamp >= _SECONDS_BETWEEN_LAGS:
                self.lags.append(dg.AssetObservation(key, metadata={"dagster_ips/lag_seconds": seconds}))
