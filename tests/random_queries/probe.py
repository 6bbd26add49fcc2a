"""Ask Spark whether a drawn query or expression is valid, and for its type and its values.

The rows lie in local relations, over which the optimizer evaluates an expression with no job.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame

from tests.random_queries.histories import Insert
from tests.random_queries.sql_tree import Sql
from tests.random_queries.values import as_spark_sees, family_of, fields_of

SPARK_ERRORS = (PySparkException, Py4JJavaError)
_MAX_ROWS = 40
_MAX_RESULT_ROWS = 3000
_MAX_VALUE_LENGTH = 2000
_GAP, _NULL = "<gap>", "<null>"


class Rejected(Exception):
    """Spark refuses the drawn query or fails on it, or the query would test nothing."""


@dataclass(frozen=True)
class Value:
    """An expression, with its type and its distinct values as text. NULL is left out."""

    sql: Sql
    kind: str
    texts: tuple

    @property
    def family(self):
        return family_of(self.kind)


class Sample:
    """Some rows of a query. They are computed when an expression first needs them."""

    def __init__(self, spark, query, name):
        """`name` is for a view of the rows."""
        self.spark, self._name, self._known, self._rows = spark, name, {}, None
        self._java = self._analyzed(query)
        if self._java is None:
            raise Rejected
        self.kinds = dict(DataFrame(self._java, spark).dtypes)

    def _analyzed(self, query):
        with suppress(*SPARK_ERRORS):
            return self.spark._jsparkSession.sql(str(query))
        return None

    def require_rows(self):
        if self._rows is None:
            self._rows = self._collected()
        return self._rows

    def _collected(self):
        try:
            found = self._java.collectAsList()
        except SPARK_ERRORS as error:
            raise Rejected from error
        if not 0 < found.size() <= _MAX_RESULT_ROWS:
            raise Rejected
        return found

    @cached_property
    def view(self):
        found = self.require_rows()
        first = found.subList(0, min(found.size(), _MAX_ROWS))
        rows = self.spark._jsparkSession.createDataFrame(first, self._java.schema())
        rows.createOrReplaceTempView(self._name)
        return self._name

    def value(self, expression):
        """`None` if Spark refuses the expression or fails on it."""
        if expression not in self._known:
            self._known[expression] = self._evaluate(expression)
        return self._known[expression]

    def forget(self):
        """Values depend on the session's settings."""
        self._known.clear()

    def _evaluate(self, expression):
        shown = f"concat(typeof(v), '{_GAP}', coalesce(CAST(v AS STRING), '{_NULL}'), '{_GAP}')"
        rows = self._analyzed(f"SELECT {shown} FROM (SELECT {expression} AS v FROM {self.view})")
        try:
            plan = rows and rows.queryExecution().optimizedPlan()
        except SPARK_ERRORS:
            return None
        if not plan or plan.nodeName() != "LocalRelation":
            return None
        parts = plan.data().mkString().split(_GAP)
        texts = tuple(sorted(set(parts[1::2]) - {_NULL}))
        is_small = all(len(text) <= _MAX_VALUE_LENGTH for text in texts)
        return Value(expression, parts[0].removeprefix("["), texts) if is_small else None

    def type_of(self, expression):
        """For an aggregate function, which would need a job. `None` if Spark refuses it."""
        rows = self._analyzed(f"SELECT {expression} FROM {self.view}")
        return rows and rows.schema().head().dataType().catalogString()


def sample_tables(spark, history):
    """For each table, the rows that are ever inserted under its first schema, as a view of its name."""
    samples = []
    for name, table in history.tables.items():
        struct = f"{name}_struct"
        rows = [
            row
            for batch in history.batches
            for step in batch
            if isinstance(step, Insert) and step.table == name
            for row in step.rows
            if row.keys() == table.columns.keys()
            and row[struct].count(", ") < 2 * len(fields_of(table.columns[struct]))
        ]
        values = ", ".join(f"({', '.join(row.values())})" for row in rows)
        casts = ", ".join(f"CAST({c} AS {as_spark_sees(kind)}) AS {c}" for c, kind in table.columns.items())
        rows = f"SELECT {casts} FROM VALUES {values} t({', '.join(table.columns)})"
        samples.append(Sample(spark, rows, name))
    return {sample.view: sample for sample in samples}
