"""Tell, without reading the target, whether its rows may differ from the function's result on purpose."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from dagster_ips.batch.capture.inputs import Inputs
from dagster_ips.batch.compile.observed_call import Observation, observe
from dagster_ips.batch.compile.query_reader import QueryReader
from dagster_ips.batch.decide.outside_changes import outside_writes
from dagster_ips.query.read.parsing import ParsedQuery

DEPENDS_ON_MOMENT = "the query depends on the moment at which it runs"


@dataclass(frozen=True)
class KeptRows:
    """Finds reasons why the target may hold rows that the function would not give, such as an outside write.

    A rebuild would erase those rows, so finding a difference must not start a rebuild.
    """

    inputs: Inputs
    queries: QueryReader

    @cached_property
    def _observed(self) -> Observation:
        return observe(self.inputs, self.queries.function) if self.queries.is_declared else Observation()

    @property
    def reads_own_target(self) -> bool:
        """Whether the function may leave out the rows that the target has already."""
        return self._observed.reads_target

    @cached_property
    def known_cause(self) -> str | None:
        plan = self.inputs.plan
        for name, at in plan.cursor.lookups.items() if plan.cursor else ():
            table = self.inputs.lookup_tables.get(name)
            if table and (at.has_changed or not at.is_readable_in(table)):
                return f"the lookup {name} has changed"
        if outside_writes(plan):
            return "the target was written to from outside"
        if plan.query and plan.query.depends_on_moment:
            return DEPENDS_ON_MOMENT
        if plan.query and (plan.query.keeps_stored_rows or plan.query.has_earlier_rows):
            return "rows were kept that the function would not give"
        return None

    @property
    def may_differ(self) -> bool:
        """Whether rows may differ on purpose, by a known cause or by one that no cursor records."""
        cursor, definition = self.inputs.plan.cursor, self.inputs.plan.definition
        return bool(
            self.known_cause
            or definition.lookups.keys() - (cursor.lookups.keys() if cursor else ())
            or (definition.takes_changes and not isinstance(self.queries.now, ParsedQuery))
            or self._observed.reads_clock
            or self.reads_own_target
        )
