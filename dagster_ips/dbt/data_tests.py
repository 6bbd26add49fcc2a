"""dbt's data tests as audits of a staged batch, or as asset checks of the published tables."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import dagster as dg
from dagster_dbt import DbtCliResource
from pyspark.sql import DataFrame

from dagster_ips.assets.checks import check_result
from dagster_ips.assets.sql.functions import run_sql
from dagster_ips.assets.sql.text import SqlText
from dagster_ips.assets.whole_table import read_whole
from dagster_ips.dbt.compilation import Node
from dagster_ips.dbt.project import CompiledProject
from dagster_ips.dbt.query import ModelQuery
from dagster_ips.errors import IPSError, MissingTableError
from dagster_ips.iceberg.schema import digest
from dagster_ips.spark.audits import Audit, run_audit

_ANY_ROW = ("count(*)", "!=0")
# These tests judge each row by itself, so only the batch's rows need testing.
_ROW_BY_ROW = {"macro.dbt.test_not_null", "macro.dbt.test_accepted_values"}


@dataclass(frozen=True)
class DataTest:
    node: Node
    name: str
    """The check's name."""

    def audits(self, table: str, query: ModelQuery) -> list[Audit]:
        """The audits for a test that reads only `table`.

        A test with different thresholds for a warning and an error gives two audits.
        """
        (view,) = query.relations
        is_row_by_row = not _ROW_BY_ROW.isdisjoint(self.node["depends_on"]["macros"])

        def audit(name: str, text: SqlText, is_error: bool, is_any_row: bool) -> Audit:
            def violations(rows: DataFrame) -> DataFrame:
                return run_sql(table, text, {view: rows})

            violations.__doc__ = self._description
            # Rows that only cause a warning are published, so later runs must test the whole table.
            is_for_batch = is_row_by_row and is_any_row and is_error
            return Audit(
                name, violations=violations, blocking=is_error, scope="batch" if is_for_batch else "table"
            )

        names = (self.name, f"{self.name}_warning")
        return [audit(name, *level) for name, level in zip(names, self._levels(query), strict=False)]

    def check_in_spark(
        self,
        key: dg.AssetKey,
        deps: Sequence[dg.AssetKey],
        query: ModelQuery,
        settings: Mapping[str, str],
        io_manager_key: str,
    ) -> dg.AssetChecksDefinition:
        """An asset check for a test that reads several tables. An audit sees only one staged table."""

        def evaluate(context: dg.AssetCheckExecutionContext) -> dg.AssetCheckResult:
            manager = getattr(context.resources, io_manager_key)
            with (
                manager.environment(context.log, context.run.run_id) as env,
                env.translating_errors(self.name),
                env.sessions.using(settings),
            ):
                try:
                    tables = {view: read_whole(env, table) for view, table in query.relations.items()}
                except MissingTableError as error:  # A first run may be building the other table.
                    return _result(passed=False, is_error=False, description=str(error))
                for text, is_error, _ in self._levels(query):
                    audit = Audit(self.name, violations=lambda rows: rows, blocking=is_error)
                    if (result := run_audit(audit, run_sql(self.name, text, tables))).violations:
                        break
            return check_result(context.instance, key, result, None)

        return self._check(key, deps, evaluate, {io_manager_key})

    def check_in_dbt(
        self, key: dg.AssetKey, deps: Sequence[dg.AssetKey], project: CompiledProject
    ) -> dg.AssetChecksDefinition:
        """An asset check that runs `dbt test`, for a test whose SQL must be compiled for each run."""

        def evaluate(context: dg.AssetCheckExecutionContext) -> dg.AssetCheckResult:
            name = re.sub(r"\W", "?", self.node["name"])  # A selection gives spaces and commas a meaning.
            arguments = ["test", "--select", f"fqn:*.{name},resource_type:test", *project.variables]
            invocation = (
                DbtCliResource(project_dir=project.project).cli(arguments, raise_on_error=False).wait()
            )
            has_results = (invocation.target_path / "run_results.json").exists()
            for result in invocation.get_artifact("run_results.json")["results"] if has_results else ():
                if result["unique_id"] == self.node["unique_id"]:
                    status = result["status"]
                    return _result(
                        passed=status == "pass", is_error=status != "warn", description=result["message"]
                    )
            raise IPSError(f"{self.name}: dbt did not run the test. {invocation.get_error() or ''}")

        return self._check(key, deps, evaluate, set())

    def _check(
        self,
        key: dg.AssetKey,
        deps: Sequence[dg.AssetKey],
        evaluate: Callable[..., dg.AssetCheckResult],
        resource_keys: set[str],
    ) -> dg.AssetChecksDefinition:
        # Not blocking: another table of the test may be downstream of the asset, which would be a cycle.
        return dg.asset_check(
            asset=key,
            name=self.name,
            description=self._description,
            additional_deps=sorted(set(deps) - {key}),
            required_resource_keys=resource_keys,
        )(evaluate)

    @property
    def _description(self) -> str:
        return self.node.get("description") or f"The dbt test `{self.node['name']}` must pass."

    def _levels(self, query: ModelQuery) -> list[tuple[SqlText, bool, bool]]:
        """For each severity: SQL that has rows if the test reaches it, whether it is an error, and whether
        one failing row is enough.
        """
        config = self.node["config"]
        failing = (
            query.sql
            if config.get("limit") is None
            else f"SELECT * FROM ({query.sql}) LIMIT {config['limit']}"
        )
        conditions = [(config["error_if"], True)] if config["severity"].lower() == "error" else []
        if not conditions or _compact(config["error_if"]) not in (_ANY_ROW[1], _compact(config["warn_if"])):
            conditions.append((config["warn_if"], False))
        levels = []
        for condition, is_error in conditions:
            is_any_row = (_compact(config["fail_calc"]), _compact(condition)) == _ANY_ROW
            counted = f"SELECT {config['fail_calc']} AS failures FROM ({failing}) dbt_internal_test"
            text = failing if is_any_row else f"SELECT * FROM ({counted}) WHERE failures {condition}"
            levels.append((SqlText.parse(text, f"the dbt test {self.node['name']}"), is_error, is_any_row))
        return levels


def named_tests(nodes: Sequence[Node]) -> list[DataTest]:
    """The tests of one asset, under distinct names that Dagster accepts."""
    tests = [DataTest(node, re.sub(r"\W", "_", node["name"], flags=re.ASCII)) for node in nodes]
    names = [test.name for test in tests]
    return [
        replace(test, name=f"{test.name}_{digest(test.node['unique_id'])[:6]}")
        if names.count(test.name) > 1
        else test
        for test in tests
    ]


def _compact(text: str) -> str:
    return "".join(text.lower().split())


def _result(*, passed: bool, is_error: bool, description: str | None) -> dg.AssetCheckResult:
    severity = dg.AssetCheckSeverity.ERROR if is_error else dg.AssetCheckSeverity.WARN
    return dg.AssetCheckResult(passed=passed, severity=severity, description=description)
