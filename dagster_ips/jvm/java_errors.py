"""Know a JVM's exception by its class, over py4j or Spark Connect."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from pyspark.errors import AnalysisException, PythonException

from dagster_ips.errors import ConflictError, IPSError, LostExecutorError
from dagster_ips.iceberg.lake import redact
from dagster_ips.spark.session import explain, is_from_spark

COMMIT_FAILED = "org.apache.iceberg.exceptions.CommitFailedException"
VALIDATION = "org.apache.iceberg.exceptions.ValidationException"
LOST_CHECKPOINT = "org.apache.spark.rdd.LocalCheckpointRDD"
"""It throws a plain SparkException, and only ever because a block is lost."""

_FROM_DATA = (
    "java.lang.ArithmeticException",
    "java.lang.IndexOutOfBoundsException",
    "java.lang.NumberFormatException",
    "java.time.DateTimeException",
    "org.apache.spark.SparkIllegalArgumentException",
    "org.apache.spark.SparkRuntimeException",
    "org.apache.spark.api.python.PythonException",
    "org.apache.spark.sql.AnalysisException",
)
_MAX_CAUSES, _TOP_FRAMES = 20, 3
_CONNECT_CAUSE = re.compile(
    r"(?:\A|^Caused by: )([\w.$]+).*(?:\n(?!\tat |Caused by: ).*)*((?:\n\tat .*){0,3})", re.M
)


def classes(error: BaseException) -> set[str]:
    """The classes of the exception and its causes, their superclasses, and the classes that threw them."""
    found: set[str] = set()
    with suppress(Exception):  # The JVM may be gone.
        java: Any = getattr(error, "java_exception", None) or getattr(error, "_origin", None)
        if java is None and type(error).__module__.startswith("pyspark.errors.exceptions.connect"):
            # Spark Connect hands over the causes only as a rendered stack.
            for kind, frames in _CONNECT_CAUSE.findall(getattr(error, "_stacktrace", None) or ""):
                found |= {kind, *re.findall(r"\tat ([\w.$]+)\.[^.(]+\(", frames)}
        for _ in range(_MAX_CAUSES):
            if java is None:
                break
            kind, stack = java.getClass(), java.getStackTrace()
            while kind is not None:
                found.add(kind.getName())
                kind = kind.getSuperclass()
            found |= {stack[i].getClassName() for i in range(min(len(stack), _TOP_FRAMES))}
            java = java.getCause()
    return found


def translate(table: str, error: BaseException, secrets: tuple[str, ...]) -> IPSError:
    """One of our errors for a Spark failure, with a remedy and no Java stack."""
    cause = redact(explain(error), secrets)
    thrown, kind = classes(error), IPSError
    if COMMIT_FAILED in thrown:
        kind, remedy = ConflictError, "Another writer came first; run again."
    elif LOST_CHECKPOINT in thrown:
        kind, remedy = LostExecutorError, "Run again. If executors keep being lost, give them more memory."
    elif re.search(r"UNRESOLVED_COLUMN.*? name `(_row_id|_last_updated_sequence_number|_file|_pos)`", cause):
        remedy = "Changed rows have no metadata columns once rows are removed. Use a key of the source's own."
    elif isinstance(error, NotImplementedError) and "localCheckpoint" in cause:
        remedy = "Spark Connect 3.5 cannot checkpoint rows. Use Spark 4, or Spark 3.5 without Connect."
    elif "UNRESOLVED_COLUMN" in cause:
        remedy = "Correct the column's name in the function, strategy, source, audit or partition_expr."
    elif re.search("ClassNotFound|NoClassDefFound|No suitable driver|Cannot find catalog plugin", cause):
        remedy = "A jar is missing: start Spark with catalog.spark_config(), or add it to your own jars."
    else:
        remedy = "Nothing was left half published; fix the cause and run again."
    return kind(f"{table}: Spark failed: {cause.rstrip('.;')}. {remedy}")


def is_from_plan(error: BaseException) -> bool:
    """Whether Spark refused a plan, or met what it takes for an error of its own."""
    return isinstance(error, AnalysisException) or (
        is_from_spark(error) and "[INTERNAL_ERROR" in explain(error)
    )


def is_from_data(error: BaseException) -> bool:
    """Whether an expression failed on a value, or Spark refused a plan. An outage is neither."""
    return is_from_spark(error) and (
        isinstance(error, PythonException) or not classes(error).isdisjoint(_FROM_DATA)
    )
