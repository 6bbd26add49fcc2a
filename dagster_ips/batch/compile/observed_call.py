"""Call the function on empty tables, to see whether it reads its own target or the clock.

The query plan cannot show that, as a value that Python has read is only a literal there.
"""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType

from dagster_ips.batch.capture.inputs import Function, Inputs
from dagster_ips.query.calls import Scope
from dagster_ips.query.identity.libraries import FRAMEWORKS, package_of

_TABLE_READERS = {"table", "sql", "load", "load_table"}
_CLOCKS = {"now", "utcnow", "today", "time", "time_ns"}
_SQL_COMMENTS = re.compile(r"--.*|/\*[\s\S]*?\*/")


@dataclass
class Observation:
    reads_target: bool = False
    """Includes reads by an action, as in `spark.table(target).agg(max("id")).first()`."""
    reads_clock: bool = False


def observe(inputs: Inputs, function: Function) -> Observation:
    """Spark does not report which tables an action has read, so Python's profile hook watches the calls."""
    catalog, table = re.escape(inputs.env.lake.name), re.escape(inputs.plan.definition.table)
    target = re.compile(rf"(^|\b(from|join|table)\s+)({catalog}\.)?{table}\b", re.IGNORECASE)
    seen = Observation()

    def watch(frame: FrameType, event: str, callee: object) -> None:
        if event == "call" and frame.f_code.co_name in _TABLE_READERS:
            if package_of(frame.f_globals.get("__name__")) in ("pyspark", "pyiceberg"):
                texts = (each for each in frame.f_locals.values() if isinstance(each, str))
                seen.reads_target |= any(
                    target.search(_SQL_COMMENTS.sub("", t).replace("`", "")) for t in texts
                )
        elif event == "c_call" and getattr(callee, "__name__", None) in _CLOCKS:
            caller = package_of(frame.f_globals.get("__name__"))
            seen.reads_clock |= caller not in {*FRAMEWORKS, "grpc", *sys.stdlib_module_names}

    empty = {source.name: inputs.reader.snapshot(source.table, None) for source in inputs.sources}
    arguments, profiler = inputs.arguments(empty, Scope.EMPTY), sys.getprofile()
    sys.setprofile(watch)
    try:
        with suppress(Exception):  # A function may need rows. The batch reports any real failure.
            function(arguments)
    finally:
        sys.setprofile(profiler if callable(profiler) else None)
    return seen
