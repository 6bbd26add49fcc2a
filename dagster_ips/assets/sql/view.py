"""Views: named queries that are inlined into the assets that read them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from pyspark.sql import DataFrame

from dagster_ips.assets.source import AssetLike, Source
from dagster_ips.assets.sql.functions import check_query, run_sql
from dagster_ips.assets.sql.text import SqlText
from dagster_ips.batch.capture.changes import Changes
from dagster_ips.errors import DefinitionError
from dagster_ips.iceberg.schema import digest


class View:
    """A named SQL query that is never stored. An asset that reads it follows the tables behind it.

    Give a view wherever an asset takes a source or a lookup. An edit of the view is an edit of each such
    asset. A view has no asset of its own, so Dagster's lineage leads from its tables to its readers.

    Args:
        name: The view's name in error messages.
        query: One Spark SQL query over `sources`, or the `Path` of a file that holds it.
        sources: The tables and views that the query reads, by their names in the query.

    Raises:
        DefinitionError: If the SQL is not one query that reads every source.

    Example:
        ```python
        import dagster_ips as ips

        long_plays = ips.View(
            "long_plays",
            "SELECT account, seconds FROM plays WHERE seconds > 60",
            sources={"plays": ips.iceberg_source("raw.plays")},
        )
        counts = ips.sql_asset(
            "analytics.long_plays_by_account",
            "SELECT account, count(*) AS plays FROM long_plays GROUP BY account",
            sources={"long_plays": long_plays},
        )
        ```
    """

    def __init__(
        self, name: str, query: str | Path | SqlText, *, sources: Mapping[str, Source | View | AssetLike]
    ) -> None:
        self.name = name
        self.text = SqlText.of(query, f"the view {name}")
        self.sources = as_inputs(sources)
        check_query(self.text, list(self.sources))

    def __repr__(self) -> str:
        return f"View({self.name!r})"

    @property
    def key(self) -> NoReturn:
        """Always raises. A view has no asset key, and only the mistake `Source(view)` asks for one."""
        raise DefinitionError(
            f"{self.name}: a view is not a table, so it takes no options. Give the view itself as the "
            "source, and put Source(...) around the tables that the view reads."
        )


def as_inputs(given: Mapping[str, Source | View | AssetLike]) -> dict[str, Source | View]:
    if not isinstance(given, Mapping):
        raise DefinitionError(
            f"sources and lookups must map parameter names to assets, but one of them is {given!r}."
        )
    return {name: each if isinstance(each, Source | View) else Source(each) for name, each in given.items()}


@dataclass(frozen=True)
class InlinedView:
    """A view in one asset, where each table behind it is a source or a lookup of that asset."""

    text: SqlText
    inputs: Mapping[str, str | InlinedView]
    """For each name in the query, the asset's name for that table, or another view."""

    @property
    def version(self) -> str:
        inputs = {name: each if isinstance(each, str) else each.version for name, each in self.inputs.items()}
        return digest([self.text.version, inputs])

    def rows(self, target: str, tables: Mapping[str, DataFrame | Changes]) -> DataFrame:
        given = {
            name: tables[each] if isinstance(each, str) else each.rows(target, tables)
            for name, each in self.inputs.items()
        }
        frames = {name: each.rows if isinstance(each, Changes) else each for name, each in given.items()}
        return run_sql(target, self.text, frames)


def inline_views(
    inputs: Mapping[str, Source | View], reserved: Collection[str]
) -> tuple[dict[str, Source], dict[str, InlinedView]]:
    """The tables that these inputs read, and the views among the inputs.

    A table behind a view gets a name that is not `reserved`. Cursors store that name, so it comes from the
    table and not from the view, which can then be renamed or split without a rebuild.
    """
    tables = {name: each for name, each in inputs.items() if isinstance(each, Source)}

    def name_of(source: Source) -> str:
        definition = source.to_definition()
        for name, known in tables.items():
            if (known.key, known.to_definition()) == (source.key, definition):
                return name
        stem = table_identifier(definition.table)
        names = (stem if n == 1 else f"{stem}_{n}" for n in itertools.count(1))
        name = next(name for name in names if name not in {*tables, *inputs, *reserved})
        tables[name] = source
        return name

    def inline(view: View) -> InlinedView:
        sources = sorted(view.sources.items())
        return InlinedView(
            view.text, {n: inline(s) if isinstance(s, View) else name_of(s) for n, s in sources}
        )

    views = {name: inline(each) for name, each in sorted(inputs.items()) if isinstance(each, View)}
    return tables, views


def table_identifier(table: str) -> str:
    """A name for a table that Dagster accepts for an input, such as `raw__plays`."""
    return re.sub(r"^(?=\d)|\W", "_", table.replace(".", "__"), flags=re.ASCII)
