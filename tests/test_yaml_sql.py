"""SQL in `defs.yaml` reaches Spark as it was typed, or is refused with its file, line and cause."""

import itertools
import re

import pytest
import yaml

from dagster_ips import ApplyChanges
from dagster_ips.assets.incremental import find_incremental
from tests.test_components import load, project, spec

HEAD = "type: dagster_ips.IncrementalAssetComponent\nattributes:\n  table: n.out\n"
SOURCES, QUERY = "sources: {plays: n.plays}", "query: SELECT * FROM plays"
FEED = "strategy:\n  type: ApplyChanges\n  keys: id\n  sequence_by: lsn\n"
PLACES = {
    "query": f"{SOURCES}\nquery: @",
    "expect": f"{SOURCES}\n{QUERY}\naudits:\n  - name: a\n    expect: @",
    "violations": f"{SOURCES}\n{QUERY}\naudits:\n  - name: a\n    violations: @",
    "partition_expr": f"{SOURCES}\n{QUERY}\npartition_expr: @",
    "frozen": f"{SOURCES}\n{QUERY}\nfrozen: @",
    "columns": f"{QUERY}\nsources:\n  plays:\n    table: n.plays\n    columns:\n      day: @",
    "delete_when": f"{SOURCES}\n{QUERY}\n{FEED}  delete_when: @",
    "truncate_when": f"{SOURCES}\n{QUERY}\n{FEED}  truncate_when: @",
    "unchanged": f"{SOURCES}\n{QUERY}\n{FEED}  unchanged:\n    city: @",
}


def typed(attributes, value=""):
    """The project, and the line of the `@` that `value` replaces."""
    text = HEAD + "".join(f"  {line}\n" for line in attributes.splitlines())
    filled = text.replace("@", value.replace("\n", "\n" + " " * 12))
    return {"defs.yaml": f"{filled}---\n{project()}"}, text.partition("@")[0].count("\n") + 1


def refusal(files):
    with pytest.raises(Exception) as raised:
        load(files)
    chain = itertools.accumulate(range(9), lambda error, _: error.__cause__ or error, initial=raised.value)
    return "\n".join(map(str, chain))


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("STAGE", "1.10")
    monkeypatch.delenv("UNSET", raising=False)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (">\na > 0 -- why\nAND b", "joins these lines"),
        (">-\na = 'one\ntwo'", "joins these lines"),
        ("a > 0 -- why\nAND b", "joins these lines"),
        ("'a > 0 -- why\nAND b'", "joins these lines"),
        ('"a > 0 -- why\nAND b"', "joins these lines"),
        ("! is_test", "leading ! for a tag"),
        ("&kept ! is_test", "leading ! for a tag"),
        ("tag <> 'no #1'", "from the # for a comment"),
        (r'''"t RLIKE '\bfoo'"''', r"replaces \\b"),
        (r'''"t RLIKE '\\d'"''', r"replaces \\\\"),
        (r'''"t = r'a\nb'"''', r"replaces \\n"),
        ("'coalesce(a, '') = coalesce(b, '')'", "reads '' as one quote"),
        ("t <> '{{name}}'", "'name' is undefined"),
        ("|\nt <> '{{datetime}}'", "cannot be written as text"),
        ("t <> '{{1}}'", "around a constant"),
        ("t <> '{{1,2},{3,4}}'", "is a Dagster template"),
        ("t = '{{ env.UNSET }}'", "is not set"),
        ("t IN ('{#', '#}', '{{ env.STAGE }}')", "dropped as a comment"),
    ],
)
def test_sql_that_yaml_or_a_template_would_change_is_refused(value, cause):
    files, line = typed(PLACES["delete_when"], value)
    assert re.search(rf"pipeline/defs.yaml:{line}: strategy.delete_when: .*{cause}", refusal(files))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("value", "cause"), [("a -- why\nAND b", "joins"), ("a = '{{1}}'", "constant")])
def test_every_attribute_that_holds_sql_is_checked(place, value, cause):
    files, line = typed(PLACES[place], value)
    assert re.search(rf"pipeline/defs.yaml:{line}: .*{place}.*{cause}", refusal(files))


@pytest.mark.parametrize(
    "attributes",
    [
        f"{SOURCES}\n{QUERY}\naudits:\n  - {{name: x, expect: id IN (1, 2)}}@",
        f"{QUERY}\nsources: {{plays: {{table: n.plays, columns: {{day: left(t, 10)}}}}}}@",
        f"{SOURCES}\n{QUERY}\npartition_by: [bucket(8, id)]@",
    ],
)
def test_a_comma_that_ends_a_value_between_brackets_is_named(attributes):
    files, line = typed(attributes)
    text = refusal(files)
    assert f"pipeline/defs.yaml:{line}" in text and "ends a value at a comma" in text


def test_sql_is_checked_where_an_alias_or_a_merge_key_brings_it():
    for use in ("audits: [{name: a, expect: *text}]", "audits: [{<<: *audit, name: a}]"):
        files, _ = typed(f"{SOURCES}\n{QUERY}\nmetadata: &audit\n  expect: &text ! is_test\n{use}")
        assert "defs.yaml:7: audits.expect: YAML takes the leading !" in refusal(files)


@pytest.mark.parametrize(
    ("value", "sql"),
    [
        (">\na > 0 /* why */\nAND b -- last", "a > 0 AND b"),
        ("|\n! a -- why\nAND t RLIKE '\\b #''{%'", "! a AND t RLIKE '\\b #''{%'"),
        ("a > 0\nAND t <> '{#}' # why", "a > 0 AND t <> '{#}'"),
        ("&kept a > 0", "a > 0"),
        ("'op = ''d'' OR op = '''''", "op = 'd' OR op = ''"),
        ('"op = \\"d\\" -- why\\nOR b"', 'op = "d" OR b'),
        ("t = '{{ env.STAGE }}' OR t = '{{ env('UNSET', 'x') }}'", "t = '1.10' OR t = 'x'"),
        ("\"'{{ env.STAGE }}'\"", "'1.10'"),
        ("t = '{% raw %}{{name}}{% endraw %}' OR t = '{{ '{{' }}'", "t = '{{name}}' OR t = '{{'"),
    ],
)
def test_other_sql_arrives_as_it_was_meant(value, sql):
    strategy = find_incremental(spec(typed(PLACES["truncate_when"], value)[0])).definition.strategy
    assert strategy.truncate_when.split() == sql.split()


@pytest.mark.parametrize("style", [None, "'", '"', "|"])
def test_what_a_program_writes_as_yaml_is_read_back(style):
    sql = f"city = 'Tromsø' -- why\nAND {' AND '.join(['is_a_long_condition'] * 9)}"
    strategy = {"type": "ApplyChanges", "keys": "id", "sequence_by": "lsn", "unchanged": {"city": sql}}
    text = yaml.safe_dump_all(yaml.safe_load_all(project({"strategy": strategy})), default_style=style)
    unchanged = {"city": sql.replace("-- why", " " * 6)}
    made = find_incremental(spec({"defs.yaml": text})).definition.strategy
    assert made == ApplyChanges("id", sequence_by="lsn", unchanged=unchanged)


def test_a_variable_that_is_not_set_names_no_table():
    assert "is not set" in refusal({"defs.yaml": project({"table": "{{ env.UNSET }}.out"})})
