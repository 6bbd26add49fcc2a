"""The settings of a Spark session that can change the values which a query gives."""

from __future__ import annotations

import re

from pyspark.sql import SparkSession

from dagster_ips.iceberg.schema import digest
from dagster_ips.spark.overrides import SETTINGS_LOCK
from dagster_ips.spark.session import is_connect

VERSION = "spark.version"
"""Recorded in place of the settings' defaults, which change between Spark's minor versions."""

# From SQLConf of Spark 3.5 to 4.1: the settings that affect an expression, a UDF's type conversion or an
# optimizer rule's result. Settings of the parser and the analyzer are listed too: their effect shows in the
# logical plan, but Spark Connect hides that. The time zone is recorded with the asset's definition.
_PATTERNS = (
    r"(\w+\.)*legacy\..*",
    r"optimizer\.(\w*Legacy.*|excludedRules)",
    r"ansi\..*",
    r"binaryOutputStyle|caseSensitive|charAsVarchar|chunkBase64String\..*|columnNameOfCorruptRecord",
    r"csv\.parser\.columnPruning\..*|decimalOperations\..*|function\..*|icu\..*|mapKeyDedupPolicy",
    r"json\.enable(ExactStringParsing|PartialResults)|jsonGenerator\..*|variant\.allowDuplicateKeys",
    r"groupBy(Aliases|Ordinal)|orderByOrdinal|lateralColumnAlias\..*|retainGroupColumns",
    r"parser\.(escapedStringLiterals|quotedRegexColumnNames)|variable\.substitute",
    r"preserveCharVarcharTypeInfo|readSideCharPadding|storeAssignmentPolicy|timestampType",
    r"execution\.pandas\.(convertToArrowArraySafely|inferPandasDictAsMap|structHandlingMode)",
    r"execution\.pythonUDT?F\.(arrow\.enabled|pandas\..*)|execution\.pyspark\.binaryAsBytes",
    r"pyspark\.inferNestedDictAsStruct\..*",
)
_CHANGES_VALUES = re.compile(rf"spark\.sql\.({'|'.join(_PATTERNS)})")


def can_change_values(setting: str) -> bool:
    return _CHANGES_VALUES.fullmatch(setting) is not None


def value_settings(spark: SparkSession) -> dict[str, str]:
    """Spark's minor version, and a digest of each such setting that the session sets."""
    with SETTINGS_LOCK:
        given = {name: str(spark.conf.get(name)) for name in _setting_names(spark) if can_change_values(name)}
    found = {name: digest(value.lower())[:8] for name, value in given.items()}
    return {VERSION: minor_version(spark.version), **found}


def _setting_names(spark: SparkSession) -> list[str]:
    """The names of the settings that the session sets. Asking the JVM is far quicker than running `SET`."""
    if is_connect(spark):
        return [row[0] for row in spark.sql("SET").collect()]
    return str(spark._jsparkSession.conf().getAll().keys().mkString("\n")).split("\n")


def minor_version(text: str) -> str:
    """The major and minor part of the first version in the text: `4.1` for `Spark 4.1.2`."""
    found = re.search(r"\d+\.\d+", text)
    return found[0] if found else ""
