"""Spark's built-in functions, with the arguments that the examples in its own registry give them."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

# These reach outside the query, fail on purpose, or depend on time or chance. `queries` adds the last kind.
_EXCLUDED = re.compile(
    r"(try_)?reflect|java_method|.*_(avro|protobuf)|raise_error|assert_true|input_file.*|current_.*"
    r"|rand.*|uniform|uuid|shuffle|aes_encrypt|(session_)?window.*|grouping.*"
)
# An integer argument sets the size of the result, so it stays as in the example.
_SIZED = re.compile(
    r"repeat|space|sequence|array_repeat|array_insert|[lr]pad|format_number|b?round|.*sketch.*"
)
_TOKEN = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|.""", re.S)
_FAMILIES = {
    "fixed": r".*->.*|\*|.*\b(distinct|from|as|placing)\b[^'\"]*",
    "time": r"(date|timestamp\w*|to_date|to_timestamp)\b.*|'\d{4}-\d\d-\d\d.*",
    "string": r"['\"].*",
    "integer": r"-?\d+[lsy]?",
    "fraction": r"-?[\d.]+\w*",
    "boolean": r"true|false",
    "binary": r"(x'|unhex|encode|unbase64).*",
    "array": r"array\s*\(.*",
    "map": r"map\s*\(.*",
    "struct": r"(named_)?struct\s*\(.*",
    "variant": r"parse_json.*",
    "any": r"\w+",
}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: tuple
    families: tuple
    """For each argument, the family of types that may replace it: `any`, or `fixed` for none."""


class Registry:
    def __init__(self, spark):
        self.aggregates, self.windows = defaultdict(list), defaultdict(list)
        """Calls by the function's name."""
        self.scalars = defaultdict(lambda: defaultdict(list))
        """Calls by the family of one of their arguments, and then by the function's name."""
        functions = spark._jvm.org.apache.spark.sql.catalyst.analysis.FunctionRegistry.builtin()
        identifier = spark._jvm.org.apache.spark.sql.catalyst.FunctionIdentifier
        for name in sorted(row[0] for row in spark.sql("SHOW SYSTEM FUNCTIONS").collect()):
            found = functions.lookupFunction(identifier(name))
            if name.isidentifier() and not _EXCLUDED.fullmatch(name) and found.isDefined():
                info = found.get()
                self._add(name, info.getGroup(), info.getExamples())

    def _add(self, name, group, examples):
        for arguments in _calls_in(examples, name):
            call = Call(name, arguments, tuple(_family(name, argument) for argument in arguments))
            if group == "window_funcs":
                self.windows[name].append(call)
            elif group == "agg_funcs" or "_agg" in name:
                self.aggregates[name].append(call)
            elif group != "generator_funcs":
                for family in set(call.families):
                    self.scalars[family][name].append(call)


@cache
def registry_of(spark):
    return Registry(spark)


def _family(function, argument):
    family = next((f for f, form in _FAMILIES.items() if re.fullmatch(form, argument, re.I | re.S)), "fixed")
    return "fixed" if family in ("integer", "any") and _SIZED.fullmatch(function) else family


def _calls_in(examples, name):
    """The arguments of each call of a function."""
    for start in re.finditer(rf"\b{name}\(", examples, re.I):
        arguments, depth = [""], 0
        for token in _TOKEN.findall(examples, start.end()):
            depth += (token == "(") - (token == ")")
            if depth < 0:
                yield tuple(" ".join(each.split()) for each in arguments if each.strip())
                break
            if token == "," and depth == 0:
                arguments.append("")
            else:
                arguments[-1] += token
