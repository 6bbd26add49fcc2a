"""A namespace in a real catalog, with short words for building histories and running assets."""

import re
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlparse

import dagster as dg
from pyspark.sql import SparkSession

from dagster_ips import IPSIOManager, Source, iceberg_source, incremental_asset
from dagster_ips.iceberg import private_icdc
from dagster_ips.iceberg.lake import Lake as CatalogAccess
from dagster_ips.spark.overrides import overriding

# Tables here have a few rows, so planning and compiling cost more than running.
QUICK_JVM = (
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:ReservedCodeCacheSize=256m -XX:+UseTransparentHugePages"
)
SMALL = {
    "spark.master": "local[2]",
    "spark.driver.memory": "2g",
    "spark.driver.extraJavaOptions": QUICK_JVM,
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.shuffle.partitions": "1",
    "spark.default.parallelism": "1",
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
    "spark.sql.ui.explainMode": "simple",
    "spark.sql.ui.retainedExecutions": "5",
    "spark.ui.retainedJobs": "20",
    "spark.ui.retainedStages": "20",
    "spark.python.sql.dataFrameDebugging.enabled": "false",
    "spark.sql.artifact.isolation.enabled": "false",
    "spark.buffer.pageSize": "1m",
    "spark.broadcast.compress": "false",
    "spark.shuffle.compress": "false",
    "spark.sql.constraintPropagation.enabled": "false",
}
MERGE_ON_READ = {f"write.{operation}.mode": "merge-on-read" for operation in ("delete", "update", "merge")}
# Takes the paths that are meant for large batches and targets.
AS_IF_LARGE = dict.fromkeys(
    ("small_batch_rows", "max_literal_keys", "large_target_rows", "max_compared_rows", "max_checkpoint_rows"),
    0,
)
EAGER_UPKEEP = {"upkeep_files": 2, "upkeep_deleted_rows": 1, "upkeep_snapshots": 1}
AS_BY_SENSOR = {"ips/batch": "1", "dagster/defer_asset_events": "true"}
QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def start_spark(catalog, **settings):
    session = SparkSession.builder.config(map={**catalog.spark_config(), **SMALL, **settings}).getOrCreate()
    session.sparkContext.setLogLevel("OFF")
    return session


def session_settings(spark):
    """In one call to the JVM. Catalogs are left out, as they stay attached."""
    entries = spark._jsparkSession.conf().getAll().mkString("\0").split("\0")
    return dict(entry.split(" -> ", 1) for entry in entries if not entry.startswith("spark.sql.catalog."))


def restore_settings(spark, before):
    now = session_settings(spark)
    for key in now.keys() - before.keys():
        spark.conf.unset(key)
    for key, value in before.items() - now.items():
        spark.conf.set(key, value)


def _private_icdc_tables():
    return {f"icdc.{path.name}" for path in private_icdc.folder().glob("icdc/*")}


def ordered(rows):
    return sorted((tuple(row) for row in rows), key=repr)


class Run:
    """A Dagster run, and the metadata of its last materialization without the `dagster_ips/` prefix."""

    def __init__(self, result):
        self.result = result
        self.events = [event.materialization for event in result.get_asset_materialization_events()]

    def __getitem__(self, key):
        metadata = self.events[-1].metadata
        return (metadata.get(f"dagster_ips/{key}") or metadata[key]).value

    @property
    def modes(self):
        return [event.metadata["dagster_ips/mode"].value for event in self.events]


class Lake:
    def __init__(self, spark, catalog, namespace, instance=None):
        self.spark, self.catalog, self.namespace = spark, catalog, namespace
        self.access = CatalogAccess(catalog.name, catalog.load)
        self.access.catalog.create_namespace_if_not_exists(namespace)
        self.elsewhere = {}
        self._left_by_other_tests = _private_icdc_tables()  # The whole process shares their folder.
        self.tune()
        self.instance = instance or dg.DagsterInstance.ephemeral()

    def close(self):
        for access in (self.access, *(access for _, access in self.elsewhere.values())):
            access.close()

    def tune(self, **tuning):
        self.manager = IPSIOManager(
            catalog=self.catalog, icdc_namespace=f"{self.namespace}_icdc", tuning=tuning
        )

    def keep_in(self, catalog, *tables):
        """Have these tables of the namespace lie in another catalog."""
        for key, value in catalog.spark_config().items():
            if key.startswith("spark.sql.catalog."):
                self.spark.conf.set(key, value)
        access = CatalogAccess(catalog.name, catalog.load)
        access.catalog.create_namespace_if_not_exists(self.namespace)
        self.elsewhere |= dict.fromkeys(tables, (catalog, access))

    def access_to(self, table):
        return self.elsewhere[table][1] if table in self.elsewhere else self.access

    def full_name(self, table):
        return f"{self.access_to(table).name}.{self.name(table)}"

    def name(self, table):
        return f"{self.namespace}.{table}"

    def sql(self, statement):
        """Run SQL in which `@plays` stands for this namespace's table."""
        return self.spark.sql(re.sub(r"@(\w+)", lambda found: self.full_name(found[1]), statement))

    def call(self, procedure, table, *arguments):
        given = ", ".join([f"table => '{self.name(table)}'", *arguments])
        return self.spark.sql(f"CALL {self.access_to(table).name}.system.{procedure}({given})").collect()

    def create(self, table, columns, partition_by=None, properties=None):
        partitioned = f"PARTITIONED BY ({partition_by})" if partition_by else ""
        pairs = ", ".join(f"'{k}'='{v}'" for k, v in {"format-version": 2, **(properties or {})}.items())
        self.sql(f"CREATE TABLE @{table} ({columns}) USING iceberg {partitioned} TBLPROPERTIES ({pairs})")

    def insert(self, table, values):
        self.sql(f"INSERT INTO @{table} VALUES {values}")

    def compact(self, table):
        self.call("rewrite_data_files", table, "options => map('rewrite-all', 'true')")

    def expire(self, table):
        self.call("expire_snapshots", table, "older_than => TIMESTAMP '2999-01-01'", "retain_last => 1")

    def rollback(self, table, snapshot):
        self.call("set_current_snapshot", table, f"snapshot_id => {snapshot}")

    def state(self, table):
        return self.access_to(table).load(self.name(table))

    def head(self, table):
        return self.state(table).head

    def pyiceberg(self, table):
        return self.access_to(table).catalog.load_table(self.name(table))

    def frame(self, table):
        return self.sql(f"SELECT * FROM @{table}")

    def rows(self, table):
        return ordered(self.frame(table).collect())

    def query(self, statement):
        return ordered(self.sql(statement).collect())

    def icdc_tables(self):
        private = _private_icdc_tables() - self._left_by_other_tests
        return [*self.access.tables(self.manager.icdc_namespace), *private]

    def data_files(self, table, where="true"):
        found = self.sql(f"SELECT DISTINCT _file FROM @{table} WHERE {where}").collect()
        return [Path(urlparse(row[0]).path) for row in found]

    @contextmanager
    def without(self, files):
        """Take files away, so that a run which reads one fails."""
        assert files
        for file in files:
            file.rename(f"{file}.away")
        try:
            yield
        finally:
            for file in files:
                Path(f"{file}.away").rename(file)

    def source(self, table, **options):
        catalog = self.elsewhere[table][0] if table in self.elsewhere else None
        return Source(iceberg_source(self.name(table)), **{"catalog": catalog, **options})

    def asset(self, table, strategy, function, sources, **options):
        """An incremental asset. A source given as a string is that table of this namespace."""
        given = {name: self.source(s) if isinstance(s, str) else s for name, s in sources.items()}
        return incremental_asset(self.name(table), sources=given, strategy=strategy, **options)(function)

    def with_upstreams(self, assets):
        """Dagster wants every input defined, so sources that are not given become outside tables."""
        defined = [asset for asset in assets if isinstance(asset, dg.AssetsDefinition)]
        known = {key for a in assets for key in (a.keys if isinstance(a, dg.AssetsDefinition) else [a.key])}
        missing = {key for asset in defined for key in asset.dependency_keys} - known
        return [*assets, *(iceberg_source(".".join(key.path)) for key in missing)]

    def defs(self, *assets):
        return dg.Definitions(self.with_upstreams(assets), resources={"ips": self.manager})

    def run(self, *assets, config=None, resources=None, **options):
        result = dg.materialize(
            self.with_upstreams(assets),
            resources={"ips": self.manager, **(resources or {})},
            instance=self.instance,
            run_config={**QUIET, **(config or {})},
            **options,
        )
        return Run(result)

    def refresh(self, *assets):
        return self.run(*assets, tags={"ips/full_refresh": "true"})

    def count_jobs(self, action):
        scheduler = self.spark.sparkContext._jsc.sc().dagScheduler()
        before = scheduler.numTotalJobs()
        action()
        return scheduler.numTotalJobs() - before

    def logs(self, run):
        return [entry.user_message for entry in self.instance.all_logs(run.result.run_id)]

    def setting(self, key, value):
        return overriding(self.spark, {key: value})
