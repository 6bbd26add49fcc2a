"""Check that a strategy's key decides which source rows its output rows come from, and find how it does."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from dagster_ips.engine.batch import MappedSource
from dagster_ips.engine.strategies.columns import expression_for, mapping_for
from dagster_ips.jvm.catalyst import Expression
from dagster_ips.query.findings import Findings, KeyLineage, label, without_strings
from dagster_ips.query.key_origins import Origin, origins
from dagster_ips.query.periods import Period
from dagster_ips.query.read.operators import FullJoin, Grouped, GroupedMap, Join, Opaque, RowWise
from dagster_ips.query.read.parsing import ParsedQuery
from dagster_ips.query.row_independence import follows
from dagster_ips.query.sql_form import gives, parsed, sql_for
from dagster_ips.query.window_reach import Reach, is_ordered_window
from dagster_ips.spark.pruning import base_column
from dagster_ips.spark.types import iceberg_type


@dataclass(frozen=True)
class Margins:
    """How many grains of a range a strategy reads on each side of the changed ones."""

    preceding: float
    following: float
    grain: Period | int
    index: Callable[[str], str]
    """Gives SQL for the number of a value's grain."""

    def left_by(self, reach: Reach) -> tuple[float, float]:
        """The margins that the windows leave unused. They are negative where they fall short."""
        needed = self.needed(reach)
        have = self.preceding, self.following
        before, after = (math.inf if a == math.inf else a - b for a, b in zip(have, needed, strict=True))
        return before, after

    def needed(self, reach: Reach) -> tuple[float, float]:
        size = self.grain.shortest if isinstance(self.grain, Period) else self.grain
        before, after = (e if e == math.inf else math.ceil(e / size) for e in (reach.before, reach.after))
        return before, after


@dataclass(frozen=True)
class KeyFit:
    query: ParsedQuery
    sources: Sequence[MappedSource]
    name: str
    margins: Margins | None = None

    @property
    def _has_margins(self) -> bool:
        return bool(self.margins and (self.margins.preceding or self.margins.following))

    @property
    def _unit(self) -> str:
        return f"the margins of {self.name}" if self._has_margins else f"one value of {self.name}"

    def _origins(self) -> Iterator[tuple[MappedSource, list[Origin]]]:
        key = self.query.columns[self.name.lower()]
        grain = self.margins.grain if self.margins and isinstance(self.margins.grain, Period) else None
        found = list(origins(self.query.root, key, [source.name for source in self.sources], grain))
        for source in self.sources:
            if own := [origin for origin in found if origin.scan.table == source.name]:
                yield source, own

    def for_recomputing(self) -> Findings:
        """For a strategy that calls the function on the source rows of some keys."""
        return sum((self._at_source(*each) for each in self._origins()), Findings())

    def for_skipping_files(self) -> Findings:
        """For a strategy that filters the function's output, and uses the key's lineage only to read less."""
        found = Findings()
        for source, own in self._origins():
            declared = mapping_for(source.columns, self.name)
            is_traced = len(own) == 1 and not own[0].reach
            if is_traced and (lineage := self._lineage(source, own, declared)):
                found.lineage += [lineage] if declared or lineage.can_skip_files else []
            elif declared and not (is_traced and _is_declared(own[0], declared)):
                found.doubts.append(self._cannot_compare(declared))
        return found

    def _at_source(self, source: MappedSource, own: Sequence[Origin]) -> Findings:
        declared, found = expression_for(source, self.name), Findings()
        for origin in own:
            found += self._at_stop(source, origin, own) if origin.stop else self._of_reach(origin.reach)
        traced = [origin for origin in own if origin.expression]
        if all(_is_declared(origin, declared) for origin in traced):
            return found
        if len(traced) == len(own) and (lineage := self._lineage(source, own, declared)):
            return found + Findings(lineage=[lineage])
        if len(own) > 1 and not (declared and self._has_margins):
            found.misfits.append(
                f"it reads {source.name} more than once, with different values for {self.name}"
            )
        elif mapping_for(source.columns, self.name) or (declared and self._has_margins):
            found.doubts.append(self._cannot_compare(declared))
        else:
            found.misfits.append(
                f"it computes {self.name} by a UDF or a time window, which Source(columns=) does not map"
            )
        return found

    def _cannot_compare(self, declared: str | None) -> str:
        return (
            f"it computes {self.name} in a way that cannot be compared with {without_strings(declared or '')}"
        )

    def _lineage(
        self, source: MappedSource, own: Sequence[Origin], declared: str | None
    ) -> KeyLineage | None:
        """`None` where the declaration says the same, or the scans give no one expression in SQL."""
        if all(_is_declared(origin, declared) for origin in own):
            return None
        forms = {sql_for(o.scan, o.expression) if o.expression else (None, False) for o in own}
        (text, can_skip_files), *others = forms
        if text is None or others:
            return None
        if can_skip_files:
            return KeyLineage(source.name, self.name, text, True, declared)
        filters = [origin.filter and sql_for(origin.scan, origin.filter)[0] for origin in own]
        guard = " OR ".join(f"({each})" for each in dict.fromkeys(filters)) if all(filters) else None

        def guarded(value: str) -> str:
            return f"CASE WHEN {guard} THEN {value} END" if guard else value

        mismatch = None
        if declared and base_column(source.table.fields, declared) and _has_its_type(own[0], declared):
            mismatch = guarded(self._mismatch(f"({declared})", f"({text})", own))
        return KeyLineage(source.name, self.name, guarded(text), False, declared, mismatch)

    def _mismatch(self, declared: str, computed: str, own: Sequence[Origin]) -> str:
        if self.margins is None:
            return f"NOT {declared} <=> {computed}"
        before, after = map(min, zip(*(self.margins.left_by(origin.reach) for origin in own), strict=True))
        shift = f"{self.margins.index(computed)} - {self.margins.index(declared)}"
        fits = f"{shift} >= {-after:.0f}" + ("" if before == math.inf else f" AND {shift} <= {before:.0f}")
        return f"NOT coalesce({fits}, {declared} <=> {computed})"

    def _of_reach(self, reach: Reach) -> Findings:
        if not reach:
            return Findings()
        text = f"its window over {self.name} needs rows with other values of {self.name}"
        if self.margins is None:
            return Findings(misfits=[text])
        if min(self.margins.left_by(reach)) >= 0:
            is_covered = reach.is_exact or (self.margins.preceding == math.inf and not reach.after)
            return Findings(
                doubts=[] if is_covered else ["only the data can tell how far its window reaches"]
            )
        sides = zip(
            (self.margins.preceding, self.margins.following), (reach.before, reach.after), strict=True
        )
        if reach.only_ranks and all(margin or not needed for margin, needed in sides):
            return Findings(doubts=["only the data can tell how far apart the rows that it ranks are"])
        before, after = self.margins.needed(reach)
        if after == math.inf:
            return Findings(misfits=[f"its window needs all later values of {self.name}"])
        wanted = f"preceding={None if before == math.inf else before}" + (
            f", following={after}" if after else ""
        )
        return Findings(
            misfits=[f"its window over {self.name} needs {'' if reach.is_exact else 'at least '}{wanted}"]
        )

    def _at_stop(self, source: MappedSource, origin: Origin, own: Sequence[Origin]) -> Findings:
        assert origin.stop
        node, declared = origin.stop.node, expression_for(source, self.name)
        if declared is None:
            return Findings(
                misfits=[f"its {label(node)} does not tie {self.name} to a column of {source.name}"]
            )
        if isinstance(node, Opaque | GroupedMap):
            return Findings()  # That is a doubt under every strategy.
        is_ordered = is_ordered_window(node)
        is_global = isinstance(node, Grouped) and node.has_one_group and not is_ordered
        if isinstance(node, Join):
            may_hold = self._has_margins or self._may_data_tie(source, origin, own, declared)
        else:
            is_joined_key = isinstance(node, FullJoin) and origin.stop.key.kind == "Coalesce"
            looks_both_ways = node.name == "Window" and not is_ordered
            has_both = bool(self.margins and self.margins.preceding and self.margins.following)
            may_hold = is_joined_key or (
                not is_global and (has_both if looks_both_ways else self._has_margins)
            )
        if may_hold:
            return Findings(
                doubts=[f"only the data can tell whether its {label(node)} stays within {self._unit}"]
            )
        if isinstance(node, RowWise):
            return Findings(
                misfits=[f"{self.name} comes from its {label(node)}, and not from one source row"]
            )
        return Findings(misfits=[f"its {label(node)} combines rows with different values of {self.name}"])

    def _may_data_tie(
        self, source: MappedSource, origin: Origin, own: Sequence[Origin], declared: str
    ) -> bool:
        """Whether rows that a join matches by other columns may all have one key, as an order's items do."""
        assert origin.stop and isinstance(origin.stop.node, Join)
        join = origin.stop.node
        side, names = join.children[origin.stop.side], [each.name for each in self.sources]
        holders = [child for child in join.children if origin.stop.key.references & child.ids]
        if not any(follows(child, names) for child in holders) and mapping_for(source.columns, self.name):
            return True  # The key comes from a lookup, and the mapping says how.
        if side in holders and join.how != "inner":
            return False  # A row with no partner has the key NULL.
        if not join.keys[0] or (len(own) > 1 and any(isinstance(node, Grouped) for node in side.walk())):
            return False
        # The join itself compares the declared column with something else than the key.
        column = parsed(origin.scan, declared)
        compared = (
            each.expression
            for used in side.output
            if used.id in join.references
            for each in origins(side, used, names)
        )
        return not (column and any(each and each.is_same(column) for each in compared))


def _is_declared(origin: Origin, declared: str | None) -> bool:
    expression = origin.expression
    if expression is None or declared is None:
        return False
    if expression.id is not None and sql_for(origin.scan, expression)[0] == declared:
        return True
    return gives(origin.scan, declared, expression)


def _has_its_type(origin: Origin, declared: str) -> bool:
    pair: list[Expression | None] = [parsed(origin.scan, declared), origin.expression]
    return len({each and iceberg_type(origin.scan.catalyst.type_of(each)) for each in pair}) == 1
