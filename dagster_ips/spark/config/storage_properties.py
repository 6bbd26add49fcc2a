"""Translate PyIceberg's properties for S3, GCS and Azure storage into those of Iceberg's Java library."""

from collections.abc import Collection, Mapping

AWS_KEYS = ("access-key-id", "secret-access-key", "session-token")

_SCHEMES = {"aws": ("s3://", "s3a://", "s3n://", "arn:aws"), "gcp": ("gs://",), "azure": ("abfs", "wasb")}
_PREFIXES = {"aws": ("s3.", "client.", "glue."), "gcp": ("gcs.", "gcp."), "azure": ("adls.",)}

# These only tune PyIceberg's own clients. They affect neither the files that it sees nor its identity.
_CLIENT_TUNING = (
    "s3.retry-strategy-impl",
    "gcs.access",
    "gcs.cache-timeout",
    "gcs.consistency",
    "gcs.default-bucket-location",
    "gcs.session-kwargs",
    "gcs.version-aware",
)

# PyIceberg's name, then Java's. Where two map to one, the later wins.
_RENAMED = {
    "client.role-arn": "client.assume-role.arn",
    "client.role-session-name": "client.assume-role.session-name",
    "s3.role-arn": "client.assume-role.arn",
    "s3.role-session-name": "client.assume-role.session-name",
    "s3.signer.uri": "signer.uri",
    "s3.signer.endpoint": "signer.endpoint",
    "s3.sse-kms-key-id": "s3.sse.key",
    "s3.proxy-uri": "http-client.proxy-endpoint",
}
_ANONYMOUS = "software.amazon.awssdk.auth.credentials.AnonymousCredentialsProvider"

_AWS_PROFILE = "set AWS_PROFILE in Spark's environment"
_AZURE_IDENTITY = "set AZURE_CLIENT_ID, AZURE_CLIENT_SECRET and AZURE_TENANT_ID in Spark's environment"
_AZURE_ENDPOINT = "set adls.connection-string.<account host> to the endpoint's URL"
_HADOOP = "put Hadoop's configuration files in HADOOP_CONF_DIR"
_NO_COUNTERPART = {
    "client.profile-name": _AWS_PROFILE,
    "s3.profile-name": _AWS_PROFILE,
    "adls.client-id": _AZURE_IDENTITY,
    "adls.client-secret": _AZURE_IDENTITY,
    "adls.tenant-id": _AZURE_IDENTITY,
    "adls.credential": "set adls.token-credential-provider",
    "adls.connection-string": "set adls.auth.shared-key.account.name and adls.auth.shared-key.account.key",
    "adls.account-host": _AZURE_ENDPOINT,
    "adls.blob-storage-authority": _AZURE_ENDPOINT,
    "adls.dfs-storage-authority": _AZURE_ENDPOINT,
    "adls.blob-storage-scheme": _AZURE_ENDPOINT,
    "adls.dfs-storage-scheme": _AZURE_ENDPOINT,
    "hdfs.host": _HADOOP,
    "hdfs.port": _HADOOP,
    "hdfs.user": "set HADOOP_USER_NAME in Spark's environment",
    "hdfs.kerberos_ticket": "set spark.kerberos.principal and spark.kerberos.keytab",
}


class UntranslatableError(Exception):
    """A property has no counterpart in Java. Carries no value, as that may be a secret."""

    def __init__(self, key: str, remedy: str) -> None:
        super().__init__(key, remedy)
        self.key = key
        self.remedy = remedy


def is_true(value: str) -> bool:
    """Read a flag as PyIceberg does. Java takes only `true`."""
    return value.lower() in ("y", "yes", "t", "true", "on", "1")


def reject_unsupported(java: Mapping[str, str], remedies: Mapping[str, str]) -> None:
    """Raise `UntranslatableError` for the first key of `remedies` that is set."""
    for key, remedy in remedies.items():
        if key in java:
            raise UntranslatableError(key, remedy)


def translate_storage(java: dict[str, str]) -> None:
    """Rewrite the storage properties in place."""
    reject_unsupported(java, _NO_COUNTERPART)
    for key in _CLIENT_TUNING:
        java.pop(key, None)
    _s3_access(java)
    _s3_transport(java)
    _gcs(java)
    _azure(java)
    for python_name, java_name in _RENAMED.items():
        if python_name in java:
            java[java_name] = java.pop(python_name)


def clouds_in_use(java: Mapping[str, str], schemes_seen: Collection[str] = ()) -> set[str]:
    """The clouds whose client libraries Spark needs: any of aws, azure and gcp.

    `schemes_seen` are the URL schemes of the tables to read. They decide if the properties name no cloud.
    """
    warehouse = java.get("warehouse", "")
    clouds = {
        cloud
        for cloud, schemes in _SCHEMES.items()
        if warehouse.startswith(schemes) or any(key.startswith(_PREFIXES[cloud]) for key in java)
    }
    if java.get("type") == "glue" or java.get("rest.auth.type") == "sigv4":
        clouds.add("aws")
    if java.get("rest.auth.type") == "google":
        clouds.add("gcp")
    is_location = warehouse.startswith(("/", "file:")) or "://" in warehouse
    if not clouds and not is_location and java.get("type") in ("rest", "hive"):
        # Only the service knows where its tables are.
        seen = [f"{scheme}://" for scheme in schemes_seen]
        return {c for c, starts in _SCHEMES.items() if not seen or any(s.startswith(starts) for s in seen)}
    return clouds


def _s3_access(java: dict[str, str]) -> None:
    for key in AWS_KEYS:
        if value := java.pop(f"client.{key}", None):
            java.setdefault(f"s3.{key}", value)
    if region := java.pop("s3.region", None):
        java["client.region"] = region
    if is_true(java.pop("s3.resolve-region", "")):
        java["s3.cross-region-access-enabled"] = "true"
    if is_true(java.pop("s3.anonymous", "")):
        java["client.credentials-provider"] = _ANONYMOUS

    role_key = next((key for key in ("s3.role-arn", "client.role-arn") if key in java), None)
    if role_key:
        if "client.region" not in java:
            raise UntranslatableError(role_key, "Java needs a region to assume a role, so add s3.region")
        java["client.factory"] = "org.apache.iceberg.aws.AssumeRoleAwsClientFactory"
        java["client.assume-role.region"] = java["client.region"]

    if java.pop("s3.signer", None):
        java["s3.remote-signing-enabled"] = "true"

    if encryption := java.pop("s3.server-side-encryption", None):
        sse_types = {"AES256": "s3", "aws:kms": "kms", "aws:kms:dsse": "dsse-kms"}
        if encryption not in sse_types:
            raise UntranslatableError("s3.server-side-encryption", "set s3.sse.type")
        java["s3.sse.type"] = sse_types[encryption]


def _s3_transport(java: dict[str, str]) -> None:
    # Given an endpoint, PyArrow puts the bucket in the path by default, and Java in the host name.
    virtual_hosts = is_true(java.pop("s3.force-virtual-addressing", ""))
    if "s3.endpoint" in java:
        java.setdefault("s3.path-style-access", str(not virtual_hosts).lower())
    for python_name, java_name in {
        "s3.connect-timeout": "http-client.apache.connection-timeout-ms",
        "s3.request-timeout": "http-client.apache.socket-timeout-ms",
    }.items():
        if seconds := java.pop(python_name, None):
            java[java_name] = str(round(float(seconds) * 1000))


def _gcs(java: dict[str, str]) -> None:
    if is_true(java.pop("gcs.requester-pays", "")):
        if "gcs.project-id" not in java:
            raise UntranslatableError("gcs.requester-pays", "set gcs.user-project to the project that pays")
        java.setdefault("gcs.user-project", java["gcs.project-id"])


def _azure(java: dict[str, str]) -> None:
    if is_true(java.pop("adls.anon", "")):
        raise UntranslatableError("adls.anon", "Java has no anonymous access, so give it a SAS token")
    account = java.pop("adls.account-name", None)
    for key in ("adls.account-key", "adls.sas-token"):
        if key in java and not account:
            raise UntranslatableError(key, "Java stores this secret by account, so add adls.account-name")
    if account_key := java.pop("adls.account-key", None):
        java["adls.auth.shared-key.account.name"] = str(account)
        java["adls.auth.shared-key.account.key"] = account_key
    if sas_token := java.pop("adls.sas-token", None):
        # Java looks the token up by the host in a file's location, which differs for abfs and wasb.
        for service in ("dfs", "blob"):
            java[f"adls.sas-token.{account}.{service}.core.windows.net"] = sas_token
