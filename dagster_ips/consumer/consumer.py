"""Capture a table's changes and commit a cursor, with no Dagster run."""

from __future__ import annotations

import datetime as dt
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, Literal

from dagster_ips.assets.catalog import IcebergCatalog, resolve
from dagster_ips.assets.io_manager import IPSIOManager
from dagster_ips.assets.op_builder import check_flag
from dagster_ips.assets.source import Source
from dagster_ips.batch import pins
from dagster_ips.batch.changes import Changes
from dagster_ips.batch.definition import Definition, SourceDefinition, check_table_name
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.plan import Plan, Request, SourcePlan, snapshot_at
from dagster_ips.batch.reading import Reader, SourceInput
from dagster_ips.batch.work import Computation
from dagster_ips.consumer import saved as saving
from dagster_ips.consumer.saved import SOURCE, SavedCapture
from dagster_ips.errors import ConflictError, DefinitionError, FallbackError, IPSError
from dagster_ips.iceberg import icdc
from dagster_ips.iceberg.cursor import CursorLookup
from dagster_ips.iceberg.table import TableState
from dagster_ips.strategies.external_write import ExternalWrite


class Consumer:
    """A named reader of one table's changes. Delivery is at least once.

    Args:
        catalog: Holds the source and `table`.
        name: Names the cursor.
        table: Keeps the cursor, and is made empty if missing. Many consumers can share one.
        icdc_namespace: Where ICDC tables are made.
    """

    def __init__(
        self, catalog: IcebergCatalog, name: str, *, table: str, icdc_namespace: str = "ips_icdc"
    ) -> None:
        name, table = resolve("Consumer", "name", name), resolve("Consumer", "table", table)
        if not isinstance(name, str) or not name.strip():
            raise DefinitionError(f"{table}: the consumer's name is {name!r}. Give it one, such as 'mailer'.")
        self.catalog = catalog
        self.name = name
        self.table = check_table_name(table)
        self.icdc_namespace = resolve(table, "icdc_namespace", icdc_namespace)

    def capture(
        self,
        source: str,
        *,
        full_refresh: bool = False,
        fallback: Literal["full_refresh", "fail"] = "full_refresh",
        **options: Any,
    ) -> Capture:
        """All that is pending in a table. The cursor stays where it is until the capture is committed.

        Args:
            source: `namespace.table`.
            full_refresh: Capture the whole table, wherever the cursor is.
            fallback: What to do when the change since the cursor cannot be known.
            options: Those of `Source`, such as `range_columns`, `start` and `max_snapshots`.
        """
        check_flag(self.table, "full_refresh", full_refresh)
        if options.get("columns"):
            raise DefinitionError(f"{self.table}: a consumer has no strategy to use columns=. Remove it.")
        source = resolve(self.table, "source", source)
        options = {name: resolve(self.table, name, value) for name, value in options.items()}
        followed = Source(source, table=source, **options).to_definition()
        definition = Definition(
            self.name, self.table, {SOURCE: followed}, ExternalWrite(), fallback=fallback, is_asset=False
        )
        env = _connect(self.catalog, self.icdc_namespace)
        plan = env.plan(definition, Request(full_refresh=full_refresh))
        self._check(plan, source, full_refresh)
        properties = {
            icdc.BATCH_ID: plan.batch_id,
            icdc.SAVED: "true",
            icdc.CURSOR_TABLE: self.table,
            icdc.CURSOR_SNAPSHOT: str(plan.found.snapshot or ""),
        }
        work = Computation(Reader(env, self.name, self.table, properties), plan, lambda tables: None)
        (read,) = work.inputs
        saved = SavedCapture(
            catalog=env.lake.name,
            consumer=self.name,
            cursor_table=self.table,
            cursor_snapshot=plan.found.snapshot,
            cursor=work.cursor("", None, None).model_copy(update={"run_id": str(uuid.uuid4())}),
            mode=plan.mode,
            reason="a full refresh was asked for" if full_refresh else plan.reason,
            batch_id=plan.batch_id,
            from_snapshot=read.plan.from_snapshot,
            is_empty=plan.mode != "full" and not read.changed_size,
            has_more=plan.is_cut,
            range_columns=tuple(followed.range_columns),
            pin=followed.pin,
            icdc_namespace=self.icdc_namespace,
        )
        pins.pin(env, plan)
        return Capture(env, saved, read)

    def _check(self, plan: Plan, source: str, full_refresh: bool) -> None:
        if plan.found.cursor and plan.found.cursor.is_asset:
            raise DefinitionError(f"{self.table}: {self.name} is an asset's cursor. Choose another name.")
        position = plan.sources[0].position
        if position and position.table != source and not full_refresh:
            raise DefinitionError(
                f"{self.table}: the consumer {self.name} follows {position.table}, not {source}. Use one "
                "name for each source, or change over with full_refresh=True."
            )
        if plan.mode == "refused":
            cause = plan.reason.partition(" Rebuild with")[0]
            raise FallbackError(f"{cause} Start again with capture(..., full_refresh=True).")


class Capture:
    """A consumer's pending change. As a context manager it commits, or after an exception releases."""

    def __init__(self, env: Environment, saved: SavedCapture, read: SourceInput | None = None) -> None:
        self._env = env
        self._saved = saved
        self._read = read
        self._is_released = False

    @property
    def changes(self) -> Changes:
        """Readable until the capture is committed or released."""
        return Changes(self._input())

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to apply. Commit all the same: the cursor may pass a compaction."""
        return self._saved.is_empty

    @property
    def has_more(self) -> bool:
        """Whether a limit such as `max_snapshots` left part of the backlog for the next capture."""
        return self._saved.has_more

    @property
    def reason(self) -> str:
        """Why the capture is full, incremental or empty."""
        return self._saved.reason

    def commit(self) -> None:
        """Move the cursor past this change, and release it. A second commit does nothing.

        Raises `ConflictError`, and releases, if anything else has moved the cursor since the capture.
        """
        try:
            saving.commit(self._env, self._saved)
        except ConflictError:
            self._tidy()
            raise
        self._tidy()

    def release(self) -> None:
        """Drop the ICDC table, and leave the cursor where it is."""
        self._is_released = True
        with closing(self._env.lake):
            saving.release(self._env, self._with_table())

    def to_json(self) -> str:
        """For `from_json`, in any process. It holds no catalog property, and so no secret."""
        if self._read and not self._is_released:
            self._read.icdc  # noqa: B018  The table is made when it is first asked for.
        return self._with_table().model_dump_json()

    @classmethod
    def from_json(cls, catalog: IcebergCatalog, text: str | bytes) -> Capture:
        saved = SavedCapture.parse(text)
        if saved.catalog != (name := catalog.resolved_name()):
            raise IPSError(
                f"{saved.position.table}: it was captured in catalog {saved.catalog!r}, not {name!r}."
                " Pass that catalog."
            )
        return cls(_connect(catalog, saved.icdc_namespace), saved)

    def __enter__(self) -> Capture:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and not self._is_released:
            self.commit()
        else:
            self._tidy()

    def __repr__(self) -> str:
        saved, position = self._saved, self._saved.position
        return f"Capture({saved.consumer}: {position.table}, {saved.from_snapshot} -> {position.snapshot})"

    def _tidy(self) -> None:
        """Release, without hiding how the commit or the user's own code ended."""
        try:
            self.release()
        except IPSError as error:
            self._env.log.warning(f"{error} Drop this capture's ICDC table later with `dagster-ips clean`.")

    def _with_table(self) -> SavedCapture:
        if self._read and self._read.icdc_name:
            return self._saved.model_copy(update={"icdc": self._read.icdc})
        return self._saved

    def _input(self) -> SourceInput:
        env, saved, position = self._env, self._saved, self._saved.position
        if self._read and not self._is_released:
            return self._read
        if self._is_released or saved.icdc is None or env.lake.find(saved.icdc.name) is None:
            raise IPSError(
                f"{position.table}: this capture by {saved.consumer} was committed, released or cleaned up, "
                "so its changes can no longer be read. Capture again."
            )
        table = env.lake.load(position.table)
        if not {saved.from_snapshot, position.snapshot} <= {None, *table.snapshots}:
            raise IPSError(f"{table.name}: a snapshot of this capture has expired. Capture again.")
        ends = saved.from_snapshot, position.snapshot
        reader = Reader(env, saved.consumer, table.name)
        self._read = _between(reader, table, *ends, saved.range_columns, is_full=saved.mode == "full")
        self._read.icdc, self._read.batch_id = saved.icdc, saved.batch_id
        return self._read


@contextmanager
def changes_between(
    catalog: IcebergCatalog,
    table: str,
    *,
    from_snapshot: int | dt.datetime | None,
    to_snapshot: int | dt.datetime | None = None,
    range_columns: Sequence[str] = (),
    icdc_namespace: str = "ips_icdc",
) -> Iterator[Changes]:
    """The change between any two snapshots of a table, readable inside the `with` block. No cursor is kept.

    Args:
        catalog: Holds the table.
        table: `namespace.table`.
        from_snapshot: Exclusive: an id, a time, or `None` for the table's beginning.
        to_snapshot: Inclusive: an id, a time, or `None` for the table's head.
        range_columns: The columns to report ranges for.
        icdc_namespace: Where the ICDC table is made.
    """
    env, table = _connect(catalog, icdc_namespace), resolve("changes_between", "table", table)
    with closing(env.lake), Reader(env, "changes_between", check_table_name(table)) as reader:
        state = env.lake.load(table)
        start = None if from_snapshot is None else snapshot_at(state, state.head, from_snapshot)
        end = state.head if to_snapshot is None else snapshot_at(state, state.head, to_snapshot)
        columns = (range_columns,) if isinstance(range_columns, str) else range_columns
        yield Changes(_between(reader, state, start, end, columns, is_full=start is None))


def _between(
    reader: Reader,
    table: TableState,
    start_exclusive: int | None,
    end_inclusive: int | None,
    range_columns: Sequence[str],
    *,
    is_full: bool,
) -> SourceInput:
    source = SourceDefinition(table.name, range_columns=range_columns)
    no_target = f"{table.name}.changes"
    definition = Definition("", no_target, {SOURCE: source}, ExternalWrite(), is_asset=False)
    span = SourcePlan(SOURCE, source, table, None, start_exclusive, end_inclusive, end_inclusive)
    plan = Plan(definition, "full" if is_full else "incremental", "asked for", None, CursorLookup(), (span,))
    return SourceInput(reader, plan, span)


def _connect(catalog: IcebergCatalog, icdc_namespace: str) -> Environment:
    """The IO manager's own environment. Its catalog connects on first use, also after being closed."""
    with IPSIOManager(catalog=catalog, icdc_namespace=icdc_namespace).environment() as env:
        return env
