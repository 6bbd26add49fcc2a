"""What must be the same in the step and in the driver, so that the driver does the right work."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from importlib import resources
from typing import Any

import dagster as dg

from dagster_ips.assets.sql.functions import CODE_DIGEST
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.environment import Environment
from dagster_ips.iceberg.schema import digest
from dagster_ips.query.identity.code_digest import PYTHON_VERSION, code_digest


@cache
def runtime() -> str:
    """The versions of this library and of Python. Digests of code differ between Python's versions."""
    source = hashlib.sha256(b"".join(_source_files(resources.files("dagster_ips")))).hexdigest()[:8]
    return (
        f"dagster-ips {sys.modules['dagster_ips'].__version__} (source {source}) on Python {PYTHON_VERSION}"
    )


def _source_files(folder: Any) -> Iterator[bytes]:
    """The contents of the library's source files. The folder may be in a zip file, as with `--py-files`."""
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir():
            yield from _source_files(entry)
        elif entry.name.endswith((".py", ".java")):
            yield entry.read_bytes()


def _code(definition: Definition) -> str:
    """An audit in SQL counts by its text, as its function also holds the path of its file on this host."""
    output = definition.output
    audits = [
        {**vars(audit), "violations": getattr(audit.violations, CODE_DIGEST, audit.violations)}
        for audit in (output.audits if output else ())
    ]
    rest = replace(definition, config_digest=None, output=output and replace(output, audits=()))
    return code_digest([rest, audits])


def of_asset(env: Environment, definition: Definition, spec: dg.AssetSpec) -> dict[str, str]:
    """Digests and table UUIDs to compare. Each key is the error's text for a mismatch of its value."""
    read = definition.tables_read.values()
    tables = [env.lake.find(definition.table), *(env.lake_for(each).find(each.table) for each in read)]
    code, config = _code(definition), definition.config_digest or ""
    return {
        "other code, or other versions of the libraries that the function uses": code,
        "other config, resources, environment variables or files for the function": config,
        "other partitions": digest([repr(spec.partitions_def)]),
        **{f"another catalog for {table.name}": table.uuid for table in tables if table},
    }
