"""A case: a query, the history that it follows, and the settings under which it runs."""

import random
import re
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields
from pprint import pformat

from dagster_ips.spark.overrides import overriding
from tests.lake import AS_IF_LARGE, EAGER_UPKEEP
from tests.random_queries.histories import History, draw_format
from tests.random_queries.probe import Rejected, sample_tables
from tests.random_queries.queries import Queries
from tests.random_queries.sql_tree import smaller
from tests.random_queries.values import family_of

_OPTIMIZER = "org.apache.spark.sql.catalyst.optimizer"
_RULES = ["UnwrapCastInBinaryComparison", "DecimalAggregates", "ConstantFolding", "PushDownPredicates"]
_ZONES = ["America/St_Johns"] * 3 + ["Europe/Berlin", "Asia/Kathmandu", "Pacific/Apia"]
# A fault needs several things to meet. They meet far more often if each case keeps to a few types.
_FOCUSES = ["date|timestamp"] * 3 + ["float|double"] * 3 + ["struct", "struct|array|map|variant"]
_FOCUSES += ["decimal", "int|bigint", "string|binary", ""]
# How often each group of settings is used, and its alternatives.
_SETTINGS = [
    (0.4, [{"spark.sql.ansi.enabled": "false"}]),
    (0.1, [{"spark.sql.optimizer.excludedRules": f"{_OPTIMIZER}.{rule}"} for rule in _RULES]),
    (0.3, [{"spark.sql.constraintPropagation.enabled": "true"}]),
    (0.06, [{"spark.sql.adaptive.enabled": "true", "spark.sql.shuffle.partitions": "4"}]),
    (0.03, [{"spark.sql.codegen.wholeStage": "true", "spark.sql.codegen.factoryMode": "FALLBACK"}]),
    (0.04, [{"spark.sql.shuffle.partitions": "3"}]),
    (0.15, [{"spark.sql.autoBroadcastJoinThreshold": "-1"}]),
    (0.05, [{"spark.sql.caseSensitive": "true"}]),
]
_TUNINGS = [
    (0.75, [{"small_table_rows": 0}]),
    (0.35, [AS_IF_LARGE, AS_IF_LARGE, {"small_batch_files": 0}, {"max_literal_keys": 0}]),
    (0.15, [{"max_key_groups": 1}, {"max_key_groups": 2}, {"max_broadcast_bytes": 0}]),
    (0.15, [{"max_position_deletes": 0}, {"single_task_rows": 0}, {"max_unshuffled_tasks": 0}]),
    (0.03, [EAGER_UPKEEP]),
    (0.4, [{"large_target_rows": 0, "max_compared_rows": 0, "max_checkpoint_rows": 0}]),
]
_CRASHES = ["state written", "rows removed", "staged", "pinned"]


@dataclass(frozen=True)
class Case:
    query: object
    """SQL, as text or as a tree, over views that are named like the tables."""
    history: History
    runs: list
    """The batches of the history after which the asset runs."""
    readings: dict = field(default_factory=dict)
    """How the oracle reads each column that has no single right value."""
    settings: dict = field(default_factory=dict)
    tuning: dict = field(default_factory=dict)
    partition_by: list = field(default_factory=list)
    table_properties: dict = field(default_factory=dict)
    crash_at: str = ""
    """A fault point, at which the first attempt of each run but the first is killed."""
    edited_query: object = ""
    """The query from the third run on."""

    def query_at(self, batch):
        return str(self.edited_query if self.edited_query and self.runs.index(batch) >= 2 else self.query)

    @property
    def tables(self):
        words = re.findall(r"(?:FROM|JOIN) (\w+)", f"{self.query} {self.edited_query}")
        return [name for name in self.history.tables if name in words]

    def as_code(self):
        """Python that builds the case again."""
        given = {
            each.name: getattr(self, each.name)
            for each in fields(self)
            if getattr(self, each.name) or each.default is each.default_factory is MISSING
        }
        lines = (f"{name}={pformat(value, width=100, sort_dicts=False)}," for name, value in given.items())
        return "Case(\n    " + "\n".join(lines).replace("\n", "\n    ") + "\n)"


def draw_cases(spark, history, seed, indexes):
    """Each case depends on the seed and its own index alone."""
    # Java's older classes for dates cannot hold every value.
    with overriding(spark, {"spark.sql.datetime.java8API.enabled": "true"}):
        samples = sample_tables(spark, history)
        return {i: _draw_case(spark, random.Random(f"{seed}/{i}"), history, samples) for i in indexes}


def _some_of(chance, groups):
    chosen = [chance.choice(options) for share, options in groups if chance.random() < share]
    return {key: value for each in chosen for key, value in each.items()}


def _draw_case(spark, chance, history, samples):
    settings, focus, kinds = _some_of(chance, _SETTINGS), chance.choice(_FOCUSES), None
    if chance.random() < (0.7 if "timestamp" in focus else 0.15):
        settings["spark.sql.session.timeZone"] = chance.choice(_ZONES)
    for sample in samples.values():
        sample.forget()
    with overriding(spark, {k: v for k, v in settings.items() if k.endswith(("ansi.enabled", "Zone"))}):
        while kinds is None:
            with suppress(Rejected):
                queries = Queries(spark, chance, samples, focus)
                rows = queries.draw()
                kinds = rows.sample.kinds
    batches = range(len(history.batches))
    # Whether a choice among ties is kept shows only over several batches.
    is_long = chance.random() < (0.6 if rows.has_ties else 0.06)
    # One run that covers several batches meets more kinds of change for the same cost.
    first = chance.choice([0, *batches[:-2]])
    runs = list(batches) if is_long else [first, chance.choice(batches[first + 1 :])]
    edits = smaller(rows.sql)[-6:] if is_long and not rows.kept and chance.random() < 0.6 else []
    return Case(
        query=rows.sql,
        history=history,
        runs=runs,
        readings={name: how for name, how in queries.readings.items() if name in kinds},
        settings=settings,
        tuning=_some_of(chance, _TUNINGS),
        partition_by=[] if edits else _draw_partitioning(chance, kinds),
        table_properties=_draw_properties(chance, kinds),
        crash_at=chance.choice(_CRASHES) if chance.random() < 0.04 else "",
        edited_query=chance.choice(edits) if edits else "",
    )


def _draw_partitioning(chance, kinds):
    forms = {"integer": ["{}", "bucket(2, {})"], "time": ["years({})"], "string": ["bucket(2, {})"]}
    options = [form.format(name) for name, kind in kinds.items() for form in forms.get(family_of(kind), ())]
    return [chance.choice(options)] if options and chance.random() < 0.2 else []


def _draw_properties(chance, kinds):
    has_variant = any("variant" in kind for kind in kinds.values())
    return draw_format(chance, [2, 2, 3]) if chance.random() < 0.4 and not has_variant else {}
