"""Count an asset's failures from the tags and steps of its runs, and compute the backoff."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import dagster as dg

from dagster_ips.assets.launching.steps import started_steps
from dagster_ips.assets.run_tags import ATTEMPT_TAG, BATCH_TAG, SERIES_TAG, of_asset, value_for
from dagster_ips.batch.decide.decision import Plan
from dagster_ips.iceberg.schema import digest
from dagster_ips.iceberg.table import TableState

MAX_BACKOFF_SECONDS = 3600
_MAX_RUNS = 100
_NOT_CANCELED = [status for status in dg.DagsterRunStatus if not status.name.startswith("CANCEL")]


def retry_series_id(owner: str, code: str, target: TableState | None, cursor_snapshot: int | None) -> str:
    """An id that all retries share. It changes when the cursor moves, is rolled back, or the code changes."""
    log = target.snapshot_log if target else []
    became_head = [entry for entry in log if entry["snapshot-id"] == cursor_snapshot]
    return digest([owner, code, cursor_snapshot, became_head[-1:]])


def batch_id(plan: Plan) -> str:
    """An id for the pending work. It includes the target's snapshot log, so it changes after a rollback."""
    log = plan.target.snapshot_log if plan.target else []
    heads = [
        (s.name, s.table.uuid, s.goal, s.table.schema_digest, s.definition.event_time) for s in plan.sources
    ]
    return digest([plan.definition.owner, plan.definition.fingerprint(None).model_dump(), heads, log[-1:]])


@dataclass(frozen=True)
class _Failure:
    run_id: str
    time: float
    attempt: int
    batch: str | None
    """`None` if the asset had no pending batch, and ran only to follow an upstream asset in its run."""


@dataclass(frozen=True)
class Backoff:
    instance: dg.DagsterInstance
    max_attempts: int
    seconds: float
    now: float

    def check(self, asset: dg.AssetsDefinition, series: str, batch: str | None) -> tuple[int, str | None]:
        """The failures since the last success, and the reason to launch no run now, if there is one."""
        found = list(islice(self._failures(asset, series, batch), min(self.max_attempts, _MAX_RUNS)))
        if not found:
            return 0, None
        # The attempt tag is still right after old runs are deleted. The count is still right after a
        # re-execution, which copies the tag.
        failures, last = max(len(found), *(each.attempt for each in found)), found[0]
        is_exhausted = failures >= self.max_attempts
        if is_exhausted and batch and {each.batch for each in found} - {None} == {batch}:
            return failures, (
                f"gave up after {failures} attempts; see run {last.run_id}. Fix the cause and materialize "
                "the asset, or wait for a new source snapshot"
            )
        cap = max(MAX_BACKOFF_SECONDS, self.seconds)
        backoff = cap if is_exhausted else min(cap, self.seconds * 2 ** min(failures - 1, 64))
        wait = last.time + backoff - self.now
        failed = f"{failures} attempts" if is_exhausted else f"attempt {failures} of {self.max_attempts}"
        skip = f"{failed} failed; trying again in {wait:.0f} s. See run {last.run_id}"
        return failures, skip if wait > 0 else None

    def _failures(self, asset: dg.AssetsDefinition, series: str, batch: str | None) -> Iterator[_Failure]:
        """The asset's failures since its last success, newest first.

        A canceled run does not count, nor does one that failed in another asset's step.
        """
        owner, limit = asset.key.to_user_string(), min(self.max_attempts, _MAX_RUNS)
        wanted = dg.RunsFilter(tags={of_asset(SERIES_TAG, owner): series}, statuses=_NOT_CANCELED)
        for record in self.instance.get_run_records(wanted, limit=limit):
            run = record.dagster_run
            run_batch, has_succeeded = value_for(run, BATCH_TAG, owner), run.is_success
            time = record.end_time or record.update_timestamp.timestamp()
            if not has_succeeded:
                steps = started_steps(self.instance, run.run_id)
                step = steps.get(asset.op.name)
                if step is None and (steps or run_batch is None):
                    continue
                if step and step.has_ended:
                    has_succeeded, time = step.has_succeeded, step.since
            # A run that succeeded but left its batch pending counts as a failure. Otherwise every tick would
            # launch it again.
            if has_succeeded and (run_batch is None or run_batch != batch):
                return
            yield _Failure(run.run_id, time, int(value_for(run, ATTEMPT_TAG, owner) or 1), run_batch)
