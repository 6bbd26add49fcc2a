"""One description of an Iceberg catalog, for both PyIceberg and Spark."""

import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import dagster as dg
import pyspark
from pydantic import Field
from pyiceberg.catalog import Catalog, load_catalog
from pyiceberg.utils.config import Config
from sqlalchemy.engine import URL, make_url

from dagster_ips.arguments import resolve
from dagster_ips.errors import IPSError
from dagster_ips.iceberg.pyiceberg_internals import RestCatalogWithTimeouts
from dagster_ips.spark.config.settings import SECRET_NAMES, spark_settings

# PyIceberg takes these two as nested mappings, and every other property as a string.
_NESTED = ("auth.", "ssl.")
_NOT_SECRET_NAMES = re.compile(r"(?i)(ur[il]|endpoint|path|enabled|provider|-ms|-at)$")
_URI_PASSWORD = re.compile(r"://[^/:@]*:(.+)@|[?&;](?:ssl)?password=([^&;]+)")
# Masking a value such as `1` or `v1` would garble messages and hide nothing.
_SHORTEST_SECRET = 4


class IcebergCatalog(dg.ConfigurableResource["IcebergCatalog"]):
    """An Iceberg catalog, described by PyIceberg's properties and translated for Spark.

    Args:
        name: The catalog's name, in PyIceberg and in Spark.
        properties: PyIceberg's catalog properties. They override its config file and environment.
        spark_properties: Overrides of the translation: catalog properties under their Java names, and whole
            Spark settings, which start with `spark.`.
        pyiceberg_only: Properties that are not passed to Spark.
        jars: Paths or URLs of Iceberg's runtime and the drivers, in place of a download from Maven Central.
            An empty list says that Spark already has them.
        secret_properties: More properties whose values are masked in messages. A property that is named
            like a secret, or given as an `EnvVar`, is always masked.
        read_only: For a catalog of sources: write nothing to it, not even a pin.

    Raises:
        IPSError: On use, if an `EnvVar` is not set, or a property cannot be translated for Spark.

    Example:
        ```python
        import dagster as dg

        import dagster_ips as ips

        catalog = ips.IcebergCatalog(
            name="lake",
            properties={
                "uri": "https://catalog.example.com",
                "warehouse": "s3://lake/warehouse",
                "token": dg.EnvVar("CATALOG_TOKEN"),
            },
        )
        manager = ips.IPSIOManager(catalog=catalog)
        ```
    """

    name: str
    properties: dict[str, str] = Field(default={}, repr=False)
    spark_properties: dict[str, str] = Field(default={}, repr=False)
    pyiceberg_only: list[str] = Field(default=[])
    jars: list[str] | None = None
    secret_properties: list[str] = Field(default=[])
    read_only: bool = False

    def __init__(self, **data: Any) -> None:
        # In a run, Dagster has replaced each EnvVar with a plain string, so record their keys now.
        from_environment = [
            key
            for field in ("properties", "spark_properties")
            for key, value in (data.get(field) or {}).items()
            if isinstance(value, dg.EnvVar)
        ]
        if from_environment:
            data["secret_properties"] = sorted({*data.get("secret_properties", ()), *from_environment})
        super().__init__(**data)

    @classmethod
    def local(
        cls, path: str | os.PathLike[str], *, name: str = "lake", read_only: bool = False
    ) -> "IcebergCatalog":
        """A catalog in a SQLite file with its tables in the same folder, both made on first use.

        Args:
            path: The folder.
            name: The catalog's name, in PyIceberg and in Spark.
            read_only: Write nothing to it. It must exist already.

        Returns:
            A catalog for one machine, as in development and tests.
        """
        folder = Path(resolve("local", "path", path)).expanduser().resolve()
        uri = URL.create("sqlite", database=str(folder / "catalog.db"), query={"timeout": "60"})
        return cls(
            name=name,
            read_only=read_only,
            properties={"type": "sql", "uri": uri.render_as_string(), "warehouse": f"file://{folder}"},
        )

    def resolved_name(self) -> str:
        """The catalog's name, with an `EnvVar` resolved."""
        return resolve("Catalog", "name", self.name)

    def resolved_properties(self) -> dict[str, Any]:
        """The arguments for PyIceberg's `load_catalog`: strings, except the mappings `auth` and `ssl`.

        Makes a SQLite catalog's file and folder if they are missing.
        """
        properties = self._flat_properties()
        _create_sqlite_catalog(self.resolved_name(), properties.get("uri", ""), self.read_only)
        return _nest(properties)

    def load(self) -> Catalog:
        """Connect, and return the PyIceberg catalog."""
        name, properties = self.resolved_name(), self.resolved_properties()
        uri = properties.get("uri", "")
        is_rest = properties["type"].lower() == "rest" if properties.get("type") else uri.startswith("http")
        if is_rest and "uri" in properties and "py-catalog-impl" not in properties:
            return RestCatalogWithTimeouts(name, **properties)
        return load_catalog(name, **properties)

    def spark_config(self) -> dict[str, str]:
        """Settings that give Spark this catalog under the same name, with Iceberg's extensions and jars.

        The result holds secrets in the clear. Dagster shows a resource's config in its UI, so where there
        are secrets, let `IPSIOManager` make the session rather than passing this to a PySpark resource.
        """
        name, properties = self.resolved_name(), self._flat_properties()
        settings = spark_settings(
            name,
            properties,
            spark_version=pyspark.__version__,
            overrides=self._resolve(self.spark_properties),
            pyiceberg_only=self.pyiceberg_only,
            jars=self.jars and [resolve(f"Catalog {name}", "jars", jar) for jar in self.jars],
        )
        _create_sqlite_catalog(name, properties.get("uri", ""), self.read_only)
        # Spark matches the pattern against names and values, and masks the value when either matches.
        hidden = [f"{re.escape(key)}$" for key in self.secret_properties]
        settings["spark.redaction.regex"] = "|".join([settings["spark.redaction.regex"], *hidden])
        return settings

    def secrets(self) -> list[str]:
        """The values to mask in messages, longest first."""
        given = [
            *self._file_properties().items(),
            *((key, _value(value)) for key, value in self.properties.items()),
            *((key, _value(value)) for key, value in self.spark_properties.items()),
        ]
        found: set[str] = set()
        for key, value in given:
            if value is None:
                continue
            is_secret_name = re.search(SECRET_NAMES, key) and not _NOT_SECRET_NAMES.search(key)
            if is_secret_name or key in self.secret_properties:
                found.add(value)
            if key == "credential" or key.lower() == "header.authorization":
                found.add(re.split("[: ]", value, maxsplit=1)[-1])
            for match in _URI_PASSWORD.finditer(value):
                password = match[1] or match[2]
                found.update((password, unquote(password)))
        maskable = (s for s in found if len(s) >= _SHORTEST_SECRET and s.lower() not in ("true", "false"))
        return sorted(maskable, key=lambda secret: (-len(secret), secret))

    def _flat_properties(self) -> dict[str, str]:
        properties = {**self._file_properties(), **self._resolve(self.properties)}
        if self.read_only and properties.get("uri", "").startswith(("sqlite", "postgresql")):
            # PyIceberg and Spark would otherwise create the catalog's own tables when they connect.
            properties["init_catalog_tables"] = "false"
        return properties

    def _file_properties(self) -> dict[str, str]:
        return _flatten(Config().get_catalog_config(self.resolved_name()) or {})

    def _resolve(self, properties: Mapping[str, str]) -> dict[str, str]:
        owner = f"Catalog {self.resolved_name()}"
        return {key: resolve(owner, f"the property {key}", given) for key, given in properties.items()}


def _value(given: str) -> str | None:
    return given.get_value() if isinstance(given, dg.EnvVar) else given


def _flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flat = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat.update(_flatten(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = ",".join(value) if isinstance(value, list) else str(value)
    return flat


def _nest(properties: Mapping[str, str]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in properties.items():
        *parents, leaf = key.split(".") if key.startswith(_NESTED) else [key]
        level = nested
        for parent in parents:
            level = level.setdefault(parent, {})
        if parents and leaf == "scopes":
            level[leaf] = value.split(",")
        elif parents and leaf in ("refresh_margin", "expires_in"):
            level[leaf] = int(value)
        else:
            level[leaf] = value
    return nested


def _create_sqlite_catalog(name: str, uri: str, is_read_only: bool) -> None:
    database = make_url(uri).database if uri.startswith("sqlite") else None
    if not database or database == ":memory:" or database.startswith("file:") or Path(database).exists():
        return
    if is_read_only:
        raise IPSError(
            f"Catalog {name}: there is no SQLite file {database}, and a read-only catalog is never created. "
            "Correct the path."
        )
    path = Path(database)
    path.parent.mkdir(parents=True, exist_ok=True)
    # The file is built in a temporary folder and linked into place. Otherwise processes that start together
    # would race to create its tables.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        load_catalog(
            name, type="sql", uri=URL.create("sqlite", database=str(draft)).render_as_string()
        ).close()
        # Either another process created the file first, or this file system has no hard links and PyIceberg
        # will create the file.
        with suppress(OSError):
            os.link(draft, path)
