"""IcebergCatalog gives PyIceberg and Spark the same catalog. No test here starts a JVM or calls a server."""

import re
import sqlite3
from contextlib import closing

import dagster as dg
import pyspark
import pytest

from dagster_ips.assets.catalog import IcebergCatalog
from dagster_ips.batch.catalogs import Catalogs
from dagster_ips.errors import IPSError
from dagster_ips.spark.config.settings import ICEBERG_VERSION

REST = {"uri": "http://127.0.0.1:1", "warehouse": "file:///lake"}
GLUE = {"type": "glue"}
PREFIX = "spark.sql.catalog.lake."


@pytest.fixture(autouse=True)
def pyiceberg_home(tmp_path, monkeypatch):
    monkeypatch.setenv("PYICEBERG_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))


def lake(properties, **fields):
    return IcebergCatalog(name="lake", properties=properties, **fields)


def java_side(catalog):
    settings = catalog.spark_config()
    return {key.removeprefix(PREFIX): value for key, value in settings.items() if key.startswith(PREFIX)}


def artifacts(catalog):
    return [package.split(":")[1] for package in catalog.spark_config()["spark.jars.packages"].split(",")]


@pytest.mark.parametrize("folder", ["warehouse", "a b/100% sure"])
def test_a_local_catalog_is_made_on_first_use_where_it_was_defined(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    catalog = IcebergCatalog.local(folder)
    assert list(tmp_path.iterdir()) == []

    monkeypatch.chdir("/")
    with catalog.load() as loaded:
        loaded.create_namespace("raw")

    database = tmp_path / folder / "catalog.db"
    assert list(database.parent.iterdir()) == [database]
    assert java_side(catalog)["uri"] == f"jdbc:sqlite:{database}"
    with closing(sqlite3.connect(database)) as connection:
        stored = connection.execute("SELECT catalog_name, namespace FROM iceberg_namespace_properties")
        assert stored.fetchall() == [("lake", "raw")]


def test_both_sides_wait_as_long_for_a_busy_local_catalog(tmp_path):
    catalog = IcebergCatalog.local(tmp_path)
    with catalog.load() as loaded, loaded.engine.connect() as connection:
        assert connection.exec_driver_sql("PRAGMA busy_timeout").scalar() == 60_000
    assert java_side(catalog)["jdbc.busy_timeout"] == "60000"


def test_properties_lie_over_the_environment_which_lies_over_the_config_file(tmp_path, monkeypatch):
    (tmp_path / ".pyiceberg.yaml").write_text(
        "catalog:\n  lake:\n    uri: http://127.0.0.1:1\n    warehouse: file\n    prefix: file\n"
        "    auth:\n      type: basic\n      basic:\n        username: ann\n        password: from-the-file\n"
    )
    monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__WAREHOUSE", "environment")
    monkeypatch.setenv("PYICEBERG_CATALOG__LAKE__PREFIX", "environment")
    catalog = lake({"prefix": "given"})

    assert catalog.resolved_properties() == {
        "uri": "http://127.0.0.1:1",
        "warehouse": "environment",
        "prefix": "given",
        "auth": {"type": "basic", "basic": {"username": "ann", "password": "from-the-file"}},
    }
    assert java_side(catalog)["rest.auth.basic.password"] == "from-the-file"
    assert catalog.secrets() == ["from-the-file"]


def test_an_env_var_is_read_when_it_is_needed(monkeypatch):
    catalog = lake({**REST, "token": dg.EnvVar("LAKE_TOKEN")})
    with pytest.raises(IPSError, match=r"token comes from the environment variable LAKE_TOKEN"):
        catalog.spark_config()

    monkeypatch.setenv("LAKE_TOKEN", "set-later")
    assert catalog.resolved_properties()["token"] == java_side(catalog)["token"] == "set-later"


def test_a_value_from_an_env_var_is_still_a_secret_inside_a_run(monkeypatch):
    monkeypatch.setenv("LAKE_TENANT", "not-named-like-one")

    @dg.op
    def secrets(catalog: IcebergCatalog):
        return catalog.secrets()

    catalog = lake({**REST, "header.X-Tenant": dg.EnvVar("LAKE_TENANT")})
    job = dg.GraphDefinition("show", node_defs=[secrets]).to_job(resource_defs={"catalog": catalog})
    assert job.execute_in_process().output_for_node("secrets") == ["not-named-like-one"]


@pytest.mark.parametrize(
    ("properties", "secrets"),
    [
        ({"uri": "postgresql://ann:p%40ssword@db/lake"}, {"p%40ssword", "p@ssword"}),
        ({"uri": "postgresql://db/lake?user=ann&password=in-a-query"}, {"in-a-query"}),
        ({**REST, "credential": "client:its-secret"}, {"client:its-secret", "its-secret"}),
        ({**REST, "header.Authorization": "Bearer opaque"}, {"Bearer opaque", "opaque"}),
        ({**REST, "adls.account-name": "acme", "adls.account-key": "shared"}, {"shared"}),
        ({**REST, "token-refresh-enabled": "true", "oauth2-server-uri": "http://127.0.0.1:1/token"}, set()),
    ],
)
def test_secrets_are_found_and_spark_masks_them(properties, secrets):
    catalog = lake(properties)
    assert set(catalog.secrets()) == secrets
    settings = catalog.spark_config()
    shown = [
        value for key, value in settings.items() if not re.search(settings["spark.redaction.regex"], key)
    ]
    assert not [secret for secret in secrets if secret in f"{shown} {catalog!r}"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (REST, {"type": "rest", "header.X-Iceberg-Access-Delegation": "vended-credentials"}),
        (
            {**REST, "header.X-Iceberg-Access-Delegation": "none"},
            {"header.X-Iceberg-Access-Delegation": "none"},
        ),
        ({**REST, "token": "t"}, {"rest.auth.type": "oauth2", "token": "t", "cache-enabled": "false"}),
        (
            {
                **REST,
                "auth.type": "oauth2",
                "auth.oauth2.client_id": "id",
                "auth.oauth2.client_secret": "s",
                "auth.oauth2.token_url": "http://127.0.0.1:1/t",
            },
            {"rest.auth.type": "oauth2", "credential": "id:s", "oauth2-server-uri": "http://127.0.0.1:1/t"},
        ),
        (
            {**REST, "rest.sigv4-enabled": "True", "client.region": "eu-west-1", "client.access-key-id": "k"},
            {
                "rest.auth.type": "sigv4",
                "rest.signing-region": "eu-west-1",
                "rest.access-key-id": "k",
                "s3.access-key-id": "k",
            },
        ),
        (
            {"uri": "postgresql+psycopg2://ann:a%2Fb@db/lake?sslmode=require", "warehouse": "s3://b"},
            {
                "type": "jdbc",
                "uri": "jdbc:postgresql://db:5432/lake",
                "jdbc.user": "ann",
                "jdbc.password": "a/b",
                "jdbc.sslmode": "require",
                "io-impl": "org.apache.iceberg.io.ResolvingFileIO",
            },
        ),
        (
            {**GLUE, "glue.region": "eu-west-1", "glue.id": "1"},
            {"client.region": "eu-west-1", "glue.id": "1"},
        ),
        (
            {**GLUE, "glue.region": "eu-west-1", "s3.region": "us-east-1"},
            {"client.region": "eu-west-1", "s3.cross-region-access-enabled": "true"},
        ),
        (
            {**GLUE, "s3.region": "us-east-1"},
            {"client.region": None, "s3.cross-region-access-enabled": "true"},
        ),
        (
            {**GLUE, "client.region": "eu-west-1", "s3.region": "us-east-1"},
            {"client.region": "eu-west-1", "s3.cross-region-access-enabled": "true"},
        ),
        (
            {**GLUE, "glue.region": "eu-west-1", "glue.id": "1", "s3.role-arn": "arn"},
            {"glue.id": "1", "client.assume-role.arn": "arn", "client.assume-role.region": "eu-west-1"},
        ),
        ({**REST, "credential": "id:s"}, {"token-exchange-enabled": "false"}),
        (
            {**REST, "credential": "id:s", "token-exchange-enabled": "true"},
            {"token-exchange-enabled": "true"},
        ),
        ({"uri": "thrift://metastore:9083"}, {"type": "hive", "uri": "thrift://metastore:9083"}),
        (
            {**REST, "s3.endpoint": "http://127.0.0.1:2", "s3.region": "r", "s3.connect-timeout": "1.5"},
            {
                "s3.path-style-access": "true",
                "client.region": "r",
                "http-client.apache.connection-timeout-ms": "1500",
            },
        ),
        (
            {**REST, "s3.endpoint": "http://127.0.0.1:2", "s3.force-virtual-addressing": "true"},
            {"s3.path-style-access": "false"},
        ),
        (
            {**REST, "s3.role-arn": "arn", "s3.region": "r"},
            {
                "client.factory": "org.apache.iceberg.aws.AssumeRoleAwsClientFactory",
                "client.assume-role.arn": "arn",
                "client.assume-role.region": "r",
            },
        ),
        (
            {**REST, "s3.server-side-encryption": "aws:kms", "s3.sse-kms-key-id": "k"},
            {"s3.sse.type": "kms", "s3.sse.key": "k"},
        ),
        ({**REST, "gcs.project-id": "p", "gcs.requester-pays": "true"}, {"gcs.user-project": "p"}),
        (
            {**REST, "adls.account-name": "acme", "adls.account-key": "k", "adls.sas-token": "s"},
            {
                "adls.auth.shared-key.account.name": "acme",
                "adls.auth.shared-key.account.key": "k",
                "adls.sas-token.acme.dfs.core.windows.net": "s",
            },
        ),
    ],
)
def test_spark_gets_each_property_under_its_java_name(given, expected):
    translated = java_side(lake(given))
    assert {key: translated.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("properties", "libraries"),
    [
        (REST, []),
        ({**REST, "warehouse": "gs://b"}, ["iceberg-gcp-bundle"]),
        ({**REST, "warehouse": "abfss://c@acme.dfs.core.windows.net"}, ["iceberg-azure-bundle"]),
        (
            {**REST, "warehouse": "a-name"},
            ["iceberg-aws-bundle", "iceberg-azure-bundle", "iceberg-gcp-bundle"],
        ),
        (GLUE, ["iceberg-aws-bundle"]),
        ({"uri": "postgresql://db/lake", "warehouse": "s3://b"}, ["iceberg-aws-bundle", "postgresql"]),
    ],
)
def test_spark_downloads_the_libraries_that_the_catalog_needs(properties, libraries):
    assert artifacts(lake(properties))[1:] == libraries


@pytest.mark.parametrize(
    ("properties", "schemes", "own", "clouds"),
    [
        ({}, {"s3"}, "", ["aws"]),
        ({}, {"file"}, "", []),
        ({}, {"abfss", "gs"}, "", ["azure", "gcp"]),
        ({}, set(), "", ["aws", "azure", "gcp"]),
        ({"gcs.project-id": "p"}, {"file"}, "", ["gcp"]),
        ({}, {"file"}, f"org.apache.iceberg:iceberg-gcp-bundle:{ICEBERG_VERSION}", ["gcp"]),
    ],
)
def test_a_run_downloads_only_the_bundles_for_where_its_tables_are(properties, schemes, own, clouds):
    given = {"spark.jars.packages": own} if own else {}
    catalogs = Catalogs(lake({"uri": REST["uri"], **properties}, spark_properties=given), 1)
    catalogs.own.schemes |= schemes
    assert (
        re.findall(r"iceberg-(\w+)-bundle", catalogs.spark_settings("lake")["spark.jars.packages"]) == clouds
    )


def test_jars_of_an_older_iceberg_get_the_names_that_it_knows():
    properties = {**REST, "rest.sigv4-enabled": "yes", "s3.signer.uri": "http://127.0.0.1:1/sign"}
    own, downloaded = java_side(lake(properties, jars=["/opt/a.jar"])), java_side(lake(properties))
    assert downloaded.items() < own.items()
    assert (own["rest.sigv4-enabled"], own["s3.signer.uri"]) == ("true", own["signer.uri"])


@pytest.mark.parametrize(("version", "suffix"), [("3.5.6", "3.5_2.12"), ("4.0.1", "4.0_2.13")])
def test_the_runtime_follows_the_installed_pyspark(monkeypatch, version, suffix):
    monkeypatch.setattr(pyspark, "__version__", version)
    assert artifacts(lake(REST)) == [f"iceberg-spark-runtime-{suffix}"]


def test_an_unsupported_spark_is_refused_unless_one_brings_the_jars(monkeypatch):
    monkeypatch.setattr(pyspark, "__version__", "4.2.0")
    with pytest.raises(IPSError, match=r"Spark 4\.2\.0 is not supported.*3\.5, 4\.0, 4\.1"):
        lake(REST).spark_config()

    settings = lake(REST, jars=["/opt/a.jar", "/opt/b.jar"]).spark_config()
    assert {k: v for k, v in settings.items() if "jars" in k} == {"spark.jars": "/opt/a.jar,/opt/b.jar"}
    assert not [key for key in lake(REST, jars=[]).spark_config() if "jars" in key]


@pytest.mark.parametrize(
    ("properties", "key"),
    [
        ({**REST, "s3.profile-name": "hidden"}, "s3.profile-name"),
        ({**REST, "auth.type": "entra"}, "auth.type"),
        ({**REST, "ssl.cabundle": "hidden"}, "ssl.cabundle"),
        ({**REST, "adls.client-secret": "hidden"}, "adls.client-secret"),
        ({**REST, "adls.sas-token": "hidden"}, "adls.sas-token"),
        ({**GLUE, "glue.secret-access-key": "hidden"}, "glue.secret-access-key"),
        ({"uri": "thrift://m", "hive.kerberos-authentication": "true"}, "hive.kerberos-authentication"),
        ({"type": "sql", "uri": "mysql://ann:hidden@db/lake"}, "uri"),
        ({**GLUE, "s3.role-arn": "hidden", "s3.region": "r"}, "s3.role-arn"),
        ({"type": "dynamodb"}, "type"),
    ],
)
def test_a_property_with_no_counterpart_is_named_and_following_the_message_works(properties, key):
    with pytest.raises(IPSError, match=re.escape(f"pyiceberg_only=[{key!r}]")) as raised:
        lake(properties).spark_config()
    assert "hidden" not in str(raised.value)

    by_hand = {"uri": {"type": "jdbc", "uri": "jdbc:mysql://db"}, "type": {"catalog-impl": "a.B"}}.get(
        key, {}
    )
    translated = java_side(lake(properties, pyiceberg_only=[key], spark_properties=by_hand))
    assert translated.items() >= by_hand.items()
    assert "hidden" not in str(translated)


def test_a_catalog_described_nowhere_says_how_to_describe_it():
    with pytest.raises(IPSError, match="PYICEBERG_CATALOG__LAKE__URI"):
        IcebergCatalog(name="lake").spark_config()


def test_settings_by_hand_win_and_add_to_the_lists():
    by_hand = {"cache-enabled": "true", "spark.master": "local[1]", "spark.jars.packages": "my:udfs:1"}
    catalog = lake(REST, spark_properties=by_hand)
    assert java_side(catalog)["cache-enabled"] == "true"
    assert catalog.spark_config()["spark.master"] == "local[1]"
    assert [name.split("-")[0] for name in artifacts(catalog)] == ["iceberg", "udfs"]
