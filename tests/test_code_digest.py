"""The digest of a UDF or of an asset's function covers what its code depends on."""

import importlib
import random
import sys

import pytest
from pyspark.sql import functions as F

from dagster_ips import Auto
from dagster_ips.query.identity.code_digest import Depth, code_digest, function_digest

RULES = "class Rules:\n  def apply(self, v): return v * @\n"
LIBRARY = {
    "shiny/__init__.py": "def scale(v): return v",
    "shiny-1.dist-info/METADATA": "Name: shiny\nVersion: 1.@",
}
# Each project's files, in which `@` stands for the edit.
PROJECTS = {
    "import in the body": {
        "shop/udfs.py": "def f(v):\n  from shop.helpers import scale\n  return scale(v)",
        "shop/helpers.py": "def scale(v): return v * @",
    },
    "relative import": {
        "shop/udfs.py": "def f(v):\n  from . import helpers\n  return v * helpers.FACTOR",
        "shop/helpers.py": "FACTOR = @",
    },
    "dotted name": {
        "shop/udfs.py": "import shop.helpers\ndef f(v): return v * shop.helpers.FACTOR",
        "shop/helpers.py": "FACTOR = @",
    },
    "method": {"shop/udfs.py": f"{RULES}def f(v): return Rules().apply(v)"},
    "bound method": {"shop/udfs.py": f"{RULES}f = Rules().apply"},
    "pattern": {"shop/udfs.py": "import re\nP = re.compile('@')\ndef f(v): return P.match(v)"},
    "library": {"shop/udfs.py": "from shiny import scale\ndef f(v): return scale(v)", **LIBRARY},
    "library in the body": {"shop/udfs.py": "def f(v):\n  import shiny\n  return shiny.scale(v)", **LIBRARY},
    "library's dependency": {
        "shop/udfs.py": "import shiny\ndef f(v): return shiny.scale(v)",
        **LIBRARY,
        "shiny-1.dist-info/METADATA": "Name: shiny\nVersion: 1\nRequires-Dist: polish>=1",
        "polish-1.dist-info/METADATA": "Name: polish\nVersion: 1.@",
    },
    "file": {
        "shop/udfs.py": "from pathlib import Path\n"
        "def f(v): return (Path(__file__).parent / 'n.txt').read_text()",
        "shop/n.txt": "@",
    },
    "file beside a dump": {
        "shop/udfs.py": "import json, os\nP = os.path.join(os.path.dirname(__file__), 'n.json')\n"
        "def f(v): print(v); return json.dumps(json.load(open(P)).get('a'))",
        "shop/n.json": "@",
    },
    "file in a folder, through a helper": {
        "shop/udfs.py": "from pathlib import Path\n"
        "def get(name): return (Path(__file__).parent / 'data' / f'{name}.json').read_text()\n"
        "def f(v): return get('rates')",
        "shop/data/rates.json": "@",
    },
    "secret, through a helper": {
        "shop/udfs.py": "import os\ndef env(name): return os.getenv(name)\n"
        "def f(v): return env('SHOP_SECRET')",
        "shop/__init__.py": "import os\nos.environ['SHOP_SECRET'] = '@'",
    },
    "environment variable": {
        "shop/udfs.py": "import os\ndef f(v): return os.environ['SHOP_FACTOR']",
        "shop/__init__.py": "import os\nos.environ['SHOP_FACTOR'] = '@'",
    },
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a project in `site-packages`, and import its function `f` as a new process would."""
    folder = tmp_path / "site-packages"
    (folder / "shop").mkdir(parents=True)
    (folder / "shop" / "__init__.py").touch()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("SHOP_FACTOR", "")
    monkeypatch.setenv("SHOP_SECRET", "")

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] in ("shop", "shiny")]:
            del sys.modules[name]

    def load(files, edit):
        forget()
        for name, text in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text.replace("@", str(edit)))
        importlib.invalidate_caches()
        return importlib.import_module("shop.udfs").f

    yield load
    forget()


@pytest.mark.parametrize("name", PROJECTS)
def test_an_edit_of_a_dependency_changes_the_digest(install, name):
    def digests(edit):
        function = install(PROJECTS[name], edit)
        return code_digest(function, Depth.OBJECTS), function_digest(function, takes_config=False)

    before, again, after = digests(2), digests(2), digests(3)
    assert before == again and set(before).isdisjoint(after)


def test_a_file_that_the_function_writes_is_no_dependency(install):
    files = {
        "shop/udfs.py": "import os\nD = os.path.dirname(__file__)\n"
        "def f(v): open(os.path.join(D, 'log'), 'a').write(open(os.path.join(D, 'n')).read())",
        "shop/log": "@",
        "shop/n": "1",
    }
    first, second = (code_digest(install(files, edit), Depth.OBJECTS) for edit in (2, 3))
    assert first == second != code_digest(install({**files, "shop/n": "2"}, 3), Depth.OBJECTS)


@pytest.mark.parametrize(
    "line",
    [
        "from random import random as draw",
        "import random; draw = random.Random().gauss",
        "import numpy; draw = numpy.random.default_rng().random",
        "import numpy; draw = numpy.random.RandomState()",
    ],
)
def test_the_state_of_a_random_generator_is_no_part_of_the_digest(install, line):
    def digest():
        random.random()
        return code_digest(install({"shop/udfs.py": f"{line}\ndef f(v): return draw()"}, 0), Depth.OBJECTS)

    assert digest() == digest()


def test_only_a_function_of_its_own_code_alone_has_no_digest_of_dependencies():
    def parts(function):
        return len(function_digest(function, takes_config=False).split(":"))

    assert parts(lambda t: t.select(F.col("v") * 2)) == 2
    assert parts(lambda t: t.where(sys.argv[0])) == 3


def test_a_udfs_edited_helper_rebuilds_the_target_only_if_it_changes_a_row(lake, tmp_path, monkeypatch):
    def run(body):
        (tmp_path / "udf_helper.py").write_text(f"def scale(v): return {body}")
        sys.modules.pop("udf_helper", None)
        importlib.invalidate_caches()
        lake.insert("t", "(1)")
        return lake.run(out)["mode"]

    def scale(v):
        sys.dont_write_bytecode = True
        sys.path.append(folder)
        import udf_helper

        return importlib.reload(udf_helper).scale(v)  # Spark reuses its workers.

    folder = str(tmp_path)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    lake.create("t", "v int")
    out = lake.asset(
        "out", Auto("incremental"), lambda t: t.select(F.udf(scale, "int")("v").alias("v")), {"t": "t"}
    )
    assert [run("v * 2"), run("v + v"), run("v * 3")] == ["full", "incremental", "full"]
    assert lake.rows("out") == [(3,)] * 3
