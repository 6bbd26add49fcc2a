"""How each asset's query is maintained."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from pyspark.errors import AnalysisException

from dagster_ips.batch.compile.derivation import derive
from dagster_ips.batch.compile.query_reader import QueryReader
from dagster_ips.batch.definition import Output
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.verdict import verdict_for
from dagster_ips.iceberg import cursor_lookup
from dagster_ips.iceberg.costs import Costs
from dagster_ips.iceberg.table import TableState
from dagster_ips.operations.project import Asset, Defs, Key, Project
from dagster_ips.operations.run_context import as_in_a_run
from dagster_ips.operations.unbuilt_tables import SchemaReader, UnbuiltTables


@dataclass(frozen=True)
class Explanation:
    """The plan that is derived from one asset's query."""

    asset_key: str
    table: str
    strategy: str
    result: str
    """`incremental`, `full` (each batch is a full refresh), `declared` (the strategy is trusted), `refused`
    or `error`."""
    text: str
    verdict: str | None = None
    """Under a declared strategy: `fits` if the library can vouch for the rows, and otherwise `unknown`."""

    def __str__(self) -> str:
        return f"{self.asset_key}: {self.result}, {self.strategy}\n{self.text}"


def explain(
    defs: Defs, asset_key: Key | None = None, *, config: Mapping[str, Any] | None = None
) -> tuple[Explanation, ...]:
    """Describe how each query is maintained, and what would make that cheaper.

    It starts Spark and calls the function on placeholders. It reads no row and writes nothing. An upstream
    asset that has never run gets its columns from its own query.

    Args:
        defs: The definitions, or a list of several code locations'.
        asset_key: Such as `"analytics/playback_daily"`. By default every incremental asset.
        config: The function's config, as in a run's `ops.<op>.config`.

    Returns:
        An explanation for each asset. One that fails has the result `error`, and hides no other.

    Raises:
        IPSError: If no incremental asset has the key.

    Example:
        ```python
        from my_project import defs

        import dagster_ips as ips

        (totals,) = ips.explain(defs, "playback/totals")
        print(totals.text)
        ```
    """
    results = []
    with Project(defs) as project:
        unbuilt = UnbuiltTables(project)
        for asset in project.select(asset_key):
            try:
                found = explain_asset(project.environment(asset), asset, config, unbuilt)
            except Exception as error:
                found = "error", project.describe(asset, error), None
            definition = asset.definition
            results.append(Explanation(asset.key, definition.table, definition.strategy.describe(), *found))
    return tuple(results)


def explain_asset(
    env: Environment,
    asset: Asset,
    config: Mapping[str, Any] | None = None,
    unbuilt: UnbuiltTables | None = None,
) -> tuple[str, str, str | None]:
    """An `Explanation`'s result, text and verdict."""
    if asset.definition.output is None:
        return "declared", "The function writes by itself, so it has no query to read.", None
    tables = (unbuilt or UnbuiltTables(None)).inputs_of(env, asset)
    return as_in_a_run(env, asset, config, partial(_explain, env, asset, tables))


def _explain(
    env: Environment, asset: Asset, tables: Mapping[str, TableState], given: Mapping[str, Any]
) -> tuple[str, str, str | None]:
    definition = asset.incremental.definition_for(given)
    assert definition.output
    target = env.lake.find(definition.table)
    cursor = cursor_lookup.find_latest(target, definition.owners).cursor if target else None
    with (
        env.translating_errors(definition.table),
        SchemaReader(env, definition.owner, definition.table) as reader,
    ):
        queries = QueryReader(reader, definition, tables, asset.incremental.bind(given), cursor)
        is_exact = cursor is None or (
            cursor.is_exact and not any(at.has_changed for at in cursor.lookups.values())
        )
        has_rows = bool(target and target.total(target.head, "total-records"))
        derivation = derive(
            queries, is_exact=is_exact, is_adopted=has_rows and not (cursor and cursor.sources)
        )
        if derivation.failure and isinstance(derivation.failure.__cause__, AnalysisException):
            raise derivation.failure.__cause__
        verdict = verdict_for(definition.strategy, derivation.fingerprint)
        if derivation.refusal:
            return "refused", derivation.refusal, "unknown" if verdict else None
        lines = [verdict.text] if verdict else []
        lines.append(derivation.explain(queries, Costs.of(target).advice))
    if role := definition.strategy.state_role:
        lines.append(f"It remembers the feed's {role} in a state table.")
    result = "incremental" if derivation.plan else "declared" if derivation.is_trusted else "full"
    return result, "\n".join(lines) + _on_row_audits(definition.output), verdict.result if verdict else None


def _on_row_audits(output: Output) -> str:
    places = {"drop": "are dropped", "quarantine": f"go to {output.quarantine_table}"}
    return "".join(f"\nRows that fail {a.name} {places[a.on_failure or '']}." for a in output.row_audits)
