"""The shop's dbt project in Dagster: dagster-ips maintains the models that it can, and dbt runs the rest."""

from collections.abc import Iterator
from typing import Any

import dagster as dg
from dagster_dbt import DbtCliResource, DbtProject, dbt_assets

import dagster_ips as ips
from dagster_ips.dbt import DbtModels


def build_definitions(project: DbtProject, models: DbtModels, catalog: ips.IcebergCatalog) -> dg.Definitions:
    @dbt_assets(manifest=models.manifest, exclude=models.exclude, project=project)
    def rest(context: dg.AssetExecutionContext, dbt: DbtCliResource) -> Iterator[Any]:
        yield from dbt.cli(["build"], context=context).stream()

    return dg.Definitions(
        assets=[*models.sources, *models.assets, rest],
        sensors=[ips.build_ips_sensor()],
        resources={"ips": ips.IPSIOManager(catalog=catalog), "dbt": DbtCliResource(project)},
    )
