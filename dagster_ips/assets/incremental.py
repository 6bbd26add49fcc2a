"""Find an incremental asset's definition and function in a Dagster asset's metadata."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import dagster as dg
from pydantic import BaseModel

from dagster_ips.assets.dagster_internals import specs
from dagster_ips.assets.sql.functions import CODE_DIGEST
from dagster_ips.assets.sql.view import InlinedView
from dagster_ips.batch.capture.inputs import Function
from dagster_ips.batch.definition import Definition
from dagster_ips.errors import IPSError
from dagster_ips.iceberg.schema import digest
from dagster_ips.query.identity.code_digest import code_digest, function_digest, outside_digests
from dagster_ips.query.identity.outside_inputs import secret_digest
from dagster_ips.spark.config.settings import SECRET_NAMES

DEFINITION = "dagster_ips/definition"
VERIFY_CHECK = "dagster_ips/verify"
"""The metadata key that marks a check as too expensive to run with each batch."""

_DEFINED: WeakValueDictionary[int, Incremental] = WeakValueDictionary()


@dataclass(frozen=True, repr=False)
class Incremental:
    """An incremental asset's definition and function. Kept in metadata, which survives Dagster's copies."""

    definition: Definition
    function: Callable[..., Any]
    io_manager_key: str
    inputs: Mapping[str, str]
    """For each source, the op input that carries its run config. Two sources of one asset share an input."""
    views: Mapping[str, InlinedView] = field(default_factory=dict)
    """The function's parameters that take a view. The tables behind them are in the definition."""

    def __post_init__(self) -> None:
        _DEFINED[id(self)] = self

    def __repr__(self) -> str:
        return self.definition.strategy.describe()

    def with_spec(self, spec: dg.AssetSpec) -> Incremental:
        """A copy with the spec's key and code version, which Dagster can change after decoration."""
        definition = replace(
            self.definition,
            owner=spec.key.to_user_string(),
            code_version=spec.code_version,
            code_digest=self._code_digest if self.definition.output else None,
        )
        return replace(self, definition=definition)

    @cached_property
    def _code_digest(self) -> str:
        """Computed on first use.

        At decoration, helpers further down the user's module are not defined yet.
        """
        given: str | None = getattr(self.function, CODE_DIGEST, None)
        own = given or function_digest(self.function, takes_config=bool(self.other_parameters))
        if not self.views:
            return own
        language, code, *dependencies = own.split(":")
        views = {name: view.version for name, view in self.views.items()}
        return ":".join([language, digest([code, views]), *dependencies])

    @property
    def other_parameters(self) -> list[str]:
        tables = {*self.definition.sources, *self.definition.lookups, *self.views}
        return [name for name in inspect.signature(self.function).parameters if name not in tables]

    def definition_for(self, given: Mapping[str, Any]) -> Definition:
        """The definition, with a digest of the config and resources that `bind` would fill in."""
        others = {name: given[name] for name in self.other_parameters}
        context, config = others.pop("context", None), others.pop("config", None)
        if config is None and "context" in self.other_parameters:
            # With no context, the op must have no config schema. Dagster gives such an op an empty config.
            config = {} if context is None else context.op_execution_context.op_config
        secrets: list[object] = []
        digests = [code_digest(_without_secrets(each, secrets)) for each in (config, others)]
        # The code's digest is computed once in a process. An environment variable or a file that the function
        # reads may change after that, so those are digested on every run.
        has_dependencies = (self.definition.code_digest or "").count(":") > 1
        outside = outside_digests(self.function) if has_dependencies else []
        digests.append(code_digest([secret_digest(code_digest(secrets)) if secrets else None, outside]))
        return replace(self.definition, config_digest=":".join(digests))

    def bind(self, given: Mapping[str, Any]) -> Function:
        """The function, with its views, context, config and resources filled in."""
        others = {name: given[name] for name in self.other_parameters}
        # Under ExternalWrite the context is passed unchanged. Such an asset has no partitions to filter by,
        # and Dagster Pipes reads the context's partition attributes.
        if "context" in others and self.definition.output:
            others["context"] = _WithoutPartitions(others["context"], self.definition.table)
        parameters = inspect.signature(self.function).parameters

        def call(tables: Mapping[str, Any]) -> Any:
            views = {name: view.rows(self.definition.table, tables) for name, view in self.views.items()}
            return self.function(**{n: t for n, t in tables.items() if n in parameters}, **views, **others)

        return call


def _without_secrets(value: object, secrets: list[object]) -> object:
    """The fields of config or of a configurable resource. Those named like a secret go to `secrets`."""
    fields = dict(value) if isinstance(value, BaseModel | Mapping) else None
    if fields is None:
        if isinstance(value, list):
            return [_without_secrets(each, secrets) for each in value]
        return value.value if isinstance(value, Enum) else value
    kept = {}
    for name, each in sorted(fields.items(), key=lambda item: str(item[0])):
        if re.search(SECRET_NAMES, str(name)):
            secrets.append(each)
        else:
            kept[name] = _without_secrets(each, secrets)
    return kept


def find_incremental(spec: dg.AssetSpec) -> Incremental | None:
    found = getattr(spec.metadata.get(DEFINITION), "declared", None)
    return found.with_spec(spec) if isinstance(found, Incremental) else None


def incremental_assets(
    assets: Iterable[dg.AssetsDefinition],
) -> dict[dg.AssetKey, tuple[dg.AssetsDefinition, Incremental]]:
    """The incremental assets among these assets, by asset key and sorted by key."""
    pairs = {spec.key: (a, found) for a in assets for spec in specs(a) if (found := find_incremental(spec))}
    return dict(sorted(pairs.items(), key=lambda item: item[0].to_user_string()))


def known_definitions() -> list[Definition]:
    """The definitions of all incremental assets in this process.

    In a script, Dagster tells a run only about the assets that the run selects.
    """
    return [each.definition for reference in _DEFINED.valuerefs() if (each := reference())]


class _WithoutPartitions:
    """A proxy for the run's context that raises on access to any partition attribute."""

    def __init__(self, context: object, table: str) -> None:
        self._context = context
        self._table = table

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._context)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("partition_", "asset_partition", "has_partition", "multi_partition")):
            raise IPSError(
                f"{self._table}: context.{name} is not available in an incremental asset. The function gets "
                "the changed rows of all partitions, so a filter on the run's partition would lose rows. "
                "Remove the filter: partition_expr assigns rows to partitions."
            )
        value = getattr(self._context, name)
        return _WithoutPartitions(value, self._table) if name == "op_execution_context" else value
