"""Read the change between any two snapshots, with no cursor."""

from __future__ import annotations

import datetime as dt
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from dagster_ips.arguments import check_table_name, resolve
from dagster_ips.batch.capture.changes import Changes
from dagster_ips.batch.capture.reading import SourceInput, TableReader
from dagster_ips.batch.decide.spans import SourceSpan, batch_id
from dagster_ips.batch.definition import SourceDefinition
from dagster_ips.batch.environment import Environment
from dagster_ips.consumer.saved import SOURCE
from dagster_ips.iceberg.time_travel import snapshot_at

if TYPE_CHECKING:
    from dagster_ips.assets.catalog import IcebergCatalog


@contextmanager
def changes_between(
    catalog: IcebergCatalog,
    table: str,
    *,
    from_snapshot: int | dt.datetime | None,
    to_snapshot: int | dt.datetime | None = None,
    range_columns: Sequence[str] = (),
    icdc_namespace: str = "ips_icdc",
) -> Iterator[Changes]:
    """Read the change between any two snapshots of a table, inside a `with` block. No cursor is kept.

    Args:
        catalog: The catalog that holds the table.
        table: `namespace.table`.
        from_snapshot: Exclusive: an id, a time, or `None` for the table's beginning.
        to_snapshot: Inclusive: an id, a time, or `None` for the table's head.
        range_columns: The columns to report ranges for.
        icdc_namespace: Where the ICDC table is made.

    Yields:
        The change. Its ICDC table is dropped when the block ends.

    Raises:
        MissingTableError: If the table does not exist.
        IPSError: If a snapshot or time is not in the table's history, or a range column does not exist.

    Example:
        ```python
        import dagster_ips as ips

        catalog = ips.IcebergCatalog.local("warehouse")
        first = catalog.load().load_table("raw.plays").snapshots()[0].snapshot_id
        with ips.changes_between(catalog, "raw.plays", from_snapshot=first, range_columns=["day"]) as changes:
            print(f"{changes.added.count()} rows were added, on the days {changes.ranges['day']}")
        ```
    """
    env, table = Environment.connect(catalog, icdc_namespace), resolve("changes_between", "table", table)
    with closing(env), TableReader(env, "changes_between", check_table_name(table)) as reader:
        state = env.lake.load(table)
        start = None if from_snapshot is None else snapshot_at(state, state.head, from_snapshot)
        end = state.head if to_snapshot is None else snapshot_at(state, state.head, to_snapshot)
        span = SourceSpan(
            SOURCE, SourceDefinition(table, range_columns=range_columns), state, None, start, end, end
        )
        source = SourceInput(
            reader,
            span,
            is_full=start is None,
            batch_id=batch_id("", [span], is_full=start is None),
            range_columns=span.definition.range_columns,
        )
        yield Changes(source)
