"""Get a Spark session that can use the catalog, and turn Spark's failures into short messages."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import lru_cache

from pyspark.sql import SparkSession

from dagster_ips.errors import IPSError
from dagster_ips.phases import Phase, Stopwatch
from dagster_ips.spark import interrupts, jvm_options, sql
from dagster_ips.spark.config.settings import EXTENSIONS, LISTS, join_lists
from dagster_ips.spark.overrides import SETTINGS_LOCK, overriding
from dagster_ips.spark.time_zone import TIME_ZONE, UTC_NAMES, exact_date_filters


def active_session() -> SparkSession | None:
    """The process's active session, even if another thread started it. Never starts one."""
    try:
        return SparkSession.active()
    except Exception:
        return None


def refresh(spark: SparkSession, catalog: str, table: str) -> None:
    """Make Spark see the table's last commit. This reloads the table, so it is skipped if caching is off."""
    if spark.conf.get(f"spark.sql.catalog.{catalog}.cache-enabled", None) != "false":
        spark.catalog.refreshTable(sql.table(catalog, table))


def is_from_spark(error: BaseException) -> bool:
    return type(error).__module__.startswith(("py4j.", "pyspark.errors"))


def explain(error: BaseException) -> str:
    """Spark's message and its root cause, without the Java stack."""
    lines = [line.strip() for line in str(error).splitlines()]
    lines = [line for line in lines if line and not re.match(r"at |\.\.\. \d+|An error occurred while", line)]
    causes = [line.removeprefix("Caused by: ") for line in lines if line.startswith("Caused by: ")]
    python = [line for line in lines if re.match(r"\w+(Error|Exception): ", line)]
    told = dict.fromkeys([*lines[:1], *causes[-1:], *python[-1:]])
    return " / ".join(line.removeprefix(": ")[:800] for line in told) or type(error).__name__


def launch_settings(catalogs: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """The settings to start a JVM with, given each catalog's settings. In a conflict the first catalog wins.

    The catalogs' own properties are set later, to keep their secrets off the JVM's command line.
    """
    static: dict[str, str] = {}
    for settings in catalogs.values():
        for key, value in settings.items():
            if key in static and key in LISTS:
                static[key] = join_lists(static[key], value)
            elif key == "spark.redaction.regex" and static.get(key, value) != value:
                static[key] += f"|{value}"
            elif not key.startswith("spark.sql.catalog."):
                static.setdefault(key, value)
    name, own = next(iter(catalogs.items()))
    if "jdbc:sqlite:" in own.get(f"spark.sql.catalog.{name}.uri", ""):
        # A SQLite catalog means one machine, where Spark's 200 shuffle partitions only cost time.
        static.setdefault("spark.sql.shuffle.partitions", str(2 * (os.cpu_count() or 1)))
    return static


def is_connect(spark: SparkSession) -> bool:
    return ".connect." in type(spark).__module__


def is_submitted() -> bool:
    """Whether this process was started by `spark-submit`, whose JVM is then its parent."""
    return "PYSPARK_GATEWAY_PORT" in os.environ


def core_count(spark: SparkSession) -> int:
    if is_connect(spark):  # Spark Connect does not tell, unless the server sets this.
        return int(spark.conf.get("spark.default.parallelism", None) or 2)
    return spark.sparkContext.defaultParallelism


@lru_cache(maxsize=16)
def _open_catalog(spark: SparkSession, catalog: str) -> None:
    """Spark keeps a catalog that it has opened, so the later steps of a run skip this."""
    spark.sql(f"SHOW NAMESPACES IN {sql.quote(catalog)}")


class Sessions:
    """Starts Spark when it is first needed, and never stops it."""

    def __init__(
        self,
        catalogs: Collection[str],
        settings: Callable[[], Mapping[str, Mapping[str, str]]],
        start: Callable[[Mapping[str, str]], SparkSession],
        *,
        configured: Mapping[str, object] | None = None,
    ) -> None:
        """`catalogs` are the names of the catalogs to attach, and more may be added to it later.

        `settings` returns each catalog's Spark settings, and `start` starts a session with the given
        settings.
        """
        self.stopwatch = Stopwatch()
        self._catalogs = catalogs
        self._attached: set[str] = set()
        self._settings = settings
        self._start = start
        self._configured = configured or {}
        self._session: SparkSession | None = None
        self._overrides: Mapping[str, str] = {}
        self._is_set_up = False
        self._settings_to_restore = ExitStack()

    @contextmanager
    def using(self, settings: Mapping[str, str]) -> Iterator[None]:
        """Within the block, `get` returns the session with an asset's own settings. Starts no session."""
        before = self._overrides
        self._switch_to(settings)
        try:
            yield
        finally:
            self._switch_to(before)

    def _switch_to(self, settings: Mapping[str, str]) -> None:
        if settings != self._overrides:
            self.close()
            self._overrides, self._is_set_up = settings, False

    def close(self) -> None:
        """Restore the session's settings."""
        self._settings_to_restore.close()

    @property
    def is_running(self) -> bool:
        return self._session is not None or active_session() is not None

    def time_zone(self) -> str | None:
        """The session's time zone, as far as it is known without starting one."""
        session = self._session or active_session()
        zone = session.conf.get(TIME_ZONE) if session else self._configured.get(TIME_ZONE)
        return None if zone is None else "UTC" if zone in UTC_NAMES else str(zone)

    def get(self, table: str) -> SparkSession:
        interrupts.install()
        if self._session is None:
            with self.stopwatch.timing(Phase.STARTUP):
                session = active_session() or self._launch(table)
                self._attach_catalogs(session, table)
            self._session = session
        if not self._is_set_up:
            self._set_up(self._session)
        self._attach_catalogs(self._session, table)
        return self._session

    def _set_up(self, session: SparkSession) -> None:
        with SETTINGS_LOCK:
            self._settings_to_restore.enter_context(overriding(session, self._overrides))
            self._settings_to_restore.enter_context(exact_date_filters(session))
        self._is_set_up = True

    def _launch(self, table: str) -> SparkSession:
        has_jvm = "spark.remote" in self._configured or "SPARK_REMOTE" in os.environ or is_submitted()
        home = os.environ.get("JAVA_HOME")
        if not has_jvm and not shutil.which("java", path=os.path.join(home, "bin") if home else None):
            where = f"in JAVA_HOME ({home})" if home else "on PATH"
            raise IPSError(f"{table}: Spark needs Java, and there is none {where}. Install Java 17 or 21.")
        try:
            with interrupts.starting_spark(), jvm_options.for_short_runs():
                return self._start(launch_settings(self._settings()))
        except IPSError:
            raise
        except Exception as error:
            raise IPSError(
                f"{table}: Spark did not start ({explain(error)}). The usual causes are a Java older than 17 "
                "and a jar that could not be downloaded; Spark's own output is in the step's stderr. Without "
                "access to Maven Central, give IcebergCatalog(jars=[...])."
            ) from None

    def _attach_catalogs(self, session: SparkSession, table: str) -> None:
        for catalog in (name for name in self._catalogs if name not in self._attached):
            self._attach_catalog(session, catalog, table)
            self._attached.add(catalog)

    def _attach_catalog(self, session: SparkSession, catalog: str, table: str) -> None:
        package = f"iceberg-spark-runtime for Spark {session.version}"
        remedy = (
            f"Start it with catalog.spark_config(), or add the jar {package}, the catalog's driver and "
            f"spark.sql.extensions={EXTENSIONS}."
        )
        if EXTENSIONS not in (session.conf.get("spark.sql.extensions", None) or ""):
            raise IPSError(f"{table}: the Spark session lacks Iceberg's SQL extensions. {remedy}")
        prefix = f"spark.sql.catalog.{catalog}"
        if session.conf.get(prefix, None) is None:
            for key, value in self._settings()[catalog].items():
                if key == prefix or key.startswith(f"{prefix}."):
                    session.conf.set(key, value)
        try:
            _open_catalog(session, catalog)
        except Exception as error:
            raise IPSError(
                f"{table}: Spark cannot open catalog {catalog!r} ({explain(error)}). {remedy}"
            ) from None
