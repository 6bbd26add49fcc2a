"""A dbt-spark project in a folder, whose sources and models are in one namespace."""

import json
import warnings
from contextlib import contextmanager

import yaml
from dbt.cli.main import dbtRunner

from dagster_ips.dbt import load_dbt_models
from dagster_ips.dbt.compiler import compile_project
from dagster_ips.spark.session import active_session
from tests.lake import restore_settings, session_settings


@contextmanager
def session_restored():
    """dbt-spark applies its profile to the session that it shares, and always switches ANSI mode off."""
    spark = active_session()
    before = session_settings(spark) if spark else {}
    try:
        yield
    finally:
        if spark:
            restore_settings(spark, before)


def compile_in_this_process(_folder, arguments, tables):
    """Stands in for `run_compiler`, so that dbt shares the tests' Spark session."""
    with session_restored():
        return json.loads(json.dumps(compile_project(arguments, tables)))


class Project:
    def __init__(self, folder, namespace, files, *, models=(), sources=("plays",), settings=None, **project):
        self.folder, self.namespace = folder, namespace
        output = {"type": "spark", "method": "session", "host": "localhost", "schema": namespace}
        output["server_side_parameters"] = settings or {}
        source = {"name": "raw", "schema": namespace, "tables": [{"name": name} for name in sources]}
        documents = {
            "dbt_project.yml": {
                "name": "shop",
                "profile": "shop",
                "flags": {"send_anonymous_usage_stats": False},
                "models": {"+materialized": "table", "+file_format": "iceberg"},
                **project,
            },
            "profiles.yml": {"shop": {"target": "test", "outputs": {"test": output}}},
            "models/schema.yml": {"sources": [source], "models": list(models)},
        }
        for name, text in {**{n: yaml.safe_dump(d) for n, d in documents.items()}, **files}.items():
            self.write(name, text)

    def write(self, name, text):
        """A name with no extension is a model's. `@plays` stands for that source."""
        file = self.folder / (name if "." in name else f"models/{name}.sql")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text.replace("@plays", "{{ source('raw', 'plays') }}"))

    def load(self, given=None, **options):
        with warnings.catch_warnings(record=True) as self.warnings:
            warnings.simplefilter("always", UserWarning)
            return load_dbt_models(given or self.folder, **options)

    def dbt(self, *arguments):
        folders = ["--project-dir", str(self.folder), "--profiles-dir", str(self.folder)]
        with session_restored():
            result = dbtRunner().invoke([*arguments, *folders, "--log-level", "none"])
        assert result.success, result.exception or [each.message for each in result.result]
        return result.result
