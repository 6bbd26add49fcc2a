"""Know a JVM's exception by its class, over py4j or Spark Connect."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

COMMIT_FAILED = "org.apache.iceberg.exceptions.CommitFailedException"
VALIDATION = "org.apache.iceberg.exceptions.ValidationException"
LOST_CHECKPOINT = "org.apache.spark.rdd.LocalCheckpointRDD"
"""It throws a plain SparkException, and only ever because a block is lost."""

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
