"""Translate PyIceberg's catalog properties into those of Iceberg's Java library.

Most names are the same on both sides and pass through. This module holds the differences.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from sqlalchemy.engine import make_url
from sqlalchemy.exc import ArgumentError

from dagster_ips.errors import IPSError
from dagster_ips.spark.config.storage_properties import (
    AWS_KEYS,
    UntranslatableError,
    clouds_in_use,
    is_true,
    reject_unsupported,
    translate_storage,
)

_SQLITE_BUSY_SECONDS = "60"
_REST_TIMEOUT_MS = "60000"

# These only tune PyIceberg's own clients. They affect neither the tables that it sees nor its identity.
_CLIENT_TUNING = (
    "py-io-impl",
    "echo",
    "pool_pre_ping",
    "rest.sigv4.max-retries",
    "glue.max-retries",
    "glue.retry-mode",
    "hive.hive2-compatible",
    "lock-check-min-wait-time",
    "lock-check-max-wait-time",
    "lock-check-retries",
)

_HIVE_KERBEROS = "set spark.hadoop.hive.metastore.sasl.enabled and the metastore's principal"
_JVM_TLS = "give the JVM a trust store and a key store with spark.driver.extraJavaOptions"
_NO_COUNTERPART = {
    "py-catalog-impl": "set catalog-impl to the Java class",
    "ssl.cabundle": _JVM_TLS,
    "ssl.client.cert": _JVM_TLS,
    "ssl.client.key": _JVM_TLS,
    "ugi": "set HADOOP_USER_NAME in Spark's environment",
    "glue.profile-name": "set AWS_PROFILE in Spark's environment",
}

# libpq's connection parameters, under the JDBC driver's names.
_POSTGRES_PARAMETERS = {
    "application_name": "ApplicationName",
    "connect_timeout": "connectTimeout",
    "options": "options",
    "password": "password",
    "sslcert": "sslcert",
    "sslkey": "sslkey",
    "sslmode": "sslmode",
    "sslpassword": "sslpassword",
    "sslrootcert": "sslrootcert",
    "user": "user",
}


@dataclass(frozen=True)
class JavaCatalog:
    """A catalog's properties under their Java names, and the libraries that Spark needs for it."""

    properties: Mapping[str, str]
    libraries: frozenset[str]
    """Needed besides Iceberg's runtime: any of aws, azure, gcp, postgresql and sqlite."""


def translate(name: str, properties: Mapping[str, str], overrides: Mapping[str, str]) -> JavaCatalog:
    """Translate the catalog that PyIceberg loads from `properties`. `overrides` are Java names, and win."""
    java = {key: value for key, value in properties.items() if key not in _CLIENT_TUNING}
    try:
        reject_unsupported(java, _NO_COUNTERPART)
        if "catalog-impl" in overrides or ("type" in overrides and "uri" not in java):
            java.pop("type", None)
        else:
            _translator(name, java)(java)
        translate_storage(java)
    except UntranslatableError as error:
        raise IPSError(
            f"Catalog {name}: the property {error.key} cannot be translated for Spark. Set Spark's side "
            f"by hand with IcebergCatalog(spark_properties={{...}}, pyiceberg_only=[{error.key!r}]): "
            f"{error.remedy}."
        ) from None
    java.update(overrides)

    clouds = clouds_in_use(java)
    if clouds and "catalog-impl" not in java and java.get("type") != "glue":
        # The JDBC and Hive catalogs default to Hadoop's file systems, which ignore these properties.
        java.setdefault("io-impl", "org.apache.iceberg.io.ResolvingFileIO")
    drivers = {db for db in ("postgresql", "sqlite") if java.get("uri", "").startswith(f"jdbc:{db}:")}
    return JavaCatalog(java, frozenset(clouds | drivers))


def _translator(name: str, java: Mapping[str, str]) -> Callable[[dict[str, str]], None]:
    uri = java.get("uri", "")
    by_scheme = {"http": "rest", "thrift": "hive", "sqlite": "sql", "postgresql": "sql"}
    inferred = next(
        (catalog_type for scheme, catalog_type in by_scheme.items() if uri.startswith(scheme)), ""
    )
    catalog_type = java.get("type", inferred).lower()
    if not catalog_type or (catalog_type in by_scheme.values() and not uri):
        raise IPSError(
            f"Catalog {name}: its properties do not say where it is. Give `type` and `uri` in "
            f"IcebergCatalog(properties=...), in .pyiceberg.yaml, or as "
            f"PYICEBERG_CATALOG__{name.upper()}__URI; or use IcebergCatalog.local(path)."
        )
    translators = {"rest": _rest, "sql": _sql, "glue": _glue, "hive": _hive}
    if catalog_type not in translators:
        raise UntranslatableError("type", f"set catalog-impl to the Java class for {catalog_type} catalogs")
    return translators[catalog_type]


def _rest(java: dict[str, str]) -> None:
    java["type"] = "rest"
    # PyIceberg asks for vended credentials by default, and Java only when told to.
    if not any(key.lower() == "header.x-iceberg-access-delegation" for key in java):
        java["header.X-Iceberg-Access-Delegation"] = "vended-credentials"
    java.setdefault("rest.client.connection-timeout-ms", _REST_TIMEOUT_MS)
    java.setdefault("rest.client.socket-timeout-ms", _REST_TIMEOUT_MS)
    _rest_authentication(java)
    if "credential" in java:
        # Log in again, as PyIceberg does. Java would exchange the token, which Entra and Keycloak refuse.
        java.setdefault("token-exchange-enabled", "false")
    if is_true(java.pop("rest.sigv4-enabled", "")):
        if "rest.auth.type" in java:
            java["rest.auth.sigv4.delegate-auth-type"] = java["rest.auth.type"]
        java["rest.auth.type"] = "sigv4"
        for key in AWS_KEYS:
            if f"client.{key}" in java:
                java.setdefault(f"rest.{key}", java[f"client.{key}"])
        if "client.region" in java:
            java.setdefault("rest.signing-region", java["client.region"])


def _rest_authentication(java: dict[str, str]) -> None:
    auth = {key.removeprefix("auth."): java.pop(key) for key in list(java) if key.startswith("auth.")}
    if "session-timeout-ms" in auth:
        java["auth.session-timeout-ms"] = auth["session-timeout-ms"]
    auth_type = auth.get("type")
    if auth_type is None:
        if "token" in java or "credential" in java:
            java.setdefault("rest.auth.type", "oauth2")
        return
    if auth_type not in ("noop", "basic", "oauth2", "google"):
        raise UntranslatableError("auth.type", "set rest.auth.type to an AuthManager class, or give a token")
    java["rest.auth.type"] = "none" if auth_type == "noop" else auth_type
    for python_name, java_name in {
        "basic.username": "rest.auth.basic.username",
        "basic.password": "rest.auth.basic.password",
        "oauth2.token_url": "oauth2-server-uri",
        "oauth2.scope": "scope",
        "google.credentials_path": "gcp.auth.credentials-path",
        "google.scopes": "gcp.auth.scopes",
    }.items():
        if python_name in auth:
            java[java_name] = auth[python_name]
    if auth_type == "oauth2":
        java["credential"] = f"{auth.get('oauth2.client_id', '')}:{auth.get('oauth2.client_secret', '')}"


def _sql(java: dict[str, str]) -> None:
    remedy = "set type to jdbc and uri to a JDBC URL, and add the driver to spark.jars.packages"
    try:
        url = make_url(java["uri"])
    except (ArgumentError, ValueError):
        raise UntranslatableError("uri", remedy) from None
    query = {key: values[-1] for key, values in url.normalized_query.items()}
    java["type"] = "jdbc"
    if java.pop("schema_version", "") == "v1":
        java["jdbc.schema-version"] = "V1"
    if "init_catalog_tables" in java:
        java["jdbc.init-catalog-tables"] = str(is_true(java.pop("init_catalog_tables"))).lower()

    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        java["uri"] = f"jdbc:sqlite:{url.database}"
        seconds = float(query.get("timeout", _SQLITE_BUSY_SECONDS))
        java.setdefault("jdbc.busy_timeout", str(round(seconds * 1000)))
    elif url.get_backend_name() == "postgresql" and url.host and query.keys() <= _POSTGRES_PARAMETERS.keys():
        host = f"[{url.host}]" if ":" in url.host else url.host
        java["uri"] = f"jdbc:postgresql://{host}:{url.port or 5432}/{url.database or ''}"
        # Kept out of the URL, which Java prints in its errors.
        given = {"user": url.username, "password": url.password, **query}
        java.update({f"jdbc.{_POSTGRES_PARAMETERS[key]}": value for key, value in given.items() if value})
    else:
        raise UntranslatableError("uri", remedy)


def _glue(java: dict[str, str]) -> None:
    java["type"] = "glue"
    # Java's Glue client takes no keys from properties.
    remedy = "give Spark the keys in the AWS_* environment variables, or set client.credentials-provider"
    reject_unsupported(java, {f"{prefix}.{key}": remedy for prefix in ("glue", "client") for key in AWS_KEYS})
    # Java has one region and one role for Glue and S3. PyIceberg gives Glue neither of S3's.
    region = java.pop("glue.region", None) or java.get("client.region")
    if (java.pop("s3.region", None) or java.get("client.region", region)) != region:
        java.setdefault("s3.cross-region-access-enabled", "true")
    if region:
        java["client.region"] = region
    if not (region and "glue.id" in java):
        remedy = (
            "Spark would assume that role for Glue too, and could see another account's catalog. "
            "Alternatively, set glue.id and glue.region, so that both use the same catalog"
        )
        reject_unsupported(java, dict.fromkeys(("s3.role-arn", "client.role-arn"), remedy))


def _hive(java: dict[str, str]) -> None:
    java["type"] = "hive"
    java.pop("hive.kerberos-service-name", None)
    if is_true(java.pop("hive.kerberos-authentication", "")):
        raise UntranslatableError("hive.kerberos-authentication", _HIVE_KERBEROS)
