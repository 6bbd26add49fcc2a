"""Small Java classes for what py4j cannot do, or would take a call for each column or node to do.

They run on the driver. Janino, which Spark ships, compiles each on first use, so no JDK is needed.
"""

from __future__ import annotations

from functools import lru_cache
from importlib.resources import files
from typing import Any

from pyspark import SparkContext
from pyspark.sql import DataFrame, SparkSession


def compiled(name: str) -> Any:
    """An instance of the class in this package's file `<name>.java`, in the running JVM."""
    return _instance(SparkContext._gateway, name)


def as_frame(spark: SparkSession, plan: Any) -> DataFrame:
    """A logical plan in the JVM as a DataFrame."""
    return DataFrame(_dataset_of(spark)(spark._jsparkSession, plan), spark)


def classic_class(spark: SparkSession, name: str) -> Any:
    """`Dataset` or `SparkSession` in the JVM. Spark 4 moved their implementations to another package."""
    package = "org.apache.spark.sql" if spark.version.startswith("3.") else "org.apache.spark.sql.classic"
    return getattr(spark._jvm, f"{package}.{name}")


@lru_cache(maxsize=2)
def _dataset_of(spark: SparkSession) -> Any:
    return classic_class(spark, "Dataset").ofRows


@lru_cache(maxsize=16)
def _instance(gateway: Any, name: str) -> Any:
    compiler = getattr(gateway.jvm, "org.codehaus.janino.SimpleCompiler")()
    compiler.setParentClassLoader(compiler.getClass().getClassLoader())
    compiler.cook((files(__name__) / f"{name}.java").read_text())
    return compiler.getClassLoader().loadClass(name).newInstance()
