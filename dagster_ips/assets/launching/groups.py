"""Group the assets that a tick launches into as few runs as possible."""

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
    """For each of the op's inputs, the pending change that the sensor found, as run config."""
    batch: str | None
    """The pending batch's id. `None` if the asset runs only because an upstream asset is in the same run."""
    series: str
    attempt: int
    resource_keys: Set[str]
    """The resources that the asset and its checks require."""
    runs_alone: bool

    @property
    def tables(self) -> set[str]:
        read = self.definition.tables_read.values()
        return {self.definition.table, *(source.full_name for source in read)}

    @property
    def run_requirements(self) -> object:
        """What must be equal for two assets to share a run.

        Resources are included, because a resource that fails to start fails every step of the run.
        """
        op = self.asset.op
        tags = {key: value for key, value in op.tags.items() if key != "dagster/priority"}
        read = self.definition.tables_read.values()
        # The first step starts Spark, and loads jars only for the catalogs that this step reads.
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
            and ours.run_requirements == theirs.run_requirements
            and not (self._is_downstream_of_a_retry_in(other) or other._is_downstream_of_a_retry_in(self))
            and (
                None in (self.partitions_def, other.partitions_def)
                or self.partitions_def == other.partitions_def
            )
        )

    def _is_downstream_of_a_retry_in(self, other: Group) -> bool:
        """Whether an asset of this group is downstream of one that `other` retries.

        In a shared run, each failed retry would skip the downstream asset, which may have other sources.
        """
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
        """Add an asset, after its upstream assets. Returns False if the asset must wait for a later tick.

        An asset with no pending batch is added only if its run also writes one of its `upstream` tables, and
        all of its `unbuilt` sources.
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
