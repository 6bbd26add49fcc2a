"""Draw the cases of one seed, check them, and report what they find."""

import random
from collections import Counter
from dataclasses import dataclass, field

from tests.random_queries.cases import draw_cases
from tests.random_queries.checking import check_all
from tests.random_queries.histories import draw_history
from tests.random_queries.shrinker import shrink


@dataclass
class Report:
    counts: Counter = field(default_factory=Counter)
    """`checked` counts the queries that were compared after a run but their first, or had a finding."""
    findings: list = field(default_factory=list)
    """Each as text."""
    discards: list = field(default_factory=list)


def explore(spark, catalog, seed, indexes, *, attempts=0, max_shrunk=1, **shape):
    """Up to `max_shrunk` failing cases are shrunk, in `attempts` runs each. `shape` is for `draw_history`."""
    history = draw_history(random.Random(seed), has_variants=spark.version >= "4", **shape)
    cases, report = draw_cases(spark, history, seed, indexes), Report()
    for (index, case), result in zip(
        cases.items(), check_all(spark, catalog, [*cases.values()]), strict=True
    ):
        report.counts.update(drawn=1, checked=int(bool(result.modes or result.finding)))
        report.counts.update({f"{mode} batches": count for mode, count in result.modes.items()})
        if result.discarded:
            report.discards.append(f"{seed}/{index}: {result.discarded}")
        if finding := result.finding:
            report.counts[finding.kind] += 1
            shown = f"{case.query}\nsettings {case.settings}, tuning {case.tuning}, runs {case.runs}"
            if attempts and len(report.findings) < max_shrunk:
                case, finding = shrink(spark, catalog, case, finding, attempts)
                shown = f"case = {case.as_code()}\nassert check(spark, catalog, case) is None"
            title = f"Case {seed}/{index}, batch {finding.batch}: {finding.kind}"
            report.findings.append(f"{title}: {finding.text}\n{shown}")
    return report
