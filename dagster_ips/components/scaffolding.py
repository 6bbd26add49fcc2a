"""What `dg scaffold defs` writes: a commented `defs.yaml` that loads unedited."""

import re
from pathlib import Path
from typing import Any, ClassVar

import dagster as dg

_IPS = """\
attributes:
  catalog:
    name: lake
    # A SQLite catalog and its tables, in this folder of the project.
    local: warehouse
    # For any other catalog, give PyIceberg's properties in place of `local`.
    # properties:
    #   uri: https://catalog.example.com
    #   token: {env: CATALOG_TOKEN}
    spark_properties:
      spark.sql.session.timeZone: UTC
  # Runs each incremental asset whose sources have changed. `sensor: false` leaves it out.
  sensor:
    minimum_interval_seconds: 30
"""
_SOURCE = """\
attributes:
  # namespace.table, without the catalog. Incremental assets name it in their sources and lookups.
  table: raw.events
  description: Written from outside Dagster.
"""
_ASSET = """\
attributes:
  # The target, as namespace.table. The first run creates it.
  table: analytics.$name
  # Each source is a view in the query. Its table needs an IcebergSourceComponent, or is another's target.
  sources:
    events: raw.events
  # Tables that are read whole, and whose changes rewrite nothing.
  # lookups:
  #   countries: raw.countries
  # The incremental plan is derived from the query. To choose a strategy yourself:
  # strategy: {type: MergeRows, keys: [id], latest_by: updated_at}
  # A file beside this one, or the SQL itself.
  query: $name.sql
  # partition_by: [days(event_ts)]
  # audits:
  #   - {name: has_a_time, expect: event_ts IS NOT NULL}
  # A cron schedule in place of the sensor.
  # schedule: "0 * * * *"
"""
_QUERY = """\
-- Write the query as if over the whole source. Each run gives the view only the rows that it needs.
SELECT *
FROM events
"""


def _folder(request: dg.ScaffoldRequest[Any]) -> Path:
    return request.target_path.parent if request.append else request.target_path


def _name(request: dg.ScaffoldRequest[Any]) -> str:
    return re.sub(r"\W", "_", _folder(request).name)


class _TemplateScaffolder(dg.Scaffolder[Any]):
    """A scaffolder that writes a text template, as `scaffold_component` cannot write comments."""

    attributes: ClassVar[str]

    def scaffold(self, request: dg.ScaffoldRequest[Any]) -> None:
        if request.scaffold_format != "yaml":
            dg.scaffold_component(request)
            return
        document = f"type: {request.type_name}\n\n{self.attributes.replace('$name', _name(request))}"
        if request.append:
            with request.target_path.open("a", encoding="utf-8") as file:
                file.write(f"\n---\n{document}")
        else:
            (request.target_path / "defs.yaml").write_text(document, encoding="utf-8")


class IPSScaffolder(_TemplateScaffolder):
    attributes = _IPS


class SourceScaffolder(_TemplateScaffolder):
    attributes = _SOURCE


class AssetScaffolder(_TemplateScaffolder):
    attributes = _ASSET

    def scaffold(self, request: dg.ScaffoldRequest[Any]) -> None:
        super().scaffold(request)
        query = _folder(request) / f"{_name(request)}.sql"
        if request.scaffold_format == "yaml" and not query.exists():
            query.write_text(_QUERY, encoding="utf-8")
