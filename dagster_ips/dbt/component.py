"""A dbt project from `defs.yaml`, whose table and incremental models are incremental assets."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import dagster as dg
import dagster_dbt
import yaml

from dagster_ips.dbt.loading import load_dbt_models
from dagster_ips.dbt.project import CompiledProject
from dagster_ips.errors import DefinitionError


@dataclass
class DbtProjectComponent(dagster_dbt.DbtProjectComponent):
    """dagster-dbt's component, with the table and incremental models maintained by dagster-ips.

    The YAML form of `load_dbt_models`. It takes every attribute of `dagster_dbt.DbtProjectComponent`, and
    runs the rest of the project as that component does. The `--vars` in `cli_args` apply to all models.

    Raises:
        DefinitionError: At load, as for `load_dbt_models`.

    Example:
        ```yaml
        type: dagster_ips.dbt.DbtProjectComponent
        attributes:
          project: "{{ project_root }}/shop"
          incremental: marts
        ```
    """

    incremental: Annotated[
        str, dg.Resolver.default(description="A dbt selection of the models to maintain. By default all.")
    ] = "fqn:*"
    defined_elsewhere: Annotated[
        list[str],
        dg.Resolver.default(description="The keys of dbt sources that other assets define, as `a/b`."),
    ] = field(default_factory=list)
    io_manager_key: str = "ips"

    def write_state_to_path(self, state_path: Path) -> None:
        super().write_state_to_path(state_path)
        # The state is a copy of the project, which then holds the cached compilation too.
        CompiledProject(self._project_manager.get_project(state_path), self._variables())

    def build_defs_from_state(
        self, context: dg.ComponentLoadContext, state_path: Path | None
    ) -> dg.Definitions:
        if self.selector:
            raise DefinitionError(
                f"{context.path}: selector cannot be combined with incremental. Use select."
            )
        both = (f"{wanted},{shown}" for wanted in self.incremental.split() for shown in self.select.split())
        project = self._project_manager.get_project(state_path)
        models = load_dbt_models(
            project,
            select=" ".join(both),
            exclude=self.exclude,
            translator=self.translator,
            vars=self._variables(),
            io_manager_key=self.io_manager_key,
        )
        sources = [spec for spec in models.sources if spec.key.to_user_string() not in self.defined_elsewhere]
        own = dg.Definitions(assets=[*sources, *models.assets])
        rest = replace(self, exclude=f"{self.exclude} {models.exclude}".strip())
        if not dagster_dbt.build_dbt_asset_specs(
            manifest=models.manifest,
            dagster_dbt_translator=self.translator,
            select=rest.select,
            exclude=rest.exclude,
            project=project,
        ):
            return own
        return dg.Definitions.merge(
            own, super(DbtProjectComponent, rest).build_defs_from_state(context, state_path)
        )

    def _variables(self) -> dict[str, Any]:
        arguments: list[Any] = []
        for each in self.cli_args:
            if isinstance(each, dict):
                arguments += (part for pair in each.items() for part in pair)
            else:
                arguments += each.split("=", 1) if each.startswith("--") else [each]
        if choices := [
            each for each in ("-t", "--target", "--profile", "--profiles-dir") if each in arguments
        ]:
            raise DefinitionError(
                f"cli_args has {choices}, which would apply only to the models that dbt runs. Give target, "
                "profile or profiles_dir under project."
            )
        given = arguments[arguments.index("--vars") + 1] if "--vars" in arguments[:-1] else {}
        variables = dict(yaml.safe_load(given) if isinstance(given, str) else given)
        if templated := [name for name, value in variables.items() if "{{" in str(value)]:
            raise DefinitionError(
                f"cli_args has templates in the variables {templated}, which differ between runs. Define "
                "them in dbt_project.yml, or give constants."
            )
        return variables
