"""One sensor for all incremental assets. It stores no cursor of its own, and starts no JVM."""

import time
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import dagster as dg
from pydantic import Field, NonNegativeFloat, PositiveInt

from dagster_ips.arguments import validate
from dagster_ips.assets import dagster_internals, heartbeat
from dagster_ips.assets.incremental import incremental_assets
from dagster_ips.assets.launching.backoff import Backoff
from dagster_ips.assets.launching.in_flight import busy_assets
from dagster_ips.assets.launching.requests import run_request
from dagster_ips.assets.launching.tables import Tables
from dagster_ips.assets.launching.tick import Tick
from dagster_ips.batch.environment import Environment
from dagster_ips.errors import DefinitionError, IPSError
from dagster_ips.iceberg import polling

_DAGSTER_INTERVAL_SECONDS = 30
# Dagster ends a tick after 60 s, and the tick's last poll may take 40 s.
_MAX_LINGER_SECONDS = 15
# A lingering tick pauses this many times as long as a poll took, so that it does not keep a core busy.
_PAUSE_FACTOR = 4


def build_ips_sensor(
    selection: dg.AssetSelection | str | Sequence[Any] | None = None,
    *,
    name: str = "ips_sensor",
    io_manager_key: str = "ips",
    max_attempts: PositiveInt = 5,
    backoff_seconds: NonNegativeFloat = 30,
    one_run_per_asset: bool = False,
    heartbeat_timeout_seconds: Annotated[float, Field(ge=3 * heartbeat.INTERVAL_SECONDS)] | None = 120,
    linger_seconds: Annotated[float, Field(ge=0, le=_MAX_LINGER_SECONDS)] = 0,
    minimum_interval_seconds: int | None = None,
    default_status: dg.DefaultSensorStatus = dg.DefaultSensorStatus.STOPPED,
    description: str | None = "Runs incremental assets whose Iceberg sources have changed.",
    tags: Mapping[str, str] | None = None,
    **sensor_arguments: Any,
) -> dg.SensorDefinition:
    """Build a sensor that runs the incremental assets whose sources are ahead of their cursors.

    Assets that read or write the same tables share a run, and so a Spark session. Each asset still commits,
    fails and backs off independently.

    Args:
        selection: The assets to run, as anything that Dagster takes for a selection. By default all the
            incremental assets that use this IO manager.
        name: The sensor's name.
        io_manager_key: The resource key of the `IPSIOManager`.
        max_attempts: After an asset has failed this many times in a row, the sensor retries it at most once
            an hour, and only if its sources have new snapshots.
        backoff_seconds: The wait after the first failure. It doubles with each failure, up to an hour.
            A success, or a change to the asset's definition or code, resets the count.
        one_run_per_asset: Give each asset a run of its own, under the executor of the definitions.
        heartbeat_timeout_seconds: If a run of these assets leaves a request for a heartbeat unanswered for
            this long, the sensor marks the run as failed. `None` leaves that to Dagster's run monitoring.
        linger_seconds: A tick that has no run to launch keeps polling for up to this long, 15 s at most.
            Unless Dagster evaluates sensors in threads, other sensors wait meanwhile.
        minimum_interval_seconds: The minimum time between two ticks. Dagster's default is 30.
        default_status: Whether the sensor runs before someone turns it on.
        description: Shown in the UI.
        tags: The sensor's own tags. Its runs do not get them.
        **sensor_arguments: Any other argument of Dagster's `@sensor`, such as `metadata` and `owners`.

    Returns:
        The sensor, to list in `Definitions`.

    Raises:
        DefinitionError: If `max_attempts` is less than 1, `backoff_seconds` is negative,
            `heartbeat_timeout_seconds` is less than 15, or `linger_seconds` is over 15 or shorter than
            `minimum_interval_seconds`.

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
    validate(
        name,
        build_ips_sensor,
        max_attempts=max_attempts,
        backoff_seconds=backoff_seconds,
        one_run_per_asset=one_run_per_asset,
        heartbeat_timeout_seconds=heartbeat_timeout_seconds,
        linger_seconds=linger_seconds,
        minimum_interval_seconds=minimum_interval_seconds,
    )
    interval = _DAGSTER_INTERVAL_SECONDS if minimum_interval_seconds is None else minimum_interval_seconds
    if 0 < linger_seconds < interval:
        raise DefinitionError(
            f"{name}: linger_seconds is {linger_seconds} and minimum_interval_seconds is {interval}, so a "
            "commit would still wait for the next tick. Linger for longer than the interval, as with "
            "linger_seconds=10 and minimum_interval_seconds=1."
        )
    code_digests: dict[dg.AssetKey, str] = {}
    warned: set[str] = set()

    def evaluate(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        repository = context.repository_def
        if repository is None:
            raise IPSError(
                f"{name}: the sensor's context has no definitions. Use build_sensor_context(definitions=...)."
            )
        assets = incremental_assets(repository.assets_defs_by_key.values())
        chosen = dagster_internals.sensor_selection(sensor, repository)
        manager = getattr(context.resources, io_manager_key)
        keys = [k for k in assets if k in chosen and assets[k][1].io_manager_key == io_manager_key]
        own = {key: assets[key][0] for key in keys}

        def poll(env: Environment) -> Tick:
            now = time.time()
            busy = busy_assets(context, repository, own, heartbeat_timeout_seconds, now)
            backoff = Backoff(context.instance, max_attempts, backoff_seconds, time.time())
            tick = Tick(
                context,
                env,
                Tables(env.catalogs),
                assets,
                busy,
                backoff,
                one_run_per_asset,
                bool(manager.driver),
                code_digests,
            )
            # Start at a different asset each minute, so that a slow catalog does not always leave the same
            # assets unplanned.
            offset = int(now // 60 * 37) % len(keys) if len(keys) > 100 else 0
            tick.evaluate(keys[offset:] + keys[:offset])
            return tick

        def poll_until_launch(env: Environment) -> Tick:
            def is_sql() -> bool:
                return tick.tables.are_cheap_to_poll

            for _ in polling.polls(linger_seconds, is_sql, pause_factor=_PAUSE_FACTOR):
                tick: Tick = poll(env)
                if tick.groups.runs:
                    break
            return tick

        with manager.environment(context.log, retry_timeout_seconds=1) as env:
            tick = poll_until_launch(env)
            requests = [
                run_request(env, repository, group, in_process=not one_run_per_asset)
                for group in tick.groups.runs
            ]
            events = tick.tables.source_events(context.instance, dagster_internals.external_specs(repository))
        status = tick.report(warned)
        return dg.SensorResult(
            run_requests=requests,
            skip_reason=None if requests else status,
            asset_events=[*events, *tick.lags],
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
