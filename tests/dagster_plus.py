"""A local Dagster instance that refuses what dagster-cloud 1.13's storages refuse to user code."""

import dagster as dg

RAISED_BY_EVENT_LOG = {
    "end_watch",
    "get_asset_check_execution_history",
    "get_asset_check_partition_info",
    "get_concurrency_run_ids",
    "get_freshness_state_records",
    "update_asset_cached_status_data",
    "watch",
}
# Dagster+ also refuses `handle_run_event`, because its server applies a run's events.
RAISED_BY_RUNS = {"get_backfills_count"}
RETURNED_BY_RUNS = {"get_cursor_values", "set_cursor_values"}


class _Restricted:
    """A proxy, as the local storages call some of the refused methods themselves."""

    def __init__(self, storage, refused, raised, returned=()):
        self._storage, self._refused, self._raised, self._returned = storage, refused, raised, returned

    def __getattr__(self, name):
        def refuse(*args, **kwargs):
            self._refused.append(name)
            error = NotImplementedError("Not callable from user cloud")
            if name in self._raised:
                raise error
            return error

        return refuse if name in (*self._raised, *self._returned) else getattr(self._storage, name)


def as_on_dagster_plus(folder):
    """The instance, and a list that collects the refused calls, even those whose error is suppressed."""
    instance = dg.DagsterInstance.local_temp(str(folder), overrides={"telemetry": {"enabled": False}})
    refused = []
    instance._event_storage = _Restricted(instance._event_storage, refused, RAISED_BY_EVENT_LOG)
    instance._run_storage = _Restricted(instance._run_storage, refused, RAISED_BY_RUNS, RETURNED_BY_RUNS)
    return instance, refused
