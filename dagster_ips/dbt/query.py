"""Find the relations that compiled SQL reads, and inline those that are not stored.

Only a relation's name is ever replaced. All other SQL reaches Spark as dbt compiled it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import sqlglot
from sqlglot import exp

from dagster_ips.assets.sql.text import SqlText
from dagster_ips.errors import DefinitionError
from dagster_ips.spark import sql


class Unsupported(Exception):
    """Why a model or a test stays with dbt, as a clause such as "it has hooks"."""


class _Replacement(NamedTuple):
    start: int
    end: int
    text: str


@dataclass(frozen=True)
class ModelQuery:
    """A query that reads each relation `schema.table` as a view of that name, in lower case and quoted."""

    sql: str
    relations: Mapping[str, str]
    """For each such view, the relation's name as the compiled SQL spells it."""

    @classmethod
    def parse(cls, compiled: str) -> ModelQuery:
        """Raises `Unsupported` unless every relation that the SQL reads is known for certain."""
        try:
            text = SqlText.parse(compiled, "its compiled SQL")
            # sqlglot misreads nested comments, and takes the arguments of a hint for tables.
            plain = "".join(
                " " * len(each.text) if each.type == "hint" else each.text for each in text.tokens
            )
            tree = sqlglot.parse_one(plain, dialect="spark")
        except DefinitionError as error:
            raise Unsupported(str(error).partition(". ")[0]) from None
        except sqlglot.errors.SqlglotError as error:
            cause = str(error).partition(". ")[0][:200]
            raise Unsupported(f"the tables that it reads cannot be found in its SQL ({cause})") from None
        if not isinstance(tree, exp.Query | exp.Values):
            raise Unsupported("its SQL is not a query")
        tables = list(_tables(tree))
        relations = {_name(table).lower(): _name(table) for table in tables}
        replacements = [*map(_as_view, tables), *_schema_qualifiers(tree, relations)]
        result = str(text)
        for start, end, new in sorted(replacements, reverse=True):
            result = result[:start] + new + result[end:]
        return cls(result, relations)

    def inlined(self, definition_of: Callable[[str], ModelQuery | None]) -> ModelQuery:
        """The query with a common table expression for each relation that has a definition, at any depth."""
        definitions: dict[str, ModelQuery] = {}
        stored: dict[str, str] = {}

        def visit(query: ModelQuery, readers: tuple[str, ...]) -> None:
            for name, spelling in query.relations.items():
                if name in readers:
                    raise Unsupported(f"{spelling} reads itself")
                if name in definitions or name in stored:
                    continue
                if definition := definition_of(name):
                    visit(definition, (*readers, name))
                    definitions[name] = definition
                else:
                    stored[name] = spelling

        visit(self, ())
        return ModelQuery(
            with_views({name: each.sql for name, each in definitions.items()}, self.sql), stored
        )


def with_views(views: Mapping[str, str], query: str) -> str:
    named = ",\n".join(f"{sql.quote(name)} AS ({body})" for name, body in views.items())
    return f"WITH {named}\nSELECT * FROM ({query})" if views else query


def _name(table: exp.Table) -> str:
    return ".".join(part.name for part in table.parts)


def _tables(tree: exp.Expr) -> Iterator[exp.Table]:
    for table in tree.find_all(exp.Table):
        name = _name(table)
        if not isinstance(table.this, exp.Identifier | exp.Dot):  # A table function, such as range(10).
            if table.this.name.lower() == "identifier":
                raise Unsupported("it names a table with IDENTIFIER()")
        elif len(table.parts) == 1 and name.lower() in _visible_ctes(table):
            continue
        elif not re.fullmatch(r"[^./:]+\.[^./:]+", name) or len(table.parts) != 2:
            raise Unsupported(f"it reads {name}, which is not of the form schema.table")
        elif table.args.get("version") or table.args.get("when") or table.args.get("sample"):
            raise Unsupported(f"it reads an older version or a sample of {name}")
        else:
            yield table


def _visible_ctes(node: exp.Expr) -> Iterator[str]:
    """The names, in lower case, of the common table expressions that this part of a query can read."""
    while parent := node.parent:
        if isinstance(parent, exp.With):
            visible = parent.expressions if parent.recursive else parent.expressions[: node.index]
        else:
            visible = parent.ctes if isinstance(parent, exp.Query) and not isinstance(node, exp.With) else []
        yield from (cte.alias.lower() for cte in visible)
        node = parent


def _as_view(table: exp.Table) -> _Replacement:
    schema, name = table.parts
    has_alias = table.alias or table.args.get("pivots")
    alias = "" if has_alias else f" AS {sql.quote(name.name)}"  # Columns may be qualified by this name.
    return _Replacement(schema.meta["start"], name.meta["end"] + 1, sql.quote(_name(table).lower()) + alias)


def _schema_qualifiers(tree: exp.Expr, relations: Mapping[str, str]) -> Iterator[_Replacement]:
    """Removes the schema from a column that is written as `schema.table.column`."""
    for column in tree.find_all(exp.Column):
        parts = [part for part in column.parts if isinstance(part, exp.Identifier)]
        if len(column.parts) > 2 and f"{parts[0].name}.{parts[1].name}".lower() in relations:
            yield _Replacement(parts[0].meta["start"], parts[1].meta["start"], "")
