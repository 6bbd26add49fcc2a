"""Give a declared strategy its verdict: it fits the query, it cannot fit, or that is unknown."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from dagster_ips.batch.compile.derivation import Derivation, derive
from dagster_ips.batch.compile.edits import FunctionChange, declared_digest, fingerprint
from dagster_ips.batch.compile.query_reader import QueryReader
from dagster_ips.errors import StrategyError
from dagster_ips.iceberg.fingerprint import Verdict
from dagster_ips.iceberg.schema import digest
from dagster_ips.iceberg.table import TableState
from dagster_ips.query.findings import Findings, KeyLineage, without_strings
from dagster_ips.query.plan.explanation import fitting_strategy
from dagster_ips.query.read.parsing import engine, unreadable_on_error
from dagster_ips.query.read.repeatability import draws_for_lookup_rows
from dagster_ips.query.read.volatility import has_volatile_rows, numbered_columns
from dagster_ips.query.row_independence import opaque_steps
from dagster_ips.reasons import NotIncremental
from dagster_ips.spark import session, sql


@dataclass(frozen=True)
class Judgement:
    """A verdict, and what a batch needs to act on it."""

    verdict: Verdict
    columns: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By source, the SQL that lineage gives for keys. It overrides the declaration."""
    derivation: Derivation | None = None
    """If the derived plan maintains the target."""
    is_new: bool = True
    """The strategy was judged for it. Otherwise the verdict is the cursor's."""
    change: FunctionChange | None = None
    """In a batch, how the function differs from the one that wrote the stored rows, if it may."""

    @property
    def is_refusal(self) -> bool:
        """Whether neither the strategy nor the derived plan can give right rows."""
        return self.verdict.result == "cannot fit" and not self.verdict.is_derived


@dataclass
class _Declared:
    name: str
    table: TableState
    columns: Mapping[str, str]


def judge(
    queries: QueryReader,
    *,
    is_full: bool = False,
    target_rows: int = 0,
    is_refuted: Callable[[KeyLineage], bool] = lambda _: False,
    may_reuse: bool = True,
) -> Judgement:
    """The strategy is judged only if something has changed since the cursor's verdict.

    Args:
        queries: Reads the query.
        is_full: Whether the batch replaces all the stored rows.
        target_rows: How many rows the target has.
        is_refuted: Tells whether a source row shows a key's declared value to be wrong.
        may_reuse: Whether the cursor's verdict will do, if nothing has changed.
    """
    definition, recorded = queries.definition, queries.cursor.verdict if queries.cursor else None
    context = _context(queries)
    is_reusable = may_reuse and recorded is not None and recorded.context == context and not recorded.is_mixed
    plan = declared_digest(queries.now)  # A value from outside the code can change it in any batch.
    if (
        is_reusable
        and recorded
        and recorded.query.plan == plan
        and recorded.query.has_literals(queries.literals)
    ):
        return Judgement(recorded, recorded.columns, is_new=False)
    query, found = queries.now, _findings(queries)
    derivation = derive(queries) if found.misfits else None
    obstacle = _obstacle(queries, derivation, 0 if is_full else target_rows) if derivation else None
    is_derived = derivation is not None and not obstacle
    lineage = [] if is_derived else found.lineage
    known = recorded.refuted if recorded and not is_full else []
    used = [key for key in lineage if not key.mismatch or _name(key) in known or is_refuted(key)]
    is_stored = all(key.can_skip_files for key in lineage)
    has_failed = isinstance(query, NotIncremental) and query.__cause__ is not None
    volatile = queries.volatile_columns()
    literals = {
        name: value for name, value in queries.literals.items() if name not in map(str.lower, volatile)
    }
    verdict = Verdict(
        result="cannot fit" if found.misfits else "unknown" if found.doubts else "fits",
        text=queries.redacted(_text(queries, found, used, derivation, obstacle)),
        query=fingerprint(queries, plan).model_copy(
            update={"volatile_columns": volatile, "literals": literals}
        ),
        context=context if is_stored and not (found.misfits or has_failed) else None,
        columns=_by_source([key for key in used if key.can_skip_files]),
        is_derived=is_derived,
        corrects=is_derived or any(key.declared for key in lineage),
        refuted=[_name(key) for key in used if key.mismatch],
        volatile_columns=volatile if definition.strategy.breaks_ties else [],
        depends_on_moment=bool(recorded and recorded.depends_on_moment and not is_full),
    )
    return Judgement(verdict, _by_source(used), derivation if is_derived else None)


def _context(queries: QueryReader) -> str:
    definition, spark = queries.definition, queries.reader.spark
    return digest(
        [
            definition.fingerprint(queries.reader.env.sessions.time_zone()).model_dump(),
            [definition.code_digest, definition.config_digest, engine(spark), session.is_connect(spark)],
            queries.settings,
            {name: table.schema for name, table in queries.tables.items()},
        ]
    )


def _findings(queries: QueryReader) -> Findings:
    query, definition = queries.now, queries.definition
    if isinstance(query, NotIncremental):
        return Findings(doubts=[query.why.partition(". Use a join")[0]])
    sources = [_Declared(n, queries.tables[n], s.columns) for n, s in definition.sources.items()]
    try:
        with unreadable_on_error():
            definition.strategy.check(definition.table, [], query.output)
            # Neither has one right result for its sources, and a rebuild would lose the target's history.
            if queries.reads_by_name(query.output, definition.table):
                return Findings(doubts=["it reads its own target"])
            if has_volatile_rows(query.root):
                return Findings(doubts=["time or chance decides which rows it has"])
            found = Findings(doubts=list(opaque_steps(query.root, definition.sources)))
            numbered = numbered_columns(query.root)
            for name, column in query.columns.items():
                if column.id in numbered:
                    found.misfits.append(
                        f"its column {name} comes from monotonically_increasing_id(), which starts again in "
                        "each batch"
                    )
            if draws_for_lookup_rows(query.root, definition.sources):
                found.misfits.append("each batch would draw new random values for the rows of a lookup")
            return found + definition.strategy.judge(query, sources)
    except NotIncremental as failure:
        return Findings(doubts=[failure.why])
    except StrategyError:  # The batch raises it again, on the function's real output.
        return Findings(doubts=["the output lacks a column that the strategy needs"])


def _obstacle(queries: QueryReader, derivation: Derivation, target_rows: int) -> str | None:
    """Why the derived plan cannot stand in for the strategy, if it cannot."""
    definition, cursor = queries.definition, queries.cursor
    if definition.strategy.needs_watermark:
        return "the derived plan cannot hold grains back for complete_only"
    if definition.is_partial:
        has_rows_without_state = bool(target_rows) and not (cursor and cursor.query and cursor.states)
        cause = derivation.need_of_old_rows(definition, has_rows_without_state=has_rows_without_state)
        return cause and f"the sources cannot rebuild this target, and {cause}"
    if derivation.plan is None and definition.fallback == "fail":
        return "each batch would need a full refresh, and fallback is 'fail'"
    return None


def _text(
    queries: QueryReader,
    found: Findings,
    used: Sequence[KeyLineage],
    derivation: Derivation | None,
    obstacle: str | None,
) -> str:
    strategy = queries.definition.strategy.describe()
    if derivation is None:
        text = f"is trusted and not proved, as {found.doubts[0]}" if found.doubts else "fits the query"
        keys = (
            f" The query computes {key.column} as {without_strings(key.sql)} in {key.source}"
            + (f", so that is used in place of {without_strings(key.declared)}." if key.declared else ".")
            for key in used
            if key.declared or key.sql.lower() != sql.quote(key.column.lower())
        )
        return f"{strategy} {text}.{''.join(keys)}"
    text = f"{strategy} cannot fit the query, as {found.misfits[0]}."
    if obstacle:
        remedy = "Correct the function or the strategy"
        return f"{text} The derived plan cannot take over, since {obstacle}. {remedy}."
    if derivation.plan is None:
        return f"{text} So each batch is a full refresh, as under Auto(). Correct the function."
    declared = fitting_strategy(derivation.plan, queries.definition.lookups.keys())
    other = f", or declare {declared}" if declared and declared.endswith(")") else ""
    other = ", or give it that margin" if "preceding=" in found.misfits[0] else other
    return (
        f"{text} The derived plan keeps the target right instead. Remove the strategy to use Auto(){other}."
    )


def _name(key: KeyLineage) -> str:
    return f"{key.source}.{key.column.lower()}"


def _by_source(keys: Sequence[KeyLineage]) -> dict[str, dict[str, str]]:
    return {key.source: {k.column: k.sql for k in keys if k.source == key.source} for key in keys}
