"""What a parameter annotated `Changes` receives."""

from __future__ import annotations

from pyspark.sql import DataFrame

from dagster_ips.batch.capture.output_columns import mark_added
from dagster_ips.batch.capture.reading import SourceInput
from dagster_ips.iceberg.ranges import ChangeRange


class Changes:
    """One source's change in one batch. The DataFrames are lazy, and the other properties need no JVM.

    The library builds it: annotate a source's parameter with `Changes` to get one in place of a DataFrame.

    Raises:
        DefinitionError: If the annotated parameter is not in `sources`.

    Example:
        ```python
        import dagster_ips as ips

        @ips.incremental_asset(
            "reports.changed_days",
            sources={"plays": ips.Source(ips.iceberg_source("raw.plays"), range_columns=["day"])},
            strategy=ips.ExternalWrite(),
        )
        def changed_days(plays: ips.Changes) -> None:
            print(f"Snapshot {plays.to_snapshot} changed the days {plays.ranges['day']}")
        ```
    """

    def __init__(
        self,
        source: SourceInput,
        rows: DataFrame | None = None,
        *,
        is_empty: bool = False,
        are_rows_added: bool = False,
    ) -> None:
        self._source = source
        self._rows = rows
        self._is_empty = is_empty
        # When a writer calls the function on removed or older rows, those rows appear as `added`.
        self._stand_in = rows if are_rows_added else None

    def _shown(self, rows: DataFrame) -> DataFrame:
        return mark_added(rows.limit(0) if self._is_empty else rows, self._source.span.evolution)

    @property
    def rows(self) -> DataFrame:
        """The rows that a parameter annotated `DataFrame` would get."""
        return self.added if self._rows is None else self._shown(self._rows)

    @property
    def added(self) -> DataFrame:
        """Exactly the rows that the batch adds. A row that it both adds and removes is left out."""
        return self._shown(self._source.changed_rows.net.added if self._stand_in is None else self._stand_in)

    @property
    def removed(self) -> DataFrame:
        """Exactly the rows that the batch removes. A row that it both adds and removes is left out."""
        removed = self._source.changed_rows.net.removed if self._stand_in is None else None
        return self.added.limit(0) if removed is None else self._shown(removed)

    @property
    def current(self) -> DataFrame:
        """The whole source at `to_snapshot`."""
        self._source.note_scan({})
        return self._shown(self._source.new)

    @property
    def table(self) -> str:
        """The ICDC table's name, as `catalog.namespace.table`.

        The table holds all of `added`, and may hold other rows of `current`.
        """
        return f"{self._source.reader.env.lake.name}.{self._source.icdc.name}"

    @property
    def ranges(self) -> dict[str, ChangeRange]:
        """For each range column of the source, a range that covers every added and removed row."""
        return self._source.ranges

    @property
    def from_snapshot(self) -> int | None:
        """The snapshot after which the batch starts, or `None` if it reads the source from the beginning."""
        return self._source.span.from_snapshot

    @property
    def to_snapshot(self) -> int | None:
        """The last snapshot that the batch includes, or `None` if the source has no snapshot."""
        return self._source.span.to_snapshot

    @property
    def is_full(self) -> bool:
        """Whether this is a full refresh, which must replace all that earlier batches wrote."""
        return self._source.is_full

    @property
    def is_append_only(self) -> bool:
        """Whether metadata proves that no row was removed. `table` is then exactly `added`."""
        return self._source.files.is_append_only

    @property
    def batch_id(self) -> str:
        """An id that stays the same when the same change is delivered again, as in a retry."""
        return self._source.batch_id

    def __repr__(self) -> str:
        return f"Changes({self._source.table.name}, {self.from_snapshot} -> {self.to_snapshot})"
