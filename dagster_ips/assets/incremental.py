"""Find an incremental asset's definition behind Dagster's, and call its function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import dagster as dg

from dagster_ips.assets.dagster_internals import specs
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.inputs import Function
from dagster_ips.errors import IPSError
from dagster_ips.query.code_digest import PYTHON_VERSION, Depth, code_digest
from dagster_ips.strategies.auto import Auto

DEFINITION = "dagster_ips/definition"
CODE_DIGEST = "dagster_ips_code_digest"
"""The attribute in which a function that the library builds from SQL has the digest of that SQL."""


@dataclass(frozen=True, repr=False)
class Incremental:
    """An incremental asset's definition and function. Kept in metadata, which survives Dagster's copies."""

    definition: Definition
    function: Callable[..., Any]
    io_manager_key: str
    inputs: Mapping[str, str]
    """For each source, the op's input that carries its config. Two sources of one asset share one."""

    def __repr__(self) -> str:
        return self.definition.strategy.describe()

    def with_spec(self, spec: dg.AssetSpec) -> Incremental:
        """A copy with the spec's key and code version, which Dagster can change after decoration."""
        owner, version = spec.key.to_user_string(), spec.code_version
        code = self._code_digest if isinstance(self.definition.strategy, Auto) else None
        definition = replace(self.definition, owner=owner, code_version=version, code_digest=code)
        return replace(self, definition=definition)

    @cached_property
    def _code_digest(self) -> str:
        """Not made at decoration, when the helpers below the function are not defined yet."""
        given: str | None = getattr(self.function, CODE_DIGEST, None)
        return given or f"{PYTHON_VERSION}:{code_digest(self.function, Depth.CLOSURES)}"

    @property
    def other_parameters(self) -> list[str]:
        tables = {*self.definition.sources, *self.definition.lookups}
        return [name for name in inspect.signature(self.function).parameters if name not in tables]

    def bind(self, given: Mapping[str, Any]) -> Function:
        """The function, with its context, config and resources filled in."""
        others = {name: given[name] for name in self.other_parameters}
        # An external write has no partitions to filter by, and Dagster Pipes asks the context about them.
        if "context" in others and self.definition.output:
            others["context"] = _WithoutPartitions(others["context"], self.definition.table)
        return lambda tables: self.function(**tables, **others)


def find_incremental(spec: dg.AssetSpec) -> Incremental | None:
    found = spec.metadata.get(DEFINITION)
    return found.with_spec(spec) if isinstance(found, Incremental) else None


def incremental_assets(
    assets: Iterable[dg.AssetsDefinition],
) -> dict[dg.AssetKey, tuple[dg.AssetsDefinition, Incremental]]:
    """The incremental assets among these, by key and in its order."""
    pairs = {spec.key: (a, found) for a in assets for spec in specs(a) if (found := find_incremental(spec))}
    return dict(sorted(pairs.items(), key=lambda item: item[0].to_user_string()))


class _WithoutPartitions:
    """A proxy for the run's context that refuses every question about partitions."""

    def __init__(self, context: object, table: str) -> None:
        self._context = context
        self._table = table

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._context)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("partition_", "asset_partition", "has_partition", "multi_partition")):
            raise IPSError(
                f"{self._table}: context.{name} is not available in an incremental asset. The function is "
                "given the changed rows, whatever partitions they are in, so filtering by the run's would "
                "lose some. Remove the filter; partition_expr does that work."
            )
        value = getattr(self._context, name)
        return _WithoutPartitions(value, self._table) if name == "op_execution_context" else value
