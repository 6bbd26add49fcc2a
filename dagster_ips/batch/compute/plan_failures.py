"""Turn an error in a derived plan's stages into a reason for a full refresh."""

from __future__ import annotations

from collections.abc import Collection

from dagster_ips.iceberg.lake import redact
from dagster_ips.jvm import java_errors
from dagster_ips.query.plan.derived_plan import DerivedPlan
from dagster_ips.query.read.repeatability import has_unrepeatable_function
from dagster_ips.reasons import BrokenInvariant, Cause, Reason
from dagster_ips.spark import session

_BUGS = (AssertionError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


def explain_failure(error: Exception, plan: DerivedPlan, secrets: Collection[str]) -> Reason:
    """Why the stages failed. Raises the error again if the function would not do any better."""
    cause = redact(session.explain(error), secrets)
    is_bug = isinstance(error, _BUGS) and not session.is_from_spark(error)
    if is_bug or java_errors.is_from_plan(error):
        error = BrokenInvariant(f"its own plan failed with {type(error).__name__} ({cause})")
    if isinstance(error, BrokenInvariant):
        return Reason(Cause.LIBRARY_FAULT, _fault_report(error, plan))
    if not java_errors.is_from_data(error):
        raise error
    # A key's expression may fail on rows that the query filters out. The function decides.
    text = f"the incremental plan failed on rows that the query may not meet ({cause})"
    return Reason(Cause.QUERY_NOT_INCREMENTAL, text)


def _fault_report(error: BrokenInvariant, plan: DerivedPlan) -> str:
    text = (
        f"dagster-ips found a fault in itself: {error}. Nothing from the incremental plan was published. "
        "Please report this message, with the output of `dagster-ips explain`, the sources' schemas, and "
        "your versions of dagster-ips and Spark"
    )
    if has_unrepeatable_function(plan.root):
        text += ". First check that no UDF or encryption in a key or a filter gives random results"
    return text
