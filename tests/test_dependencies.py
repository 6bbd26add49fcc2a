"""The package declares what it imports, and does not rely on another package to bring it."""

import ast
import re
import sys
from importlib import metadata
from pathlib import Path

import pytest
from pyiceberg.avro.codecs import KNOWN_CODECS

CHECKOUT = Path(__file__).parents[1]


def normalized(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def imported_modules():
    for file in (CHECKOUT / "dagster_ips").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module


def test_every_imported_package_is_a_declared_dependency():
    project = pytest.importorskip("tomllib").loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = set(map(normalized, [*project["dependencies"], *extras["testing"], *extras["dbt"]]))
    providers = metadata.packages_distributions()
    imported = {name.partition(".")[0] for name in imported_modules()}
    third_party = imported - sys.stdlib_module_names - {"dagster_ips"}
    assert "pyiceberg" in third_party
    assert {name for name in third_party if not declared & set(map(normalized, providers[name]))} == set()


@pytest.mark.parametrize("name", ["deflate", "snappy", "zstandard"])
def test_every_codec_that_java_writes_manifests_with_is_installed(name):
    codec = KNOWN_CODECS[name]
    assert codec.decompress(codec.compress(b"manifest")[0]) == b"manifest"
