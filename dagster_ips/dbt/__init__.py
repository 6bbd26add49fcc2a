"""Maintain the models of a dbt project incrementally. It needs the extra `dagster-ips[dbt]`."""

from importlib.util import find_spec

if find_spec("dagster_dbt") is None:
    raise ImportError("dagster_ips.dbt needs dagster-dbt. Install dagster-ips with its extra `dbt`.")

from dagster_ips.dbt.component import DbtProjectComponent
from dagster_ips.dbt.loading import DbtModels, load_dbt_models

__all__ = ["DbtModels", "DbtProjectComponent", "load_dbt_models"]
