"""Options for a driver's JVM that the library starts itself, and that ends with its run."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

_VARIABLE = "SPARK_SUBMIT_OPTS"
"""Spark puts these options before the user's `spark.driver.extraJavaOptions`, which therefore win."""
# In a short run, optimizing Spark's planner takes more CPU than it ever saves. With thresholds 10 to 20 times
# the defaults, code that runs for each row still reaches them at once.
_LATER_OPTIMIZATION = (
    "-XX:Tier4InvocationThreshold=100000",
    "-XX:Tier4MinInvocationThreshold=12000",
    "-XX:Tier4CompileThreshold=300000",
    "-XX:Tier4BackEdgeThreshold=400000",
)


@contextmanager
def for_short_runs() -> Iterator[None]:
    """Apply the options to a JVM that is started in this block."""
    given = os.environ.get(_VARIABLE)
    os.environ[_VARIABLE] = " ".join([*_LATER_OPTIMIZATION, given or ""])
    try:
        yield
    finally:
        if given is None:
            del os.environ[_VARIABLE]
        else:
            os.environ[_VARIABLE] = given
