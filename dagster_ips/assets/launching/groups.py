"""Put the assets that a tick launches into as few runs as they can share."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

import dagster as dg

from dagster_ips.batch.definition import Definition


@dataclass(frozen=True)
class Launch:
    """One asset in a run that is about to be requested."""

    asset: dg.AssetsDefinition
    definition: Definition
    inputs: Mapping[str, Mapping[str, Any]]
    """For each of the op's inputs, the change that the sensor sees, as run config."""
    batch: str | None
    """`None` if nothing is pending yet, and the asset only follows another one of its run."""
    series: str
    attempt: int
    resource_keys: Set[str]
    """Those of the asset and of its checks."""
    runs_alone: bool

    @property
    def tables(self) -> set[str]:
        read = (*self.definition.sources.values(), *self.definition.lookups.values())
        return {self.definition.table, *(source.full_name for source in read)}

    @property
    def setting(self) -> object:
        """What the steps of a run have in common. A resource that fails to start fails them all."""
        op = self.asset.op
        tags = {key: value for key, value in op.tags.items() if key != "dagster/priority"}
        read = (*self.definition.sources.values(), *self.definition.lookups.values())
        # The first step starts Spark, with the jars of the catalogs that it knows.
        catalogs = {source.catalog.resolved_name() for source in read if source.catalog}
        return self.resource_keys, op.pool, tags, catalogs


@dataclass(eq=False)
class Group:
    """The assets of one run."""

    launches: list[Launch] = field(default_factory=list)
    tables: set[str] = field(default_factory=set)
    targets: set[str] = field(default_factory=set)
    partitions_def: dg.PartitionsDefinition[str] | None = None

    @classmethod
    def of(cls, launch: Launch) -> Group:
        return cls([launch], launch.tables, {launch.definition.table}, launch.asset.partitions_def)

    def can_share_with(self, other: Group) -> bool:
        ours, theirs = self.launches[0], other.launches[0]
        return (
            not (ours.runs_alone or theirs.runs_alone or self.tables.isdisjoint(other.tables))
            and ours.setting == theirs.setting
            and not (self._follows_a_retry_in(other) or other._follows_a_retry_in(self))
            and (
                None in (self.partitions_def, other.partitions_def)
                or self.partitions_def == other.partitions_def
            )
        )

    def _follows_a_retry_in(self, other: Group) -> bool:
        """An asset that keeps failing would keep stopping those downstream, which may have other sources."""
        retried = {launch.asset.key for launch in other.launches if launch.attempt > 1}
        return bool(retried) and any(
            retried.intersection(each.asset.dependency_keys) for each in self.launches
        )

    def __add__(self, other: Group) -> Group:
        return Group(
            [*self.launches, *other.launches],
            self.tables | other.tables,
            self.targets | other.targets,
            self.partitions_def or other.partitions_def,
        )


@dataclass
class Groups:
    runs: list[Group] = field(default_factory=list)

    def add(self, launch: Launch, upstream: Collection[str], unbuilt: Collection[str]) -> bool:
        """Add an asset, after those upstream of it. Returns False if it has to wait for a later tick.

        With nothing pending, it needs one of the `upstream` tables in its own run, and all the `unbuilt`.
        """
        merged, absorbed = Group.of(launch), []
        for group in sorted(self.runs, key=lambda group: group.targets.isdisjoint(upstream)):
            if group.can_share_with(merged):
                merged = group + merged
                absorbed.append(group)
        if launch.batch is None and (
            merged.targets.isdisjoint(upstream) or not merged.targets.issuperset(unbuilt)
        ):
            return False
        self.runs = [*(group for group in self.runs if group not in absorbed), merged]
        return True
