"""Find the incremental assets in Dagster definitions, and open their catalogs outside any run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, cast

import dagster as dg

from dagster_ips.assets.incremental import Incremental, incremental_assets
from dagster_ips.assets.io_manager import IPSIOManager
from dagster_ips.assets.source import CoercibleToAssetKey
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.environment import Environment
from dagster_ips.errors import IPSError

Location = dg.Definitions | dg.RepositoryDefinition | Callable[..., dg.Definitions]
Defs = Location | Sequence[Location]
"""One code location's definitions, lazy or not, or several."""
Key = CoercibleToAssetKey

# A person is waiting, so an outage is reported sooner than in a run.
_RETRY_TIMEOUT_SECONDS = 3


@dataclass(frozen=True)
class Asset:
    """An incremental asset, with the resources of its code location."""

    assets_def: dg.AssetsDefinition
    incremental: Incremental
    resources: Mapping[str, Any]

    @property
    def definition(self) -> Definition:
        return self.incremental.definition

    @property
    def key(self) -> str:
        return self.definition.owner


def key_text(key: Key) -> str:
    if isinstance(key, dg.AssetKey):
        return key.to_user_string()
    return key if isinstance(key, str) else "/".join(key)


class Project:
    """The definitions that a command works on. Its connections close when the `with` block ends."""

    def __init__(self, defs: Defs) -> None:
        self.assets: list[Asset] = []
        self._managers: list[object] = []
        self._opened: dict[int, Environment | IPSError] = {}
        self._stack = ExitStack()
        # Definitions and lazy definitions are tuples themselves.
        is_several = isinstance(defs, list) or type(defs) is tuple
        for location in cast(Sequence[Location], defs if is_several else [defs]):
            self._add(location)

    def __enter__(self) -> Project:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _add(self, location: Any) -> None:
        if callable(location) and not isinstance(location, dg.RepositoryDefinition):
            location = location()
        given: Mapping[str, Any] = {}
        if isinstance(location, dg.Definitions):
            given, location = location.resources or {}, location.get_repository_def()
        if not isinstance(location, dg.RepositoryDefinition):
            raise IPSError(f"A {type(location).__name__} holds no definitions. Give a dagster.Definitions.")
        self._managers += [resource for resource in given.values() if isinstance(resource, IPSIOManager)]
        for assets_def, incremental in incremental_assets(location.assets_defs_by_key.values()).values():
            resources = {**assets_def.resource_defs, **given}
            self.assets.append(Asset(assets_def, incremental, resources))
            self._managers.append(resources[incremental.io_manager_key])

    def select(self, key: Key | None) -> list[Asset]:
        chosen = [asset for asset in self.assets if key is None or asset.key == key_text(key)]
        if key is not None and not chosen:
            known = ", ".join(asset.key for asset in self.assets) or "none"
            raise IPSError(
                f"{key_text(key)}: no incremental asset has this key. The definitions have: {known}."
            )
        return chosen

    def environment(self, asset: Asset) -> Environment:
        return self._open(asset.resources[asset.incremental.io_manager_key])

    def environments(self) -> list[Environment]:
        """An environment for each IO manager, including one that no asset uses."""
        return [self._open(manager) for manager in {id(m): m for m in self._managers}.values()]

    def describe(self, asset: Asset, error: Exception) -> str:
        """An error as one message, with no secret in it."""
        if isinstance(error, IPSError):
            return str(error)
        return f"{asset.definition.table}: {self.environment(asset).describe(error)}"

    def _open(self, resource: object) -> Environment:
        if id(resource) not in self._opened:
            try:
                self._opened[id(resource)] = self._stack.enter_context(
                    connect(resource, retry_timeout_seconds=_RETRY_TIMEOUT_SECONDS)
                )
            except IPSError as error:
                self._opened[id(resource)] = error
        opened = self._opened[id(resource)]
        if isinstance(opened, IPSError):
            raise opened
        return opened


def error_text(error: BaseException) -> str:
    """Dagster's own message, and the exception that it wraps."""
    chain = (e for e in (error, error.__cause__) if e is not None)
    return " ".join(" ".join(str(e).partition("Stack Trace:")[0].split()) for e in chain)[:1000]


@contextmanager
def connect(resource: object, **options: Any) -> Iterator[Environment]:
    """Set up an IO manager outside a run. `options` are those of its `environment`."""
    with ExitStack() as stack:
        try:
            manager = stack.enter_context(dg.build_resources({"ips": resource})).ips
        except dg.DagsterError as error:
            raise IPSError(
                f"The IO manager could not be set up: {error_text(error)} Give this command the environment "
                "variables that runs have."
            ) from None
        if not isinstance(manager, IPSIOManager):
            raise IPSError(f"The IO manager is a {type(manager).__name__}. Make it an IPSIOManager.")
        yield stack.enter_context(manager.environment(**options))
