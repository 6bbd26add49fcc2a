"""Draw the cases of one seed, check them, and report what they find."""

import random

from tests.random_queries.cases import draw_cases
from tests.random_queries.checking import check_all
from tests.random_queries.histories import draw_history
from tests.random_queries.shrinker import shrink


def explore(spark, catalog, seed, indexes, counts, *, attempts=0, max_shrunk=1, **shape):
    """Yields each finding as text, as soon as it is known.

    Args:
        counts: A `Counter` to add to. A query is `checked` if it had a finding, or was compared after a run
            other than its first.
        attempts: The most runs to spend on shrinking a case.
        max_shrunk: No case is shrunk once `counts` has this many findings.
        shape: For `draw_history`.
    """
    history = draw_history(random.Random(seed), has_variants=spark.version >= "4", **shape)
    cases = draw_cases(spark, history, seed, indexes)
    for index, result in check_all(spark, catalog, cases):
        case, finding = cases[index], result.finding
        counts.update(drawn=1, checked=int(bool(result.modes or finding)))
        counts.update({f"{mode} batches": count for mode, count in result.modes.items()})
        if result.discarded:
            counts[f"ended as {result.discarded.partition(':')[0]}"] += 1
        if finding:
            shown = f"{case.query}\nsettings {case.settings}, tuning {case.tuning}, runs {case.runs}"
            if attempts and counts["findings"] < max_shrunk:
                case, finding = shrink(spark, catalog, case, finding, attempts)
                shown = f"case = {case.as_code()}\nassert check(spark, catalog, case) is None"
            counts["findings"] += 1
            yield f"Case {seed}/{index}, batch {finding.batch}: {finding.kind}: {finding.text}\n{shown}"
