"""A view from `defs.yaml`, and the lookup of the tables and views that a query reads."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import dagster as dg

from dagster_ips.assets.source import Source
from dagster_ips.assets.sql.text import SqlText
from dagster_ips.assets.sql.view import View
from dagster_ips.components.attributes import LookupAttributes, SourceAttributes
from dagster_ips.components.base import YamlComponent
from dagster_ips.components.tables import TableComponent
from dagster_ips.errors import DefinitionError


class ViewComponent(YamlComponent):
    """A named Spark SQL query that is inlined into the assets that read it, and never stored.

    The YAML form of `View`. Assets and other views read it by giving its `name` in place of a table.

    Raises:
        DefinitionError: At load, if no component declares a table, the view reads itself, or the SQL is not
            one query that reads every source. The message names the file and line.

    Example:
        ```yaml
        type: dagster_ips.IcebergSourceComponent
        attributes:
          table: raw.plays
        ---
        type: dagster_ips.ViewComponent
        attributes:
          name: staging.long_plays
          sources: {plays: raw.plays}
          query: SELECT account, seconds FROM plays WHERE seconds > 60
        ```
    """

    name: str
    """The name by which assets and other views read this view. No table may have it."""
    sources: dict[str, str | SourceAttributes]
    """The tables and views that the query reads, by their names in it. A table may have options."""
    query: str
    """Spark SQL over the sources, or the name of a `.sql` file beside this one."""

    def definitions(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        self.build(context)  # Reports a mistake even if no asset reads the view.
        return dg.Definitions()

    def build(self, context: dg.ComponentLoadContext, readers: Sequence[str] = ()) -> View:
        if self.name in readers:
            cycle = " -> ".join([*readers, self.name])
            raise DefinitionError(f"the view {self.name} reads itself: {cycle}. Remove one of these sources.")
        sources = build_inputs(self.sources, SourceAttributes, context, [*readers, self.name])
        text = SqlText.load(self.query, self.folder(context), f"{self.origin(context)} (query)")
        return View(self.name, text, sources=sources)


def build_inputs(
    given: Mapping[str, str | LookupAttributes],
    model: type[LookupAttributes],
    context: dg.ComponentLoadContext,
    readers: Sequence[str] = (),
) -> dict[str, Source | View]:
    """The table or view that each entry names. `readers` are the views that are being built."""
    tables = context.component_tree.get_all_components(TableComponent)  # type: ignore[type-abstract]
    views = context.component_tree.get_all_components(ViewComponent)
    inputs: dict[str, Source | View] = {}
    for name, entry in given.items():
        wanted = model(table=entry) if isinstance(entry, str) else entry
        found = [view for view in views if view.name == wanted.table]
        if not found:
            inputs[name] = _build_source(name, wanted, tables, context.project_root)
        elif len(found) > 1 or any(table.table == wanted.table for table in tables):
            raise DefinitionError(f"{wanted.table}: a view and another component have this name. Rename one.")
        elif options := list(wanted.given("table")):
            raise DefinitionError(
                f"{wanted.table}: a view is not a table, so it takes no {options}. Give them to the view's "
                "own sources."
            )
        else:
            inputs[name] = found[0].build(context, readers)
    return inputs


def _build_source(
    name: str, table: LookupAttributes, components: Sequence[TableComponent], root: Path
) -> Source:
    found = [
        component
        for component in components
        if component.table == table.table and table.asset in (None, component.asset_key.to_user_string())
    ]
    if table.asset is None and not found:
        raise DefinitionError(
            f"{table.table}: no component declares this table, which the query reads as {name!r}. The "
            f"declared tables are {sorted({each.table for each in components})}. Correct the name, add "
            "an IcebergSourceComponent for the table, or give the key of its asset as `asset`."
        )
    catalogs = [component.own_catalog(root) for component in found]
    if len({catalog and catalog.name for catalog in catalogs}) > 1:
        raise DefinitionError(
            f"{table.table}: components declare it in several catalogs. Say which one {name!r} reads, by "
            f"giving one of {[each.asset_key.to_user_string() for each in found]} as `asset`."
        )
    catalog = table.catalog.build(root) if table.catalog else catalogs[-1] if found else None
    return table.build(table.asset or found[-1].upstream_spec(), catalog)
