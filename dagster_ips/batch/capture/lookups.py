"""Tell whether a lookup's rows have changed since the target's last full refresh, from metadata alone."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from dagster_ips.batch.decide.decision import Mode, Plan
from dagster_ips.batch.environment import Environment
from dagster_ips.iceberg.capture import capture
from dagster_ips.iceberg.cursor import LookupPosition
from dagster_ips.iceberg.manifests import Manifests
from dagster_ips.iceberg.table import TableState


def lookup_positions(
    env: Environment, plan: Plan, tables: Mapping[str, TableState]
) -> dict[str, LookupPosition]:
    """What the cursor records of each lookup after this batch."""
    positions = {}
    for name, table in tables.items():
        head = table.branch_head(plan.definition.lookups[name].branch)
        has_changed = False
        if plan.cursor and plan.mode is not Mode.FULL:
            has_changed = env.lake_of(table).with_retries(
                table.name, partial(_has_changed, table, plan.cursor.lookups.get(name), head)
            )
        positions[name] = LookupPosition(
            uuid=table.uuid, snapshot=head, schema_digest=table.schema_digest, has_changed=has_changed
        )
    return positions


def _has_changed(table: TableState, before: LookupPosition | None, head: int | None) -> bool:
    """Assumes a change if metadata cannot rule one out, as when the cursor records no lookups."""
    if before is None or before.has_changed:
        return True
    if not before.is_readable_in(table) or before.schema_digest != table.schema_digest:
        return True
    return before.snapshot != head and bool(capture(Manifests(table), before.snapshot, head).sides)
