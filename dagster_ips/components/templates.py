"""Render Dagster's templates, and reject a template that would silently change the text around it."""

from __future__ import annotations

import datetime as dt
import re
from numbers import Number
from pathlib import PurePath

import dagster as dg
import jinja2
from jinja2 import nodes

from dagster_ips.errors import DefinitionError

_AS_TEXT = (
    "If the braces are text, put them between {% raw %} and {% endraw %}, or keep the SQL in a .sql file"
)
_ONE_EXPRESSION = re.compile(r"\s*\{\{((?!\{\{).)*\}\}\s*", re.DOTALL)


def render(template: str, context: dg.ResolutionContext, *, is_sql: bool) -> object:
    """The template's value. SQL is rendered as text, and any other attribute may evaluate to an object."""
    if not is_sql:
        value = context.resolve_value(template)
        if not isinstance(value, str) or _ONE_EXPRESSION.fullmatch(template):
            return value
    return _render_text(template, context)


def _render_text(template: str, context: dg.ResolutionContext) -> str:
    """Render strictly. Dagster's `resolve_value` drops an unknown name, prints `None`, and unquotes `'a'`."""
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, finalize=_require_text)
    try:
        if any(token_type == "comment_begin" for _, token_type, _ in environment.lex(template)):
            raise jinja2.TemplateError("everything from {# to #} would be dropped as a comment")
        for output in environment.parse(template).find_all(nodes.Output):
            if any(map(_is_constant, output.nodes)):
                raise jinja2.TemplateError("{{ }} around a constant would be dropped")
        return environment.from_string(template).render(**context.scope)
    except Exception as error:  # A template calls the project's own functions.
        raise DefinitionError(
            f"the value contains {{{{, so it is a Dagster template, in which {str(error).rstrip('.')}. "
            f"Correct the template. {_AS_TEXT}."
        ) from None


def _is_constant(node: nodes.Node) -> bool:
    """Whether the expression is a constant such as `{{1}}`.

    `{{ '{{' }}` is Jinja's escape, and is allowed.
    """
    if isinstance(node, nodes.TemplateData | nodes.Name) or node.find(nodes.Name):
        return False
    return not (isinstance(node, nodes.Const) and re.search("[{}]", str(node.value)))


def _require_text(value: object) -> object:
    if value is None:
        raise jinja2.TemplateError("a value is None, probably because an environment variable is not set")
    if not isinstance(value, str | Number | dt.date | PurePath | list | tuple | jinja2.Undefined):
        raise jinja2.TemplateError(f"a value is a {type(value).__name__}, which cannot be written as text")
    return value
