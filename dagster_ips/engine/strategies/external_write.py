"""Leave the writing to the function, and keep only the cursor."""

from __future__ import annotations

from dataclasses import dataclass

from dagster_ips.engine.strategies.base import Strategy


@dataclass(frozen=True)
class ExternalWrite(Strategy):
    """For a function that writes by itself, with any engine, and returns `None`.

    The cursor is committed after the function returns, so a batch is delivered at least once.
    `Changes.batch_id` is the same for a repeat of the same batch.

    Raises:
        DefinitionError: If the asset also has `audits`, `partition_expr`, `partition_by` or
            `table_properties`, which apply only to a table that the library writes.

    Example:
        ```python
        import polars as pl

        import dagster_ips as ips

        catalog = ips.IcebergCatalog.local("warehouse")

        @ips.incremental_asset(
            "exports.plays",
            sources={"plays": ips.Source(ips.iceberg_source("raw.plays"), deletes="ignore")},
            strategy=ips.ExternalWrite(),
        )
        def export(plays: ips.Changes) -> None:
            added = catalog.load().load_table(plays.table.removeprefix("lake."))
            # A retry starts at the same snapshot, and so overwrites its own file.
            pl.scan_iceberg(added).collect().write_parquet(f"after-{plays.from_snapshot}.parquet")
        ```
    """
