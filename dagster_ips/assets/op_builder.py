"""Turn a decorated function and Dagster's arguments into the parts of an asset."""

from __future__ import annotations

import inspect
import re
import typing
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from typing import Any

import dagster as dg

from dagster_ips.assets.run_tags import USER_TAGS
from dagster_ips.batch.changes import Changes
from dagster_ips.errors import DefinitionError

SPEC_ARGUMENTS = {
    *("description", "metadata", "tags", "group_name", "code_version", "owners", "kinds", "deps"),
    *("automation_condition", "freshness_policy", "partitions_def"),
}
OP_ARGUMENTS = {
    "op_tags",
    "retry_policy",
    "backfill_policy",
    "pool",
    "hooks",
    "resource_defs",
    "config_schema",
}
OTHER_ARGUMENTS = {"key", "name", "key_prefix", "required_resource_keys"}
_ANY_RESOURCE = typing.cast(Any, dg.ResourceParam)[Any]


class CallableAsset(dg.AssetsDefinition):
    """Called directly, as in a unit test, it is the plain function. So are Dagster's copies of it."""

    @staticmethod
    def of(asset: dg.AssetsDefinition) -> dg.AssetsDefinition:
        asset.__class__ = CallableAsset
        return asset

    def __call__(self, *args: object, **kwargs: object) -> object:
        (declared,) = (v for v in _own_metadata(self.get_asset_spec()).values() if hasattr(v, "function"))
        return declared.function(*args, **kwargs)

    def map_asset_specs(self, fn: Callable[[dg.AssetSpec], dg.AssetSpec]) -> dg.AssetsDefinition:
        # The sensor and the commands would lose sight of an asset whose metadata `fn` replaces.
        def keeping_metadata(spec: dg.AssetSpec) -> dg.AssetSpec:
            mapped = fn(spec)
            return mapped.replace_attributes(metadata={**_own_metadata(spec), **mapped.metadata})

        return self.of(super().map_asset_specs(keeping_metadata))

    def with_attributes(self, **attributes: Any) -> dg.AssetsDefinition:
        own, copy = _own_metadata(self.get_asset_spec()), super().with_attributes(**attributes)
        if not own.keys() <= copy.get_asset_spec().metadata.keys():
            copy = copy.map_asset_specs(lambda spec: spec.merge_attributes(metadata=own))
        return self.of(copy)

    def subset_for(self, *args: Any, **kwargs: Any) -> dg.AssetsDefinition:
        subset = super().subset_for(*args, **kwargs)
        return self.of(subset) if subset.keys else subset


def _own_metadata(spec: dg.AssetSpec) -> dict[str, Any]:
    return {key: value for key, value in spec.metadata.items() if key.startswith("dagster_ips/")}


def check_arguments(table: str, decorator: str, given: Mapping[str, Any], known: Set[str]) -> None:
    if unknown := sorted(given.keys() - known):
        raise DefinitionError(f"{table}: {decorator} takes no argument {unknown}. Remove it.")
    for argument in ("tags", "op_tags"):
        if misplaced := [tag for tag in USER_TAGS if tag in (given.get(argument) or {})]:
            raise DefinitionError(
                f"{table}: {misplaced[0]} is a run tag, and does nothing in {argument}. Set it on a run."
            )


def asset_key(table: str, arguments: Mapping[str, Any]) -> dg.AssetKey:
    key, name, prefix = (arguments.get(argument) for argument in ("key", "name", "key_prefix"))
    if key is not None:
        if name or prefix:
            raise DefinitionError(f"{table}: key cannot be given with name or key_prefix. Choose one way.")
        return key if isinstance(key, dg.AssetKey) else dg.AssetKey(key)
    default = dg.AssetKey([name] if name else table.split("."))
    return default.with_prefix(prefix) if prefix else default


def op_name(key: dg.AssetKey) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", "__".join(key.path))


def parameter_hints(function: Callable[..., Any]) -> dict[str, Any]:
    """Each parameter's annotation on its own, so that one name imported only for typing spoils no other."""
    hints = {}
    for name, parameter in inspect.signature(function).parameters.items():
        hint = hints[name] = parameter.annotation
        if isinstance(hint, str):
            hints[name] = (
                Changes if hint.strip("'\"").rpartition(".")[2] == "Changes" else inspect.Parameter.empty
            )
            holder = type("Holder", (), {"__annotations__": {name: hint}})
            with suppress(NameError):
                namespace = getattr(inspect.unwrap(function), "__globals__", {})
                hints[name] = typing.get_type_hints(holder, namespace, include_extras=True)[name]
    return hints


def as_properties(table: str, given: Mapping[str, object] | None) -> dict[str, str]:
    if unset := [
        key for key, value in (given or {}).items() if value is None or isinstance(value, dg.EnvVar)
    ]:
        raise DefinitionError(
            f"{table}: the table properties {unset} have no value. Give text; for an EnvVar, its get_value()."
        )
    return {k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in (given or {}).items()}


def named_parameters(table: str, function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters
    if any(p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters.values()):
        raise DefinitionError(f"{table}: the function is called by name. Give it no *args, **kwargs or `/`.")
    return list(parameters)


def sign(
    body: Callable[..., Any], inputs: Iterable[str], resources: Iterable[str], others: Mapping[str, Any]
) -> Callable[..., Any]:
    """Give an op's function a signature made to order, so that Dagster finds config and resources in it."""
    annotations: dict[str, Any] = {"context": dg.AssetExecutionContext}
    annotations |= dict.fromkeys(inputs, Any) | dict.fromkeys(resources, _ANY_RESOURCE)
    for name, hint in others.items():
        annotations.setdefault(name, Any if hint is inspect.Parameter.empty else hint)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind, annotation=hint) for name, hint in annotations.items()]
    body.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    body.__annotations__ = annotations
    return body
