"""What the components share: loading from YAML, and errors that name the file."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import dagster as dg
from pydantic import BaseModel, ConfigDict, PrivateAttr, ValidationInfo, field_validator, model_validator

from dagster_ips.arguments import as_text
from dagster_ips.components.sql_scalars import holds_sql, split_at_comma
from dagster_ips.components.templates import render
from dagster_ips.components.yaml_checks import check_yaml
from dagster_ips.errors import DefinitionError

Loaded = TypeVar("Loaded", bound="YamlComponent")
Scalar = str | bool | int | float


class Attributes(dg.Model):
    """A mapping in `defs.yaml`. Docstrings under its fields are their descriptions in `dg` and editors."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_split_values(cls, given: object) -> object:
        """Report a value that YAML split at a comma.

        Dagster validates before `check_yaml` can run, and would report only an unknown attribute.
        """
        if isinstance(given, dict):
            for mapping in (given, given.get("columns"), given.get("unchanged")):
                if isinstance(mapping, dict) and (cause := split_at_comma(mapping)):
                    raise ValueError(cause)
        return given

    @field_validator("*", mode="before")
    @classmethod
    def _reject_misread_booleans(cls, given: object, info: ValidationInfo) -> object:
        """YAML reads `yes` and `NO` as booleans, which pydantic would take for 1 and 0."""
        expected = str(cls.model_fields[info.field_name or ""].annotation)
        has_boolean = any(isinstance(item, bool) for item in (given if isinstance(given, list) else [given]))
        if has_boolean and "bool" not in expected and "Any" not in expected:
            raise ValueError("YAML reads this as true or false. Give a number, or put text in quotes")
        return given

    def given(self, *excluded: str) -> dict[str, Any]:
        """The attributes that the file sets, as keyword arguments. The others keep their Python defaults."""
        return self.model_dump(exclude_unset=True, exclude=set(excluded))


class YamlComponent(dg.Component, Attributes):
    """A component whose fields are its YAML schema.

    It is not a `Resolvable`, which evaluates every string as a Python literal: the SQL `'a'` would become
    `a`.
    """

    _origin: str | None = PrivateAttr(default=None)
    _folder: Path | None = PrivateAttr(default=None)

    @classmethod
    def get_model_cls(cls) -> type[BaseModel]:
        return cls

    @classmethod
    def load(cls: type[Loaded], attributes: BaseModel | None, context: dg.ComponentLoadContext) -> Loaded:
        resolution = context.resolution_context
        given = attributes.model_dump(exclude_unset=True) if attributes else {}
        tree = resolution.source_position_tree
        file, line = (Path(tree.position.filename), tree.position.start.line) if tree else (None, 1)
        if file and file.is_file():
            check_yaml(file, line)
        rendered = _render_templates(given, resolution.at_path("attributes"))
        with _prefix_errors(f"{file or context.path}:{line}"):
            component = cls.model_validate(rendered)
        component._origin = f"{file}:{line}" if file else None
        component._folder = context.path
        return component

    def origin(self, context: dg.ComponentLoadContext) -> str:
        """The file and line that define the component, for error messages."""
        return self._origin or str(context.path)

    def folder(self, context: dg.ComponentLoadContext) -> Path:
        """The component's own folder. `context` may be that of another component, which reads this one."""
        return self._folder or context.path

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        with _prefix_errors(self.origin(context)):
            return self.definitions(context)

    @abstractmethod
    def definitions(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        """Build the definitions. `build_defs` adds the component's file and line to any error."""


@contextmanager
def _prefix_errors(origin: str) -> Iterator[None]:
    try:
        yield
    except (DefinitionError, ValueError, dg.DagsterInvalidDefinitionError) as error:
        raise DefinitionError(f"{origin}: {error}") from None


def _render_templates(value: Any, context: dg.ResolutionContext) -> Any:
    if isinstance(value, dict):
        return {key: _render_templates(item, context.at_path(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_render_templates(item, context.at_path(index)) for index, item in enumerate(value)]
    if not isinstance(value, str) or "{{" not in value:
        return value
    tree, path = context.source_position_tree, context.path[1:]
    place = f"{tree.lookup_closest_and_path(context.path, None)[0]}: " if tree else ""
    with _prefix_errors(place + ".".join(map(str, path))):
        result = render(value, context, is_sql=holds_sql(path))
    return as_text(result) if isinstance(result, Scalar) else result
