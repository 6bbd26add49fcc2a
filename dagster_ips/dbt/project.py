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
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from dagster_dbt import DbtProject
from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession

from dagster_ips.dbt.compilation import Columns, Compilation, Node, table_of
from dagster_ips.dbt.query import ModelQuery, Unsupported
from dagster_ips.errors import DefinitionError, IPSError
from dagster_ips.iceberg.schema import digest
from dagster_ips.spark import session, sql
from dagster_ips.spark.config.settings import SECRET_NAMES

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
        self.left_tables: list[str] = []
        """The tables that maintained models read and do not write. The loader fills this in."""
        self._unbuilt: dict[str, Columns | str] | None = None

    def unbuilt_columns(self, table: str) -> str | None:
        """As DDL, the columns that dbt would give a missing table. `None` if dbt does not build it."""
        node = self.compilation.relations.get(table.lower())
        if node is None or node["resource_type"] == "source":
            return None
        if self._unbuilt is None:
            self._unbuilt = self._run(self.left_tables)["unbuilt"]
        found = self._unbuilt.get(table, "it is not a query")
        if isinstance(found, str):
            raise IPSError(
                f"{table} does not exist yet, and its columns are unknown, as {found}. Have dbt build it."
            )
        return ", ".join(f"{sql.quote(name)} {data_type}" for name, data_type in found)

    def current_query(self, node: Node, spark: SparkSession, catalog: str, log: logging.Logger) -> ModelQuery:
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
            is_current = stored.pop("digest") == self._digest(stored.pop("paths"), stored.pop("variables"))
            if is_current and self.project.manifest_path.exists():
                return Compilation(**stored)
        return None

    def _run(self, tables: Sequence[str] = ()) -> dict[str, Any]:
        folders = ["--project-dir", str(self._root), "--profiles-dir", str(self._profiles)]
        result = run_compiler(self._root, [*folders, *self._choices], tables)
        if "error" in result:
            raise DefinitionError(
                f"{self._root}: dbt could not compile the project. Check that `dbt deps` has run, and that "
                f"`dbt compile --profiles-dir {self._profiles}` works here. {result['error']}"
            )
        return result

    def _compile(self) -> Compilation:
        started, result = time.time(), self._run()
        # Relative paths keep the cache valid in a copy of the project.
        paths = sorted({os.path.relpath(path, self._root) for path in result.pop("paths")})
        variables = result.pop("variables")
        stored = {**result, "paths": paths, "variables": variables, "digest": self._digest(paths, variables)}
        with suppress(OSError):  # A read-only project is compiled on each load.
            # dagster-dbt's component reads this file, which any dbt command would write too.
            _write(self.project.manifest_path, result["manifest"])
            # The digest would vouch for an edit that was saved after dbt read the file.
            if not any(started < file.stat().st_mtime <= time.time() for file in self._files(paths).values()):
                _write(self._cache, stored)
        return Compilation(**result)

    def _files(self, paths: Iterable[str]) -> dict[str, Path]:
        named = {
            "compiler": Path(__file__).with_name("compiler.py"),
            "warehouse": Path(__file__).with_name("warehouse.py"),
            "profiles": self._profiles / "profiles.yml",
        }
        for path in paths:
            files = (self._root / path, *sorted((self._root / path).rglob("*")))
            named |= {str(file.relative_to(self._root)): file for file in files}
        return {name: file for name, file in named.items() if file.is_file()}

    def _digest(self, paths: Iterable[str], variables: Iterable[str]) -> str:
        """A digest of the project's files, the environment variables that they use, and the compiler."""
        found = hashlib.sha256(json.dumps([*map(metadata.version, ("dbt-core", "dbt-spark"))]).encode())
        used = {*variables, *filter(_CHOOSES_TARGET.fullmatch, os.environ)}
        for name, file in self._files(paths).items():
            content = file.read_bytes() if file.suffix in _TEXT_FILES else b""  # A seed's rows are data.
            found.update(json.dumps([name, len(content)]).encode() + content)
            named = map(bytes.decode, _ENV_VAR.findall(content))
            # A profile's credentials change no SQL, and an image is built without them.
            used.update(each for each in named if name != "profiles" or not re.search(SECRET_NAMES, each))
        found.update(json.dumps([(name, os.environ.get(name)) for name in sorted(used)]).encode())
        return found.hexdigest()


def _write(path: Path, content: object) -> None:
    """Write a JSON file atomically, because other processes may be reading it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(content), encoding="utf-8")
    draft.replace(path)


def run_compiler(folder: Path, arguments: Sequence[str], tables: Sequence[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "compilation.json")
        given = [str(output), json.dumps(tables), *arguments]
        command = [sys.executable, "-m", "dagster_ips.dbt.compiler", *given]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        return dict(json.loads(output.read_bytes())) if output.exists() else {"error": done.stderr[-2000:]}


def _columns(spark: SparkSession, catalog: str, table: str) -> Columns | None:
    try:
        session.refresh(spark, catalog, table)
        described = spark.sql(f"DESCRIBE QUERY SELECT * FROM {sql.table(catalog, table)}").collect()
    except AnalysisException:
        return None
    return [[name, data_type] for name, data_type, _ in described]
