"""Play a history on real Iceberg tables."""

import uuid
from functools import cached_property

from dagster_ips.iceberg.lake import Lake
from tests.random_queries import oracle
from tests.random_queries.histories import Compact, Insert, RollBack
from tests.random_queries.values import as_spark_sees


class Sources:
    """The tables of one history, in a namespace of their own."""

    def __init__(self, spark, catalog, tables):
        self.spark, self.catalog, self.namespace = spark, catalog, f"r{uuid.uuid4().hex[:10]}"
        self._lake = Lake(catalog.name, catalog.load)
        self._lake.catalog.create_namespace_if_not_exists(self.namespace)
        self._heads = {name: [] for name in tables}
        for name, table in tables.items():
            self._create(name, table)

    def close(self):
        self._lake.close()

    def name(self, table):
        return f"{self.namespace}.{table}"

    def full_name(self, table):
        return f"{self.catalog.name}.{self.name(table)}"

    def frame(self, table):
        return self.spark.table(self.full_name(table))

    @cached_property
    def copies(self):
        """Each table's rows in Spark's memory, where Iceberg cannot judge a filter or an aggregate."""
        return {name: self.frame(name).coalesce(1).localCheckpoint() for name in self._heads}

    @cached_property
    def shuffled_copies(self):
        return list(oracle.shuffled(self.copies))

    def play(self, batch):
        for step in batch:
            self._apply(step)
        for name, heads in self._heads.items():
            heads.append(self._lake.load(self.name(name)).head)
        vars(self).pop("shuffled_copies", None)
        vars(self).pop("copies", None)

    def create_from(self, name, rows, partition_by, properties):
        rows.createOrReplaceTempView("written")
        has_variant = "variant" in rows.schema.simpleString()
        layout = _layout(", ".join(partition_by), {"format-version": 3} if has_variant else properties)
        self.spark.sql(f"CREATE TABLE {self.full_name(name)} {layout} AS SELECT * FROM written")

    def _create(self, name, table):
        # Spark's SQL has no word for two of Iceberg's types.
        plain = {column: kind for column, kind in table.columns.items() if as_spark_sees(kind) == kind}
        columns = ", ".join(f"{column} {kind}" for column, kind in plain.items())
        layout = _layout(table.partition_by, table.properties)
        self.spark.sql(f"CREATE TABLE {self.full_name(name)} ({columns}) {layout}")
        if others := [column for column in table.columns if column not in plain]:
            iceberg = self.spark._jvm.org.apache.iceberg
            java = iceberg.spark.Spark3Util.loadIcebergTable(self.spark._jsparkSession, self.full_name(name))
            update = java.updateSchema()
            for column in others:
                update.addColumn(column, iceberg.types.Types.fromPrimitiveString(table.columns[column]))
            update.commit()

    def _apply(self, step):
        table = self.full_name(step.table)
        if isinstance(step, Insert):
            values = ", ".join(f"({', '.join(row.values())})" for row in step.rows)
            self.spark.sql(f"INSERT INTO {table} ({', '.join(step.rows[0])}) VALUES {values}")
        elif isinstance(step, Compact):
            self._call("rewrite_data_files", step.table, "options => map('rewrite-all', 'true')")
        elif isinstance(step, RollBack):
            if heads := [head for head in self._heads[step.table][-1 - step.batches :] if head]:
                self._call("set_current_snapshot", step.table, f"snapshot_id => {heads[0]}")
        else:
            self.spark.sql(step.sql.replace("@", table, 1))

    def _call(self, procedure, table, argument):
        self.spark.sql(
            f"CALL {self.catalog.name}.system.{procedure}(table => '{self.name(table)}', {argument})"
        )


def _layout(partition_by, properties):
    partitioned = f"PARTITIONED BY ({partition_by})" if partition_by else ""
    pairs = ", ".join(f"'{key}'='{value}'" for key, value in {"format-version": 2, **properties}.items())
    return f"USING iceberg {partitioned} TBLPROPERTIES ({pairs})"
