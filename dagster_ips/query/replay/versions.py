"""Read an operator's rows both after and before a batch, with one scan where that is cheaper than two."""

from __future__ import annotations

from pyspark.sql import DataFrame

from dagster_ips.jvm.catalyst import Java
from dagster_ips.query.read.operators import Operator
from dagster_ips.query.read.repeatability import has_unrepeatable_function
from dagster_ips.query.replay.evaluation import Evaluation, Version
from dagster_ips.query.replay.restriction import Restriction
from dagster_ips.spark.delta import Delta
from dagster_ips.spark.local_rows import is_small
from dagster_ips.spark.rows import materialize, union

NEW_AND_OLD = Version.NEW, Version.OLD
"""The versions in the order of a `Delta`'s sides."""
_SCANS_PER_NETTED_ROW = 20
"""Netting a row costs about as much as scanning this many."""


def both_versions(
    evaluation: Evaluation, node: Operator, change: Delta | None, wanted: Restriction | None
) -> list[DataFrame | Java]:
    """The operator's wanted rows, new and old. The old ones may be computed from the new and the change."""
    if change is None:
        return [evaluation.plan(node, Version.NEW, wanted)] * 2
    scanned = evaluation.rows_scanned(node, wanted) if wanted and wanted.keys.count else 0
    is_large = scanned > evaluation.tuning.large_target_rows
    if not (is_large and node.is_row_wise) or node.volatile or has_unrepeatable_function(node):
        return [evaluation.plan(node, version, wanted) for version in NEW_AND_OLD]
    new = materialize(evaluation.rows(node, Version.NEW, wanted))
    if not is_small(new) and new.count() * _SCANS_PER_NETTED_ROW > scanned:
        return [new, evaluation.plan(node, Version.OLD, wanted)]
    added, *removed = (evaluation.filtered(node, rows, wanted) for rows in change.sides)
    return [new, Delta(union([new, *removed]), added).net().added]
