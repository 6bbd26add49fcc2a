"""Move the rows that fail an audit from a batch's edit to a state table of rejected rows.

A writer reads the target and the rejected rows as one table, so it updates and removes a rejected row like
any other. Even dropped rows are stored, because a sum that failed an audit may pass after the next batch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pyspark.sql import Column, DataFrame, functions as F, types as T

from dagster_ips.batch.capture.inputs import Inputs
from dagster_ips.batch.decide.decision import Mode
from dagster_ips.batch.definition import Output
from dagster_ips.batch.state import state_tables
from dagster_ips.errors import IPSError
from dagster_ips.iceberg.table import TableState
from dagster_ips.spark.audits import Audit, AuditResult, meets
from dagster_ips.spark.edit import Edit
from dagster_ips.spark.rows import materialize, no_rows, sample
from dagster_ips.spark.schema_change import QUARANTINE_COLUMNS
from dagster_ips.spark.target import Target

ROLES = (state_tables.QUARANTINE, "drop")
"""The values of `on_failure`, each with a state table. A row that fails both kinds is quarantined."""
AUDIT, BATCH_ID = QUARANTINE_COLUMNS
_FAILED = "_ips_failed"


def passes(audits: Sequence[Audit]) -> Column:
    condition = F.lit(True)
    for audit in audits:
        condition &= meets(audit)
    return condition


def roles(output: Output) -> list[str]:
    """The roles of the tables of rejected rows that an asset's audits need."""
    return [role for role in ROLES if any(audit.on_failure == role for audit in output.row_audits)]


@dataclass(frozen=True)
class RowAudits:
    inputs: Inputs
    output: Output
    target: Target
    tables: Mapping[str, TableState]
    """The cursor's side tables, by role."""

    def split(self, edit: Edit, columns: T.StructType) -> tuple[Edit, tuple[AuditResult, ...]]:
        """The edit with its rejected rows in side edits, and each audit's result.

        `columns` are the target's.
        """
        if self._audits and (taken := [name for name in columns.names if name in QUARANTINE_COLUMNS]):
            raise IPSError(
                f"{self.inputs.plan.definition.table}: the output has a column named {taken[0]}, which "
                "audits with on_failure add to the rows that they reject. Nothing was written. Rename the "
                "column."
            )
        nothing = no_rows(self.inputs.reader.spark, columns)
        if self._must_sort_stored_rows(edit, nothing):
            rows = edit.applied_to(self.target.rows(like=nothing))
            edit = Edit(add=rows, replaces_all=True, side_edits=edit.side_edits)
        marked, total, results = self._mark(
            nothing if edit.add is None else edit.add, is_empty=edit.add is None
        )
        for role in roles(self.output):
            edit = self._with_side_edit(
                role, edit, marked, [r for r in results if r.audit.on_failure == role]
            )
        removes_rejected = any(edit.side_edits[role].remove for role in roles(self.output))
        has_failures = any(result.violations for result in results)
        if edit.add is not None:
            add = marked.where(F.size(_FAILED) == 0).drop(_FAILED)
            edit = replace(edit, add=add, add_count=total, is_materialized=True)
        if has_failures or removes_rejected:
            edit = self._for_the_target_alone(edit)
        return edit, results

    @property
    def _audits(self) -> list[Audit]:
        return sorted(self.output.row_audits, key=lambda audit: ROLES.index(audit.on_failure or ""))

    def _must_sort_stored_rows(self, edit: Edit, like: DataFrame) -> bool:
        """Whether changed audits may move a stored row between the target and a table of rejected rows."""
        plan = self.inputs.plan
        if plan.mode is Mode.FULL or not plan.has_new_row_audits or edit.removes_all:
            return False
        own = replace(self.target, rejected=()).rows(like)
        has_rejected = any(table.total(table.head, "total-records") for table in self.target.rejected)
        return has_rejected or not own.where(~passes(self._audits)).isEmpty()

    def _mark(self, rows: DataFrame, *, is_empty: bool) -> tuple[DataFrame, int, tuple[AuditResult, ...]]:
        """The rows with the names of their failed audits, the number that pass, and each audit's result.

        The rows are materialized, as a condition may use the current time and must be evaluated only once.
        """
        audits = self._audits
        names = (F.when(~meets(audit), audit.name) for audit in audits)
        marked = rows.withColumn(_FAILED, F.array_compact(F.array(*names).cast("array<string>")))
        counts: dict[tuple[str, ...], int] = {}
        if not is_empty:
            marked = materialize(marked)
            counts = {tuple(failed): count for failed, count in marked.groupBy(_FAILED).count().collect()}
        results = []
        for audit in audits:
            failing = sum(count for failed, count in counts.items() if audit.name in failed)
            shown = marked.where(F.array_contains(_FAILED, audit.name)).drop(_FAILED)
            table = self.output.quarantine_table if audit.on_failure == "quarantine" else None
            taken_out = sum(count for failed, count in counts.items() if failed[:1] == (audit.name,))
            results.append(AuditResult(audit, failing, sample(shown) if failing else (), table, taken_out))
        return marked, counts.get((), 0), tuple(results)

    def _with_side_edit(
        self, role: str, edit: Edit, marked: DataFrame, results: Sequence[AuditResult]
    ) -> Edit:
        inputs, first = self.inputs, F.get(_FAILED, 0)
        labels = first.alias(AUDIT), F.lit(inputs.plan.batch_id).alias(BATCH_ID)
        rows = marked.where(first.isin([result.audit.name for result in results])).select(*labels, "*")
        rows, count = rows.drop(_FAILED), sum(result.rows_taken_out or 0 for result in results)
        table = self.tables.get(role)
        if edit.removes_all or not (edit.remove and table and table.total(table.head, "total-records")):
            return edit.with_side_edit(role, rows, count)
        stored = Target(inputs.env.lake, table, inputs.reader.at).located(like=rows)
        removed = materialize(edit.remove.matched(stored))
        return edit.with_side_edit(role, rows, count, removed, removed.count())

    def _for_the_target_alone(self, edit: Edit) -> Edit:
        remove, changed = edit.remove, edit.changed
        if remove and remove.located is not None and remove.located.isEmpty():
            remove = None
        add = None if edit.add is None or (not edit.removes_all and edit.add.isEmpty()) else edit.add
        changed = None if changed is None else changed.where(passes(self._audits))
        return replace(edit, add=add, remove=remove, changed=changed, replaced=None)
