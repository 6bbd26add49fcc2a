"""Turn a decorated function and Dagster's arguments into the parts of an asset."""

from __future__ import annotations

import inspect
import re
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import dagster as dg

from dagster_ips.arguments import as_text
from dagster_ips.assets.dagster_internals import CallableAsset
from dagster_ips.assets.run_tags import USER_TAGS
from dagster_ips.assets.source import TABLE, CoercibleToAssetKey
from dagster_ips.assets.termination import until_ended
from dagster_ips.batch.capture.changes import Changes
from dagster_ips.errors import DefinitionError

KINDS = frozenset({"iceberg", "spark"})
Step = Callable[[dg.AssetExecutionContext, Mapping[str, Any]], Iterator[Any]]
_ANY_RESOURCE = typing.cast(Any, dg.ResourceParam)[Any]


def check_arguments(
    table: str, decorator: str, unknown: Mapping[str, object], **tag_arguments: Mapping[str, Any] | None
) -> None:
    """Refuse keywords that the decorator does not take, and run tags among the tags of an asset or op."""
    if unknown:
        raise DefinitionError(f"{table}: {decorator} takes no argument {sorted(unknown)}. Remove it.")
    for argument, tags in tag_arguments.items():
        if misplaced := [tag for tag in USER_TAGS if tag in (tags or {})]:
            raise DefinitionError(
                f"{table}: {misplaced[0]} is a run tag, and does nothing in {argument}. Set it on a run."
            )


def asset_key(
    table: str, key: CoercibleToAssetKey | None, name: str | None, prefix: str | Sequence[str] | None
) -> dg.AssetKey:
    if key is not None:
        if name or prefix:
            raise DefinitionError(f"{table}: key cannot be combined with name or key_prefix. Remove one.")
        return key if isinstance(key, dg.AssetKey) else dg.AssetKey(key)
    default = dg.AssetKey([name] if name else table.split("."))
    return default.with_prefix(prefix) if prefix else default


def previous_owners(table: str, keys: Sequence[CoercibleToAssetKey]) -> tuple[str, ...]:
    """Each previous asset key as the string under which its cursor is stored."""
    names = []
    for key in [keys] if isinstance(keys, str | dg.AssetKey) or not isinstance(keys, Sequence) else keys:
        parts = key.split("/") if isinstance(key, str) else key.path if isinstance(key, dg.AssetKey) else key
        if not (
            parts and isinstance(parts, Sequence) and all(isinstance(p, str) and p.strip() for p in parts)
        ):
            raise DefinitionError(f"{table}: previous_keys has {key!r}. Give keys such as 'staging/plays'.")
        names.append("/".join(parts).strip())
    return tuple(names)


def op_name(key: dg.AssetKey) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", "__".join(key.path))


def parameter_hints(function: Callable[..., Any]) -> dict[str, Any]:
    """The function's parameter annotations.

    Each is resolved separately, so that a name imported under `TYPE_CHECKING` does not break the others.
    """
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
            f"{table}: the table properties {unset} have no value. Give strings. For an EnvVar, call its "
            "get_value()."
        )
    return {key: as_text(value) for key, value in (given or {}).items()}


def named_parameters(table: str, function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters
    if any(p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters.values()):
        raise DefinitionError(
            f"{table}: the function is called by name, with keyword arguments. Remove its *args, **kwargs or "
            "`/`."
        )
    return list(parameters)


def build_asset(
    spec: dg.AssetSpec,
    step: Step,
    hints: Mapping[str, Any],
    *,
    resource_keys: Iterable[str],
    ins: Mapping[str, dg.AssetIn],
    **multi_asset_arguments: Any,
) -> dg.AssetsDefinition:
    """An asset whose op runs `step`. `hints` annotates the user's context, config and resource parameters."""
    build = dg.multi_asset(name=op_name(spec.key), specs=[spec], ins=ins, **multi_asset_arguments)
    # Dagster takes a parameter that is not a resource or config for an input: it raises, or adds the input.
    try:
        asset = build(op_function(step, hints, inputs=ins, resources=resource_keys))
        unbound = [name for name in hints if name in asset.op.ins]
    except dg.DagsterInvalidDefinitionError as error:
        if not (unbound := [name for name in hints if f"'{name}'" in str(error)]):
            raise
    if unbound:
        not_inputs = "are not in sources or lookups, and " if ins else ""
        raise DefinitionError(
            f"{spec.metadata[TABLE]}: the function's parameters {unbound} {not_inputs}are not annotated as "
            "resources. Correct their names, annotate them, or remove them."
        )
    return CallableAsset.of(asset)


def op_function(
    step: Step,
    hints: Mapping[str, Any],
    *,
    inputs: Iterable[str] = (),
    resources: Iterable[str] = (),
) -> Callable[..., Any]:
    """Wrap `step` in a function whose signature tells Dagster which inputs, resources and config to pass.

    `hints` annotates any further parameters. `step` gets the context, and all the arguments by name.
    """

    def body(context: dg.AssetExecutionContext, **given: Any) -> Iterator[Any]:
        yield from until_ended(context, step(context, {**given, "context": context}))

    annotations: dict[str, Any] = {"context": dg.AssetExecutionContext}
    annotations |= dict.fromkeys(inputs, Any) | dict.fromkeys(resources, _ANY_RESOURCE)
    for name, hint in hints.items():
        annotations.setdefault(name, Any if hint is inspect.Parameter.empty else hint)
    by_name = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, by_name, annotation=hint) for name, hint in annotations.items()]
    body.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    body.__annotations__ = annotations
    return body
