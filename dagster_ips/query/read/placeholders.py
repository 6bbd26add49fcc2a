"""Call the function on tables that have a schema and no rows, so that its plan cannot depend on the data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from pyspark.sql import DataFrame, types as T

from dagster_ips.jvm.catalyst import Catalyst, Java, items


class Placeholders:
    """One DataFrame for each table. The optimizer cannot tell that they are empty, and any action fails."""

    def __init__(self, catalyst: Catalyst, schemas: Mapping[str, T.StructType]) -> None:
        self.catalyst = catalyst
        context, any_type = (
            catalyst.session.sparkContext(),
            catalyst.java_class("scala.reflect.ClassTag").Any(),
        )
        # Spark lists a union's partitions in order, on the driver. The first RDD caches its list, which
        # shows afterwards that a job was tried. The second raises, as it has no slices.
        self._witness = context.emptyRDD(any_type)
        parts = catalyst.seq([self._witness, context.parallelize(catalyst.nil, 0, any_type)])
        self.frames: dict[str, DataFrame] = {}
        self._names: dict[int, str] = {}
        for name, schema in schemas.items():
            rdd = catalyst.java_class("org.apache.spark.rdd.UnionRDD")(context, parts, any_type)
            frame = catalyst.session.internalCreateDataFrame(rdd, catalyst.java_type(schema), False)
            self.frames[name], self._names[rdd.id()] = DataFrame(frame, catalyst.spark), name

    @contextmanager
    def leaving_no_view(self) -> Iterator[None]:
        """Drop the function's temporary views of placeholders, or its next `createTempView` would fail."""
        views = self.catalyst.session.sessionState().catalog()
        before = set(items(views.getTempViewNames()))
        try:
            yield
        finally:
            for name in set(items(views.getTempViewNames())) - before:
                view = views.getTempView(name)  # Another thread may have dropped its own view meanwhile.
                leaves = items(view.get().collectLeaves()) if view.isDefined() else []
                if any(leaf.nodeName() == "LogicalRDD" and self.name_of(leaf.rdd()) for leaf in leaves):
                    views.dropTempView(name)

    def name_of(self, rdd: Java) -> str | None:
        return self._names.get(rdd.id())

    @property
    def were_run(self) -> bool:
        """Whether the function ran an action on a placeholder, even if it caught the error."""
        rdd_class = self._witness.getClass().getSuperclass()
        cached = rdd_class.getDeclaredField("partitions_")
        cached.setAccessible(True)
        return cached.get(self._witness) is not None
