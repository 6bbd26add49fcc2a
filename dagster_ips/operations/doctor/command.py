"""Check that the catalogs, the storage and Spark support what the assets need."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial

from dagster_ips.batch.capture.reading import TableReader
from dagster_ips.batch.decide.decision import Mode
from dagster_ips.batch.definition import Definition, SourceDefinition
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.state import state_tables
from dagster_ips.engine.strategies.auto import Auto
from dagster_ips.errors import IPSError
from dagster_ips.iceberg.capture import capture_snapshot
from dagster_ips.iceberg.manifests import Manifests
from dagster_ips.operations.doctor.report import CheckWarning, Diagnosis, Report
from dagster_ips.operations.doctor.scratch import OWNER, Scratch, check_clock_skew
from dagster_ips.operations.project import Defs, Key, Project
from dagster_ips.spark import sql
from dagster_ips.spark.config.settings import ICEBERG_VERSION, runtime_package
from dagster_ips.spark.session import is_connect

_OTHER_CATALOG = "Put the targets in another catalog, and pass this catalog as Source(catalog=...)."
_SYNC_CLOCKS = "Synchronize the clocks: Java refuses a table whose timestamps go back by over a minute."


def doctor(defs: Defs, asset_key: Key | None = None) -> tuple[Diagnosis, ...]:
    """Check that the catalogs, the storage and Spark support what the assets need.

    This starts Spark, reads a row of each source, and writes only to scratch tables, which it removes.

    Args:
        defs: The definitions, or a list of several code locations'.
        asset_key: Such as `"analytics/playback_daily"`. By default every incremental asset.

    Returns:
        A diagnosis for each check. A check that depends on a failed one is left out.

    Raises:
        IPSError: If no incremental asset has the key, or an IO manager cannot be set up.

    Example:
        ```python
        from my_project import defs

        import dagster_ips as ips

        for found in ips.doctor(defs):
            print(found.check, found.result, found.remedy)
        ```
    """
    with Project(defs) as project:
        served: dict[int, tuple[Environment, list[Definition]]] = {}
        for asset in project.select(asset_key):
            env = project.environment(asset)
            served.setdefault(id(env), (env, []))[1].append(asset.definition)
        return tuple(found for env, assets in served.values() for found in _examine(env, assets))


def _examine(env: Environment, assets: Sequence[Definition]) -> list[Diagnosis]:
    report, targets = Report(env), {asset.table for asset in assets}
    if not report.attempt(
        "catalog",
        partial(_connect, env, assets),
        "Correct the properties of IcebergCatalog, or start the catalog.",
    ):
        return report.diagnoses
    lookups = {each.full_name: each for asset in assets for each in asset.lookups.values()}
    sources = {each.full_name: each for asset in assets for each in asset.sources.values()}
    report.attempt(
        "Java and Spark",
        partial(_java_and_spark, env),
        "Check that the files in IcebergCatalog(jars=...) exist, and use Java 17 or 21 with Spark 3.5 to "
        "4.1. Spark Connect needs Spark 4.",
    )
    if report.diagnoses[-1].result == "failed":
        return report.diagnoses
    report.attempt(
        "Iceberg's jar",
        partial(_iceberg_jar, env),
        f"Leave out IcebergCatalog(jars=...), or give Spark the runtime of Iceberg {ICEBERG_VERSION}.",
    )
    for name, source in (lookups | sources).items():
        report.attempt(
            f"read {name}",
            partial(_read, env, source, is_source=name in sources, is_target=name in targets),
            "Check the table's name, that its files exist, and the right to load it and to read them.",
        )
    for asset in (asset for asset in assets if env.lake.find(asset.table)):
        report.attempt(
            f"continue {asset.table}", partial(_next_batch, env, asset), "Run `dagster-ips plan` for details."
        )
    _examine_namespaces(report, assets)
    return report.diagnoses


def _connect(env: Environment, assets: Sequence[Definition]) -> str:
    """Connect and load the tables, whose locations determine the jars that Spark needs."""
    for asset in assets:
        env.lake.find(asset.table)
        for source in asset.tables_read.values():
            env.lake_for(source).find(source.table)
    return f"PyIceberg reaches {', '.join(env.catalogs.lakes)}"


def _java_and_spark(env: Environment) -> str:
    spark = env.sessions.get(env.lake.name)
    (java,) = spark.sql("SELECT java_method('java.lang.System', 'getProperty', 'java.version')").collect()[0]
    found = f"Java {java}, Spark {'Connect ' if is_connect(spark) else ''}{spark.version}"
    if is_connect(spark) and spark.version.startswith("3."):
        raise IPSError(f"{found} cannot checkpoint rows, which most batches do.")
    try:
        runtime_package(spark.version)
    except IPSError:
        raise CheckWarning(f"{found}: the library is not tested with this Spark.") from None
    return found


def _iceberg_jar(env: Environment) -> str:
    spark = env.sessions.get(env.lake.name)
    (version,) = spark.sql(f"SELECT {sql.quote(env.lake.name)}.system.iceberg_version()").collect()[0]
    if version != ICEBERG_VERSION:
        raise CheckWarning(f"Spark has Iceberg {version}, and the library is tested with {ICEBERG_VERSION}.")
    return f"Iceberg {version}"


def _read(env: Environment, source: SourceDefinition, *, is_source: bool, is_target: bool) -> str:
    if is_target and source.catalog is None and env.lake.find(source.table) is None:
        return "not built yet; its asset will create it"
    table = env.load(source)
    if (head := table.branch_head(source.branch)) is None:
        return "it has no rows yet"
    with TableReader(env, OWNER, table.name) as reader:
        if is_source:
            table.require_unencrypted()
            files = env.lake_of(table).with_retries(
                table.name, lambda: capture_snapshot(Manifests(table), head)
            )
            private = reader.private_table(files, "source")
        else:
            private = None
        rows = reader.snapshot(private, private.main) if private else reader.snapshot(table, head)
        rows.limit(1).collect()
    if (ahead := table.metadata["last-updated-ms"] / 1000 - time.time()) > 0:
        try:
            check_clock_skew(ahead, "The clock of its last writer")
        except IPSError as error:
            raise CheckWarning(f"{error} {_SYNC_CLOCKS}") from None
    return "PyIceberg and Spark read it" if is_source else "Spark reads it"


def _next_batch(env: Environment, asset: Definition) -> str:
    plan = state_tables.foreseen(env, env.plan(asset))
    if plan.mode is Mode.REFUSED:
        raise IPSError(plan.explanation)
    return f"the next run is {plan.mode.value}"


def _examine_namespaces(report: Report, assets: Sequence[Definition]) -> None:
    env = report.env
    needed = {asset.table.rpartition(".")[0]: True for asset in assets}
    outputs = [asset for asset in assets if asset.output]
    for asset in outputs:
        if asset.output and asset.output.quarantine_table:
            needed[asset.output.quarantine_table.rpartition(".")[0]] = True
    has_state = any(asset.strategy.state_role or asset.output.row_audits for asset in assets if asset.output)
    if has_state or any(isinstance(asset.strategy, Auto) for asset in outputs):
        needed[state_tables.namespace(env.icdc_namespace)] = has_state
    is_examined = False
    for namespace, is_needed in needed.items():
        scratch = Scratch(env, namespace)
        try:
            remedy = f"Grant the right to create {namespace} and tables in it, and to write their files."
            if not is_needed:
                remedy += " Only queries that keep state tables need this."
            is_created = report.attempt(f"write in {namespace}", scratch.create, remedy, is_needed=is_needed)
            if is_created and not is_examined:
                is_examined = True
                _examine_commits(report, scratch, assets)
        finally:
            if scratch.needs_cleanup:
                remedy = f"Drop {scratch.name} yourself, if it is left."
                report.attempt(f"clean up in {namespace}", scratch.remove, remedy, is_needed=False)


def _examine_commits(report: Report, scratch: Scratch, assets: Sequence[Definition]) -> None:
    remedy = "Start Spark with catalog.spark_config(), and give both the same storage credentials."
    if not report.attempt("one catalog", scratch.is_seen_by_both, remedy):
        return
    report.attempt("clocks", scratch.clocks, _SYNC_CLOCKS)
    report.attempt(
        "branches",
        scratch.branch,
        f"Allow branches. If the catalog does not support them: {_OTHER_CATALOG}",
        is_needed=any(asset.output for asset in assets),
    )
    report.attempt(
        "tags",
        scratch.tag,
        "Set Source(pin=False), and keep the sources' snapshots for longer than any asset's lag.",
        is_needed=False,
    )
    report.attempt("conditional commit", scratch.conditional_commit, _OTHER_CATALOG)
    report.attempt(
        "shared ICDC table",
        scratch.shared_icdc_table,
        "Only Changes.table, a Consumer and Spark Connect need one. Runs on DataFrames do not.",
        is_needed=is_connect(report.env.sessions.get(scratch.name)) or not all(a.output for a in assets),
    )
