"""Derive YAML attributes from the Python arguments that they set, so that each option is declared once."""

import inspect
import re
import typing
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, Field, create_model

Model = TypeVar("Model", bound=BaseModel)


def with_fields_of(
    *declarers: Callable[..., Any], only: Collection[str] | None = None
) -> Callable[[type[Model]], type[Model]]:
    """A class decorator that adds a field for each parameter of these functions or dataclasses.

    A field gets its parameter's type and default, and its description from the docstring's `Args`. No added
    field is required. A field that the class declares itself is left as it is.

    Args:
        *declarers: The functions or dataclasses.
        only: The parameters to add. By default all.
    """

    def decorate(model: type[Model]) -> type[Model]:
        fields: dict[str, Any] = {}
        for declarer in declarers:
            hints = typing.get_type_hints(declarer, include_extras=True)
            for name, parameter in inspect.signature(declarer).parameters.items():
                if name in model.model_fields or (only is not None and name not in only):
                    continue
                hint, default = hints[name], parameter.default
                if hint == Sequence[str]:
                    hint |= str  # One name needs no list.
                if default is parameter.empty:
                    hint, default = hint | None, None
                if not isinstance(default, str | int | float):
                    default = None  # Stands for an empty collection. Only fields that are set are passed on.
                fields.setdefault(name, (hint, Field(default, description=_description(declarer, name))))
        return create_model(
            model.__name__, __base__=model, __module__=model.__module__, __doc__=model.__doc__, **fields
        )

    return decorate


def _description(declarer: Callable[..., Any], parameter: str) -> str | None:
    found = re.search(
        rf"^    {parameter}: (.*(?:\n        .*)*)", inspect.getdoc(declarer) or "", re.MULTILINE
    )
    return " ".join(found[1].split()) if found else None
