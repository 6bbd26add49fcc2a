"""Validate the arguments that users pass in."""

from __future__ import annotations

import os
import re
import typing
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from dagster_ips.errors import DefinitionError, IPSError

T = TypeVar("T")

UPKEEP_SWITCH = "dagster-ips.upkeep"
"""The table property that switches upkeep on or off. The library sets it to true on a table it creates."""


def validate(owner: str, declared_by: object, **values: object) -> None:
    """Check each value against the type annotation of the same name in a function or a dataclass.

    No value is converted: the string "false" is not a boolean, and True is not a number.

    Args:
        owner: The table, job or sensor that the error names.
        declared_by: The function or class that has the annotations.
        **values: The values to check, by parameter name.
    """
    for name, value in values.items():
        try:
            _adapter(declared_by, name).validate_python(value, strict=True)
        except ValidationError as error:
            # Pydantic reports one error for each member of a union, and each starts with "Input should be".
            errors = error.errors()
            allowed = " or ".join(dict.fromkeys(e["msg"].removeprefix("Input should be ") for e in errors))
            wrong = errors[-1]["input"]
            subject = "It" if wrong is value else f"Its item {wrong!r}"
            raise DefinitionError(f"{owner}: {name} is {value!r}. {subject} must be {allowed}.") from None


@cache
def _adapter(declared_by: object, name: str) -> TypeAdapter[Any]:
    return TypeAdapter(typing.get_type_hints(declared_by, include_extras=True)[name])


def check_table_name(table: object) -> str:
    if not isinstance(table, str) or "." not in table or not all(part.strip() for part in table.split(".")):
        raise DefinitionError(f"{table!r} is not a table's name. Write namespace.table, without the catalog.")
    if found := re.search(r"[#?\t\r\n\0]", table):
        raise DefinitionError(
            f"{table!r}: a table's name cannot contain {found[0]!r}, because the name becomes part of the "
            "URLs of the table's files. Choose another name."
        )
    return table


def as_text(value: object) -> str:
    """A setting as the string that Iceberg and Spark expect: `true`, not `True`."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def resolve(owner: str, setting: str, given: T) -> T | str:
    """The value of a Dagster `EnvVar`, which Dagster resolves only in a run. Other values pass unchanged."""
    if (variable := getattr(given, "env_var_name", None)) is None:
        return given
    if variable not in os.environ:
        raise IPSError(
            f"{owner}: {setting} comes from the environment variable {variable}, which is not set. Set it "
            "wherever Dagster loads or runs this code."
        )
    return os.environ[variable]


def check_upkeep_switch(table: str, properties: Mapping[str, str]) -> bool:
    """Whether a table's properties leave upkeep on. Raises if the property is misspelt or not a boolean."""
    for key in properties.keys() - {UPKEEP_SWITCH}:
        if re.fullmatch(r"\s*((dagster.?)?ips.)?upkeep\s*", key, re.IGNORECASE):
            raise DefinitionError(
                f"{table}: the table property {key!r} is misspelt. Name it {UPKEEP_SWITCH}."
            )
    given = properties.get(UPKEEP_SWITCH, "true")
    if given.strip().lower() not in ("true", "false"):
        raise DefinitionError(
            f"{table}: the table property {UPKEEP_SWITCH} is {given!r}. Set it to true or false."
        )
    return given.strip().lower() == "true"
