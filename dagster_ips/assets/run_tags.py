"""The run tags that this library reads and sets."""

from __future__ import annotations

import difflib
from collections.abc import Mapping

import dagster as dg

from dagster_ips.assets.dagster_internals import HIDDEN_TAG_PREFIX
from dagster_ips.batch.decide.decision import DISCARD_HISTORY_TAG, FULL_REFRESH_TAG
from dagster_ips.errors import IPSError
from dagster_ips.iceberg.schema import digest

BATCH_TAG = "ips/batch"
"""Marks a run from the sensor or a schedule. Such a run catches up, and backfills no partition."""
FROM_SENSOR = "sensor"
"""The value of `BATCH_TAG` on the sensor's runs."""
SERIES_TAG = "ips/retry_series"
"""The same on all the sensor's attempts to run an asset from one cursor with the same code."""
ATTEMPT_TAG = "ips/attempt"
"""The attempt's number in its retry series, from 1."""
CODE_TAG = "ips/code"
"""The digest of the function's code as the sensor saw it."""
_OWN_TAGS = (BATCH_TAG, SERIES_TAG, ATTEMPT_TAG, CODE_TAG)

ADOPT_TAG = "ips/adopt_checkpoint"
USER_TAGS = (FULL_REFRESH_TAG, ADOPT_TAG, DISCARD_HISTORY_TAG)
_TRUE, _FALSE = ("true", "yes", "y", "on", "1"), ("false", "no", "n", "off", "0")


def of_asset(tag: str, owner: str) -> str:
    """The asset's own variant of a sensor tag. Its value is for the sensor, so the UI does not show it."""
    return f"{HIDDEN_TAG_PREFIX}{tag.replace('/', '.')}.{digest([owner])[:8]}"


def value_for(run: dg.DagsterRun, tag: str, owner: str) -> str | None:
    return run.tags.get(of_asset(tag, owner))


def is_from_sensor(run: dg.DagsterRun) -> bool:
    return run.tags.get(BATCH_TAG) == FROM_SENSOR


def with_refresh_hint(description: str | None, *, is_partitioned: bool) -> str:
    hint = (
        "The **Events** tab shows each batch's summary and plan. "
        "To force a full refresh, shift-click **Materialize** to open the launchpad. Set "
        f"`full_refresh: true` there, or add the run tag `{FULL_REFRESH_TAG}=true`."
    )
    if is_partitioned:
        hint += " Choose any value in the **Partition** field: a full refresh rebuilds all partitions."
    return f"{description}\n\n{hint}" if description else hint


def check(context: dg.AssetExecutionContext, table: str) -> None:
    """Refuse a likely misspelling of a tag. Any other unknown tag under `ips/` may be the user's own."""
    for tag in sorted(context.run.tags.keys() - {*USER_TAGS, *_OWN_TAGS}):
        if tag.partition(".")[0] in _OWN_TAGS:
            continue
        normalized = tag.strip().lower().removeprefix("dagster_").removeprefix("dagster-")
        if normalized[:4] not in ("ips/", "ips.", "ips_", "ips-"):
            continue
        if closest := difflib.get_close_matches(
            normalized, USER_TAGS, n=1, cutoff=0.6 if normalized[3] == "/" else 0.9
        ):
            raise IPSError(f"{table}: there is no run tag {tag!r}. Write {closest[0]}, or remove the tag.")
        if normalized[3] == "/":
            context.log.warning(
                f"{table}: the run tag {tag} does nothing. The library's run tags are {', '.join(USER_TAGS)}."
            )


def may_discard_history(table: str, tags: Mapping[str, str]) -> bool:
    """Whether the run's tag lists this table. A plain flag could erase other assets' history by accident."""
    return table in (name.strip() for name in tags.get(DISCARD_HISTORY_TAG, "").split(","))


def wants_full_refresh(table: str, tags: Mapping[str, str]) -> bool:
    given = tags.get(FULL_REFRESH_TAG, "false")
    if (value := given.strip().lower()) not in (*_TRUE, *_FALSE):
        raise IPSError(f"{table}: the run tag {FULL_REFRESH_TAG} is {given!r}. Set it to true or false.")
    return value in _TRUE
