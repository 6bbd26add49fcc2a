"""Classify a JVM exception by its class or Spark error condition, over py4j or Spark Connect."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pyspark.errors import AnalysisException, PythonException

from dagster_ips.errors import ConflictError, IPSError, LostExecutorError
from dagster_ips.iceberg.lake import redact
from dagster_ips.spark.session import explain, is_from_spark

COMMIT_FAILED = "org.apache.iceberg.exceptions.CommitFailedException"
VALIDATION = "org.apache.iceberg.exceptions.ValidationException"
LOST_CHECKPOINT = "org.apache.spark.rdd.LocalCheckpointRDD"
"""This class throws a plain SparkException, and only when a checkpointed block is lost."""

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


def _java_causes(error: BaseException) -> Iterator[Any]:
    """The JVM's exception behind a py4j error, and then its causes. Spark Connect has none."""
    java: Any = getattr(error, "java_exception", None) or getattr(error, "_origin", None)
    for _ in range(_MAX_CAUSES):
        if java is None:
            return
        yield java
        java = java.getCause()


def classes(error: BaseException) -> set[str]:
    """The classes of the exception and its causes, their superclasses, and the classes that threw them."""
    found: set[str] = set()
    with suppress(Exception):  # The JVM may be gone.
        if type(error).__module__.startswith("pyspark.errors.exceptions.connect"):
            # Spark Connect hands over the causes only as a rendered stack.
            for name, frames in _CONNECT_CAUSE.findall(getattr(error, "_stacktrace", None) or ""):
                found |= {name, *re.findall(r"\tat ([\w.$]+)\.[^.(]+\(", frames)}
        for java in _java_causes(error):
            java_class, stack = java.getClass(), java.getStackTrace()
            while java_class is not None:
                found.add(java_class.getName())
                java_class = java_class.getSuperclass()
            found |= {stack[i].getClassName() for i in range(min(len(stack), _TOP_FRAMES))}
    return found


def has_condition(error: BaseException, prefix: str) -> bool:
    """Whether the error or one of its causes has a Spark error condition such as `UNRESOLVED_COLUMN`."""
    with suppress(Exception):  # The JVM may be gone.
        for each in (error, *_java_causes(error)):
            # Spark 3.5 calls a condition an error class.
            getter = next((name for name in ("getCondition", "getErrorClass") if name in dir(each)), None)
            if getter and (getattr(each, getter)() or "").startswith(prefix):
                return True
    return False


def translate(table: str, error: BaseException, secrets: tuple[str, ...]) -> IPSError:
    """Convert a Spark failure to an `IPSError` with a remedy and no Java stack trace."""
    cause = redact(explain(error), secrets)
    thrown, error_type = classes(error), IPSError
    is_unresolved = has_condition(error, "UNRESOLVED_COLUMN")
    if COMMIT_FAILED in thrown:
        error_type, remedy = ConflictError, "Another writer came first; run again."
    elif LOST_CHECKPOINT in thrown:
        error_type, remedy = (
            LostExecutorError,
            "Run again. If executors keep being lost, give them more memory.",
        )
    elif is_unresolved and re.search(r"name `(_row_id|_last_updated_sequence_number|_file|_pos)`", cause):
        remedy = (
            "Changed rows have no metadata columns once rows are removed from the source. Use one of the "
            "source's own columns as the key."
        )
    elif isinstance(error, NotImplementedError) and "localCheckpoint" in cause:
        remedy = "Spark Connect 3.5 cannot checkpoint rows. Use Spark 4, or Spark 3.5 without Connect."
    elif is_unresolved:
        remedy = "Correct the column's name in the function, strategy, source, audit or partition_expr."
    elif re.search("ClassNotFound|NoClassDefFound|No suitable driver|Cannot find catalog plugin", cause):
        # Matched by text: Iceberg reports a class that it cannot load only in the message.
        remedy = "A jar is missing: start Spark with catalog.spark_config(), or add it to your own jars."
    else:
        remedy = "Nothing was partly published. Fix the cause and run again."
    return error_type(f"{table}: Spark failed: {cause.rstrip('.;')}. {remedy}")


def is_from_plan(error: BaseException) -> bool:
    """Whether Spark rejected a plan, or reported an internal error."""
    return isinstance(error, AnalysisException) or has_condition(error, "INTERNAL_ERROR")


def is_from_data(error: BaseException) -> bool:
    """Whether an expression failed on a value, or Spark rejected a plan. False for an outage."""
    return is_from_spark(error) and (
        isinstance(error, PythonException) or not classes(error).isdisjoint(_FROM_DATA)
    )
