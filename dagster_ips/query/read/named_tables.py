"""Find the tables that a function reads by name, as with `spark.table`, instead of through its arguments."""

from __future__ import annotations

from pyspark.sql import DataFrame

from dagster_ips.jvm.catalyst import Java, items
from dagster_ips.spark import session


def tables_read_by_name(rows: DataFrame) -> set[tuple[str, str]]:
    """Each Iceberg table that is read at the head of a branch: its full name in lower case, and the branch.

    The library's own reads name a snapshot, so they are left out. Under Spark Connect the result is empty.
    """
    if session.is_connect(rows.sparkSession):
        return set()
    plan = rows._jdf.queryExecution().analyzed()
    plans = [plan, *items(plan.subqueriesAll())]
    # Walking a plan takes several calls to the JVM for each node, and few plans have a table at all.
    with_tables = (each for each in plans if any(map(_is_iceberg_table, items(each.collectLeaves()))))
    leaves = (leaf for each in with_tables for leaf in _leaves_with_rows(each))
    has_spec = not rows.sparkSession.version.startswith(("3.", "4.0"))
    return {
        (leaf.table().name().lower(), leaf.table().branch() or "main")
        for leaf in leaves
        if _is_iceberg_table(leaf)
        and not (leaf.timeTravelSpec().isDefined() if has_spec else leaf.table().snapshotId())
    }


def _leaves_with_rows(plan: Java) -> list[Java]:
    """Under `limit(0)` only a table's schema is read, as it is for a source with no snapshot."""
    if plan.nodeName() == "GlobalLimit" and plan.limitExpr().toString() == "0":
        return []
    children = items(plan.children())
    return [leaf for child in children for leaf in _leaves_with_rows(child)] if children else [plan]


def _is_iceberg_table(leaf: Java) -> bool:
    is_table = leaf.nodeName() == "DataSourceV2Relation"
    return bool(is_table and leaf.table().getClass().getSimpleName() == "SparkTable")
