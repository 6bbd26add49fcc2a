"""Replace the stored rows of the keys that changed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame

from dagster_ips.engine.batch import Batch
from dagster_ips.engine.writers.base import Writer
from dagster_ips.spark import sql
from dagster_ips.spark.edit import Edit, overwrite, replace_keys, without_location
from dagster_ips.spark.keys import KeySet
from dagster_ips.spark.rows import materialize


@dataclass(frozen=True)
class KeysWriter(Writer):
    keys: Sequence[str]
    """A key may have any number of rows."""

    def increment(self) -> Edit:
        if (changed := self.query.changed_keys(self.keys)) is None:
            return Edit()
        keys = self.batch.profile_keys(materialize(changed.distinct()), self.keys, reads_sources=True)
        if not keys.count:
            return Edit()
        return replace_recomputed(self.batch, keys, self.keys, self.query.rows_of_keys(keys, self.keys))


def replace_recomputed(
    batch: Batch,
    keys: KeySet,
    names: Sequence[str],
    output: DataFrame,
    check: Callable[[DataFrame | None], None] = lambda _: None,
) -> Edit:
    """Put the materialized output in place of the stored rows of these keys.

    `check` is called with those stored rows, or with `None` if reading them again would be expensive.
    """
    (old, scan), columns = batch.target.look_up(keys, names, like=output), sql.quoted(names)
    if _replaces_much(batch, old, output):
        check(None)
        kept = keys.anti_join(batch.target.rows(like=output), columns)
        return overwrite(output.unionByName(kept), changed=output.unionByName(without_location(old)))
    old = materialize(old)
    check(old)
    return replace_keys(old, output, keys, columns, scan.where)


def _replaces_much(batch: Batch, old: DataFrame, output: DataFrame) -> bool:
    """Counting `old` scans the target, so cheaper numbers must first show that it may be large."""

    def is_much(rows: int) -> bool:
        return batch.target.is_worth_overwriting(rows, output, batch.tuning)

    return (
        is_much(batch.target.row_count)
        and is_much(output.count() + batch.changed_size)
        and is_much(old.count())
    )
