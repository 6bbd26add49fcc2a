"""Notice that a function under a declared strategy was edited with no new `code_version`."""

from __future__ import annotations

from dagster_ips.batch.decision import FULL_REFRESH_TAG, Mode, Plan, differs_only_in_case
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.query_reader import QueryReader
from dagster_ips.iceberg.fingerprint import Verdict
from dagster_ips.query.parsing import ParsedQuery, engine


def is_edited(recorded: Verdict, queries: QueryReader) -> bool:
    """Whether the function now gives other rows. Where its query cannot be read, any edit counts."""
    definition = queries.definition
    has_new_resources = recorded.config not in (None, definition.config_digest)
    has_new_case = queries.cursor and differs_only_in_case(definition, queries.cursor)
    if not (has_new_resources or has_new_case or _has_new_code_or_config(recorded, definition)):
        return False
    query = queries.before or queries.now
    plan = query.digest if isinstance(query, ParsedQuery) else None
    if plan and recorded.query.plan and (plan == recorded.query.plan or _is_comparable(recorded, queries)):
        return plan != recorded.query.plan
    return _has_new_code_or_config(recorded, definition)


def _is_comparable(recorded: Verdict, queries: QueryReader) -> bool:
    return recorded.query.engine == engine(queries.reader.spark)


def _has_new_code_or_config(recorded: Verdict, definition: Definition) -> bool:
    configs = {each.partition(":")[0] for each in (recorded.config, definition.config_digest) if each}
    return len(configs) > 1 or recorded.query.has_other_code(definition.code_digest or "")


def accepted(verdict: Verdict, definition: Definition) -> Verdict:
    """The verdict once the user has accepted the stored rows for today's function, whatever its config."""
    query = verdict.query.model_copy(update={"code": definition.code_digest or "", "plan": None})
    return verdict.model_copy(update={"query": query, "config": None, "context": None, "is_mixed": False})


def warnings_for(plan: Plan, published: Verdict | None = None) -> list[str]:
    """What a user must know of a declared strategy. Needs no JVM.

    `published` is the verdict of a batch that has just run. Without it, the cursor's is compared with today's
    code.
    """
    verdict, definition = published or (plan.cursor.verdict if plan.cursor else None), plan.definition
    if verdict is None or (published is None and plan.mode is Mode.FULL):
        return []
    is_pending = published is None and _has_new_code_or_config(verdict, definition)
    found = [verdict.text] if verdict.result == "cannot fit" and not is_pending else []
    if verdict.is_derived or not (verdict.is_mixed or is_pending):
        return found
    state = (
        "so the target mixes old and new logic"
        if verdict.is_mixed
        else "so the target may hold rows of the old logic, and later batches would mix old and new logic"
    )
    rebuild = f"run with the tag {FULL_REFRESH_TAG}=true"
    if not definition.is_partial:
        rebuild = f"change code_version, or {rebuild}"
    return [
        *found,
        f"The function or its config was edited with no new code_version, {state}. To rebuild the target, "
        f"{rebuild}. To accept it as it is, run `dagster-ips reset {definition.owner} --to current`.",
    ]
