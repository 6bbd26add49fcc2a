"""How far each step of a run has got, from the run's event log."""

from __future__ import annotations

from dataclasses import dataclass

import dagster as dg

_TYPES = dg.DagsterEventType
_ENDS = {_TYPES.STEP_SUCCESS, _TYPES.STEP_FAILURE, _TYPES.STEP_SKIPPED}
_STARTS = {_TYPES.STEP_START, _TYPES.STEP_RESTARTED}


@dataclass(frozen=True)
class Step:
    """A step that has started: its latest start, retry or end event, and the time of that event."""

    event: dg.DagsterEventType
    since: float

    @property
    def is_running(self) -> bool:
        return self.event in _STARTS

    @property
    def has_ended(self) -> bool:
        return self.event in _ENDS

    @property
    def has_succeeded(self) -> bool:
        return self.event is _TYPES.STEP_SUCCESS


def started_steps(instance: dg.DagsterInstance, run_id: str) -> dict[str, Step]:
    """The run's started steps by step key. An incremental asset's step key is its op's name."""
    records = instance.get_records_for_run(
        run_id, of_type={*_STARTS, *_ENDS, _TYPES.STEP_UP_FOR_RETRY}
    ).records
    entries = (record.event_log_entry for record in records)
    return {
        entry.step_key: Step(entry.dagster_event_type, entry.timestamp)
        for entry in entries
        if entry.step_key and entry.dagster_event_type
    }
