"""A Spark session without the fixed costs that outweigh a query over a few rows.

None of these shortcuts changes a plan, a result or a file. The integration tests run without them.
"""

import os
import subprocess
from functools import cache
from pathlib import Path

import pyspark
from py4j.java_gateway import JavaPackage, JVMView

from tests.lake import QUICK_JVM, start_spark

# Only a run of an hour or so repays the optimizing compiler.
_OPTIMIZING_JVM = "-XX:+UseSerialGC -XX:ReservedCodeCacheSize=512m"
_JVM_OPTIONS = [
    # A heap and a metaspace that start small each grow by a series of full collections.
    "-Xms2g -Xmn700m -XX:MetaspaceSize=512m",
    # Spark records a stack trace for each plan and each RDD.
    "-XX:MaxJavaStackTraceDepth=24",
    # Verifying Spark's 20,000 classes takes seconds at each start.
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote",
]
_SETTINGS = {
    "spark.hadoop.fs.file.impl": "NoChmodFileSystem",
    "spark.broadcast.blockSize": "64k",
    "spark.broadcast.checksum": "false",
    "spark.shuffle.checksum.enabled": "false",
}


def start_quick_spark(catalog, folder, *, is_long=False, **settings):
    """Start the process's session. `folder` receives the compiled classes, and must outlast the session."""
    _compile_java(folder)
    launch = {
        "spark.driver.extraJavaOptions": " ".join([_OPTIMIZING_JVM if is_long else QUICK_JVM, *_JVM_OPTIONS]),
        "spark.driver.extraClassPath": str(folder),
    }
    spark = start_spark(catalog, **{**_SETTINGS, **launch, **settings})
    context = spark.sparkContext._jsc
    # Iceberg serializes Hadoop's thousand default settings for each scan, and needs none of them.
    context.hadoopConfiguration().clear()
    # These listeners collect the data for Spark's UI, which is off.
    for listener in context.sc().listenerBus().listeners():
        if listener.getClass().getSimpleName().endswith("AppStatusListener"):
            context.sc().removeSparkListener(listener)
    # PySpark looks up a class for each call, and each part of a package's name costs a search of every jar.
    JVMView.__getattr__ = cache(JVMView.__getattr__)
    JavaPackage.__getattr__ = cache(JavaPackage.__getattr__)
    return spark


def _compile_java(folder):
    """Compile this package's Java files with Janino, which comes with Spark, so that no JDK is needed."""
    jars = Path(pyspark.__file__).with_name("jars")
    java = Path(os.environ["JAVA_HOME"], "bin", "java") if os.environ.get("JAVA_HOME") else "java"
    compiler = [java, "-cp", jars / "*", "org.codehaus.commons.compiler.samples.CompilerDemo"]
    class_path = os.pathsep.join(map(str, jars.glob("*.jar")))
    sources = Path(__file__).parent.glob("*.java")
    subprocess.run([*compiler, "-classpath", class_path, "-d", folder, *sources], check=True)
