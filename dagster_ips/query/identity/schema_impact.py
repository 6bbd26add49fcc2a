"""Tell whether a change to a source's schema can alter the output for rows that were already processed."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from dagster_ips.iceberg.schema import Fields, Path, evolution, lowered
from dagster_ips.query.identity.provenance import changed_use
from dagster_ips.query.identity.type_sensitivity import Changes, sensitive_expression
from dagster_ips.query.read.parsing import ParsedQuery


def altered_by_schemas(
    before: ParsedQuery | None,
    now: ParsedQuery,
    fields: Mapping[str, tuple[Fields, Fields]],
    read_again: Callable[[], ParsedQuery | None],
) -> str | None:
    """Why the schema changes can alter the output, or `None` if they cannot.

    `fields` has the old and new fields of each changed source. `before` and `now` are the query over each. A
    column that is only passed through alters nothing.
    """
    changed: dict[tuple[str, str], Changes] = {}
    added = set()
    for source, (old, new) in fields.items():
        for path, what in _differences(old, new):
            if len(path) > 1 or what not in ("added", "reshaped"):
                changed[source, path[0]] = changed.get((source, path[0]), frozenset()) | {(path[1:], what)}
            elif what == "added":
                added.add((source, path[0]))
    if before and (use := changed_use(before, now, added)):
        return use
    # Spark rewrites the numbers that a widened column is compared with.
    is_widened = any(evolution(*pair).widened for pair in fields.values())
    literals = ["string", "array"] + ([] if is_widened else ["integer", "long"])
    if before and changed_use(before, now, added, literals):
        again = read_again()  # A literal may also differ in every call, as the time does.
        if again and not changed_use(again, now, (), literals):
            return "a constant in the query is computed from the schema"
    # A cast that makes the type harmless shows in only one of the two: in the other, Spark drops it.
    found = [sensitive_expression(query.root, changed) for query in (before, now) if query and changed]
    return f"{found[-1]} depends on a type that changed" if found and all(found) else None


def _differences(old: Fields, new: Fields) -> list[tuple[Path, str]]:
    change = evolution(old, new)
    found = [(path, "added") for path in change.added]
    found += [(lowered(p), f.type.partition("(")[0]) for p, f in old.items() if lowered(p) in change.widened]
    found += [(lowered(path), "reshaped") for path in old.keys() - new.keys()]
    kept, moved = [path for path in old if path in new], [path for path in new if path in old]
    for parent in {path[:-1] for path in kept}:
        if parent and [p for p in kept if p[:-1] == parent] != [p for p in moved if p[:-1] == parent]:
            found.append(((*lowered(parent), ""), "reshaped"))
    return found
