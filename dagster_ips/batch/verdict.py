"""Say whether the library can vouch for the rows of an asset that declares a strategy."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from dagster_ips.engine.strategies.auto import Auto
from dagster_ips.engine.strategies.base import Strategy
from dagster_ips.engine.strategies.external_write import ExternalWrite
from dagster_ips.iceberg.fingerprint import QueryFingerprint


@dataclass(frozen=True)
class Verdict:
    result: Literal["fits", "unknown"]
    text: str


def verdict_for(strategy: Strategy, query: QueryFingerprint | None) -> Verdict | None:
    """`query` is the fingerprint of today's function, if a batch or `explain` has read its query."""
    if isinstance(strategy, Auto | ExternalWrite):
        return None
    if query is None or not query.engine:
        return Verdict("unknown", "No batch has read this query yet. `dagster-ips explain` does so now.")
    if query.doubt:
        return Verdict(
            "unknown",
            f"{strategy.describe()} is trusted and not proved, as {query.doubt}. If the strategy does not "
            "fit the function, rows are wrong with no error.",
        )
    if query.depends_on_moment:
        return Verdict(
            "unknown",
            "The query depends on the moment at which it runs, so the stored rows come from several queries.",
        )
    return Verdict("fits", "The library has read the query, and keeps the target equal to its result.")
