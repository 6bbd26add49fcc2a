"""Build the settings that give a Spark session an Iceberg catalog, with its extensions and jars."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from dagster_ips.errors import IPSError
from dagster_ips.spark.config.catalog_properties import translate
from dagster_ips.spark.config.storage_properties import clouds_in_use, is_true

ICEBERG_VERSION = "1.12.0"
EXTENSIONS = "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions"
IVY_SETTINGS = Path(__file__).with_name("ivysettings.xml")
LISTS = ("spark.jars", "spark.jars.packages", "spark.sql.extensions")

# Spark's default redaction pattern, extended by the other names of a catalog's secret properties.
SECRET_NAMES = (
    r"(?i)secret|password|token|access[._-]?key|credential|account[._-]key|connection-string"
    r"|authorization|api[._-]?key|sse\.key|cryption-key"
)

_SCALA_VERSIONS = {"3.5": "2.12", "4.0": "2.13", "4.1": "2.13"}
_PACKAGES = {
    "aws": f"org.apache.iceberg:iceberg-aws-bundle:{ICEBERG_VERSION}",
    "azure": f"org.apache.iceberg:iceberg-azure-bundle:{ICEBERG_VERSION}",
    "gcp": f"org.apache.iceberg:iceberg-gcp-bundle:{ICEBERG_VERSION}",
    "postgresql": "org.postgresql:postgresql:42.7.15",
    "sqlite": "org.xerial:sqlite-jdbc:3.54.1.0",
}


def runtime_package(spark_version: str) -> str:
    """The Maven coordinates of Iceberg's runtime for a version of Spark."""
    minor = ".".join(spark_version.split(".")[:2])
    if minor not in _SCALA_VERSIONS:
        raise IPSError(
            f"Spark {spark_version} is not supported: Iceberg {ICEBERG_VERSION} has a runtime for Spark "
            f"{', '.join(_SCALA_VERSIONS)}. Install one with `pip install 'pyspark>=3.5,<4.2'`, "
            "or bring an Iceberg runtime built for this Spark with IcebergCatalog(jars=[...])."
        )
    return f"org.apache.iceberg:iceberg-spark-runtime-{minor}_{_SCALA_VERSIONS[minor]}:{ICEBERG_VERSION}"


def spark_settings(
    name: str,
    properties: Mapping[str, str],
    *,
    spark_version: str,
    overrides: Mapping[str, str],
    pyiceberg_only: Collection[str] = (),
    jars: Sequence[str] | None = None,
) -> dict[str, str]:
    """Spark's settings for the catalog that PyIceberg loads from `properties`.

    An override that starts with `spark.` is a whole Spark setting; any other is a property of the catalog.
    """
    session_overrides = {key: value for key, value in overrides.items() if key.startswith("spark.")}
    shared = {key: value for key, value in properties.items() if key not in pyiceberg_only}
    catalog = translate(name, shared, {k: v for k, v in overrides.items() if k not in session_overrides})
    prefix = f"spark.sql.catalog.{name}"
    settings = {
        "spark.sql.extensions": EXTENSIONS,
        "spark.redaction.regex": SECRET_NAMES,
        # A batch generates about 50 classes. With Spark's 100, a few assets would evict each other's.
        "spark.sql.codegen.cache.maxEntries": "1000",
        prefix: "org.apache.iceberg.spark.SparkCatalog",
        # The cache renews on each access, so a busy table would never show other writers' commits.
        f"{prefix}.cache-enabled": "false",
        **{f"{prefix}.{key}": value for key, value in catalog.properties.items()},
    }
    if jars is None:
        packages = [runtime_package(spark_version), *(_PACKAGES[need] for need in sorted(catalog.libraries))]
        settings["spark.jars.packages"] = ",".join(packages)
        settings["spark.jars.ivySettings"] = str(IVY_SETTINGS)
    elif jars:
        settings["spark.jars"] = ",".join(jars)
    if jars is not None:
        # The user's own jars may be of an older Iceberg: before 1.11 for a signer, and 1.8 for SigV4.
        older: dict[str, str] = {
            key: shared[key] for key in ("s3.signer.uri", "s3.signer.endpoint") if key in shared
        }
        if is_true(shared.get("rest.sigv4-enabled", "")):
            older["rest.sigv4-enabled"] = "true"
        settings = {f"{prefix}.{key}": value for key, value in older.items()} | settings
    for key, value in session_overrides.items():
        settings[key] = join_lists(settings[key], value) if key in LISTS and key in settings else value
    return settings


def join_lists(first: str, second: str) -> str:
    """Join two comma-separated lists, without duplicates."""
    return ",".join(dict.fromkeys(f"{first},{second}".split(",")))


def without_unused_bundles(
    name: str, settings: Mapping[str, str], schemes_seen: Collection[str], keep: str
) -> Mapping[str, str]:
    """Remove the jars of clouds that were added as a guess, and in which no loaded table is stored.

    `keep` is the user's own `spark.jars.packages`, from which nothing is removed.
    """
    prefix = f"spark.sql.catalog.{name}."
    java = {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}
    unused = {_PACKAGES[cloud] for cloud in clouds_in_use(java) - clouds_in_use(java, schemes_seen)}
    if not unused or "spark.jars.packages" not in settings:
        return settings
    packages = [
        each for each in settings["spark.jars.packages"].split(",") if each not in unused or each in keep
    ]
    return {**settings, "spark.jars.packages": ",".join(packages)}
