"""Print the public surface of whichever dagster_ips is on the path, as JSON that maps names to facts.

The arguments are further dotted paths to describe.
"""

import dataclasses
import inspect
import json
import pkgutil
import re
import sys
import typing
from importlib import import_module

import click
import pydantic

import dagster_ips as ips

MADE_BY_THE_LIBRARY = ("Capture", "Changes")
surface = {"code": ips.__file__}


def shown(default):
    """The same text in every process, and after a model has gained a field."""
    if isinstance(default, pydantic.BaseModel):
        return f"{type(default).__name__}({default.model_dump(exclude_defaults=True)})"
    return (
        repr(sorted(default)) if isinstance(default, frozenset) else re.sub(r" at 0x\w+", "", repr(default))
    )


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("dagster_ips")


def hints(value):
    try:
        return typing.get_type_hints(value)
    except NameError:  # A name that is imported only for typing.
        return {}


def classes_in(hint):
    if isinstance(hint, type) and is_ours(hint):
        yield hint
    for argument in typing.get_args(hint):
        for each in argument if isinstance(argument, list) else [argument]:
            yield from classes_in(each)


def describe_call(path, function):
    for index, p in enumerate(inspect.signature(function).parameters.values()):
        position = index if p.kind is p.POSITIONAL_OR_KEYWORD else None
        name = {p.VAR_KEYWORD: "**", p.VAR_POSITIONAL: "*"}.get(p.kind, p.name)
        is_required = p.default is p.empty and "*" not in name
        surface[f"{path}({name})"] = "required" if is_required else shown(p.default)
        if position is not None:
            surface[f"{path}({name}) position"] = position


def describe_fields(path, hint):
    """By the path on which a user meets a field, as the name of a result's class is not public."""
    for kind in classes_in(hint):
        if issubclass(kind, pydantic.BaseModel):
            for name, field in kind.model_fields.items():
                default = "required" if field.is_required() else field.get_default(call_default_factory=True)
                surface[f"{path}:{name}"] = default if field.is_required() else shown(default)
                for choice in choices(field.annotation):
                    surface[f"{path}:{name}={choice}"] = "allowed"
                describe_fields(f"{path}:{name}", field.annotation)
        elif dataclasses.is_dataclass(kind) and kind.__name__ not in ips.__all__:
            for field in dataclasses.fields(kind):
                surface[f"{path}.{field.name}"] = "field"
                describe_fields(f"{path}.{field.name}", hints(kind).get(field.name))


def choices(hint):
    if typing.get_origin(hint) is typing.Literal:
        return typing.get_args(hint)
    return [choice for argument in typing.get_args(hint) for choice in choices(argument)]


def describe(path, value):
    surface[path] = "exists"
    if inspect.isfunction(value):
        describe_call(path, value)
        describe_fields(f"{path}()", hints(value).get("return"))
    elif isinstance(value, type) and issubclass(value, Exception):
        surface[f"{path} is an IPSError"] = issubclass(value, ips.IPSError)
    elif isinstance(value, type):
        if issubclass(value, pydantic.BaseModel):
            describe_fields(path, value)
        elif value.__name__ not in MADE_BY_THE_LIBRARY:
            describe_call(path, value)
        names = {name for base in value.__mro__ if is_ours(base) for name in vars(base)}
        for name in sorted(name for name in names if not name.startswith(("_", "model_"))):
            member = getattr(value, name)
            surface[f"{path}.{name}"] = "exists"
            if inspect.isroutine(member):
                describe_call(f"{path}.{name}", member)


for name in ips.__all__:
    describe(name, getattr(ips, name))
for path in sys.argv[1:]:
    found = pkgutil.resolve_name(path)
    surface[path] = "exists"
    for name, member in vars(found).items() if inspect.ismodule(found) else ():
        if is_ours(member) and not name.startswith("_"):
            describe(f"{path}.{name}", member)
for name, field in ips.IPSIOManager.input_config_schema().items():
    surface[f"input config({name})"] = "required" if field.is_required else "optional"
    surface[f"input config({name}) type"] = field.config_type.key
for name, command in import_module("dagster_ips.cli").main.commands.items():
    surface[f"cli {name}"] = "exists"
    for parameter in command.params:
        for flag in parameter.opts:
            default = parameter.to_info_dict()["default"]
            surface[f"cli {name}({flag})"] = "required" if parameter.required else shown(default)
            surface[f"cli {name}({flag}) is a switch"] = (
                isinstance(parameter, click.Option) and parameter.is_flag
            )
print(json.dumps(surface))
