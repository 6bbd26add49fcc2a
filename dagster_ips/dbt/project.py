"""Keep a dbt project's compilation current: with its files at load, and with its tables before a batch."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from dagster_dbt import DbtProject
from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession

from dagster_ips.dbt.compilation import Columns, Compilation, Node, table_of
from dagster_ips.dbt.query import Query, Unsupported
from dagster_ips.errors import DefinitionError, IPSError
from dagster_ips.iceberg.schema import digest
from dagster_ips.spark import session, sql

_ENV_VAR = re.compile(rb"""env_var\s*\(\s*\\?["'](?!DBT_ENV_SECRET)(\w+)""")
_CHOOSES_TARGET = re.compile(r"DBT_(ENGINE_)?(PROFILE|TARGET)")
_TEXT_FILES = (".sql", ".yml", ".yaml", ".py", ".md", ".jinja", ".jinja2", ".j2", "")


class CompiledProject:
    """A project and its latest compilation, which is cached in the project's target folder."""

    def __init__(self, project: DbtProject, variables: Mapping[str, Any]) -> None:
        self.project = project
        self.variables = ["--vars", json.dumps(variables, default=str)] if variables else []
        chosen = {"--profile": project.profile, "--target": project.target}
        self._choices = [
            part for pair in chosen.items() if pair[1] for part in map(str, pair)
        ] + self.variables
        self._root, self._profiles = Path(project.project_dir).resolve(), Path(project.profiles_dir).resolve()
        self._cache = self._root / project.target_path / f"dagster_ips_{digest(self._choices)}.json"
        self.compilation = self._cached() or self._compile()

    def current_query(self, node: Node, spark: SparkSession, catalog: str, log: logging.Logger) -> Query:
        """The model's query. The project is compiled again if a table is not as the model's macros saw it."""
        table = table_of(node)
        try:
            if changed := self._changed_tables(node, spark, catalog):
                log.info(
                    f"{table}: compiling the dbt project again, as {changed} appeared or has new columns."
                )
                self.compilation = self._compile()
                if changed := self._changed_tables(node, spark, catalog):
                    raise IPSError(
                        f"{table}: dbt does not see {changed} as the catalog {catalog!r} has it, so nothing "
                        "was written. Make that catalog the default one of dbt's Spark, with "
                        "cache-enabled=false."
                    )
            return self.compilation.query(self.compilation.manifest["nodes"][node["unique_id"]])
        except (Unsupported, KeyError) as problem:
            cause = problem if isinstance(problem, Unsupported) else "it has left the project"
            raise IPSError(
                f"{table}: the model can no longer be maintained, as {cause}. Nothing was written. Reload "
                "the code location."
            ) from None

    def _changed_tables(self, node: Node, spark: SparkSession, catalog: str) -> list[str]:
        seen = self.compilation.columns
        # Each model checks for every table that was missing. The model that needs a new table may not run
        # by itself, as its present sources may get no more commits.
        missing = (table for table, columns in seen.items() if columns is None)
        tables = self.compilation.consulted_for(self.compilation.manifest["nodes"][node["unique_id"]])
        now = {table: _columns(spark, catalog, table) for table in {*tables, *missing}}
        return sorted(table for table, columns in now.items() if columns not in (None, seen[table]))

    def _cached(self) -> Compilation | None:
        with suppress(OSError, ValueError, KeyError):
            stored = json.loads(self._cache.read_bytes())
            if stored.pop("digest") == self._digest(stored.pop("paths")):
                return Compilation(**stored)
        return None

    def _compile(self) -> Compilation:
        folders = ["--project-dir", str(self._root), "--profiles-dir", str(self._profiles)]
        result = run_compiler(self._root, [*folders, *self._choices])
        if "error" in result:
            raise DefinitionError(
                f"{self._root}: dbt could not compile the project. Check that `dbt deps` has run, and that "
                f"`dbt compile` works here. {result['error']}"
            )
        # Relative paths keep the cache valid in a copy of the project.
        paths = sorted({os.path.relpath(path, self._root) for path in result.pop("paths")})
        content = json.dumps({**result, "paths": paths, "digest": self._digest(paths)})
        with suppress(OSError):  # A read-only project is compiled on each load.
            self._cache.parent.mkdir(parents=True, exist_ok=True)
            draft = self._cache.with_suffix(f".{os.getpid()}")
            draft.write_text(content, encoding="utf-8")
            draft.replace(self._cache)
        return Compilation(**result)

    def _digest(self, paths: Iterable[str]) -> str:
        """Covers the project's files, the environment variables that they name, and the compiler."""
        choices = sorted(pair for pair in os.environ.items() if _CHOOSES_TARGET.fullmatch(pair[0]))
        found = hashlib.sha256(
            json.dumps([*map(metadata.version, ("dbt-core", "dbt-spark")), choices]).encode()
        )
        named = {
            "compiler": Path(__file__).with_name("compiler.py"),
            "profiles": self._profiles / "profiles.yml",
        }
        for path in paths:
            files = (self._root / path, *sorted((self._root / path).rglob("*")))
            named |= {str(file.relative_to(self._root)): file for file in files}
        for name, file in named.items():
            if file.is_file():
                content = file.read_bytes() if file.suffix in _TEXT_FILES else b""  # A seed's rows are data.
                values = [os.environ.get(variable.decode()) for variable in _ENV_VAR.findall(content)]
                found.update(json.dumps([name, len(content), values]).encode() + content)
        return found.hexdigest()


def run_compiler(folder: Path, arguments: Sequence[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "compilation.json")
        command = [sys.executable, "-m", "dagster_ips.dbt.compiler", str(output), *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        return dict(json.loads(output.read_bytes())) if output.exists() else {"error": done.stderr[-2000:]}


def _columns(spark: SparkSession, catalog: str, table: str) -> Columns | None:
    try:
        session.refresh(spark, catalog, table)
        described = spark.sql(f"DESCRIBE QUERY SELECT * FROM {sql.table(catalog, table)}").collect()
    except AnalysisException:
        return None
    return [[name, data_type] for name, data_type, _ in described]
