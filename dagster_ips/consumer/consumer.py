"""A named reader of a table's changes, for code that runs outside Dagster."""

from __future__ import annotations

import uuid
from typing import TYPE_CHECKING, Any, Literal

from dagster_ips.arguments import check_table_name, resolve, validate
from dagster_ips.batch import pins
from dagster_ips.batch.capture.inputs import Inputs
from dagster_ips.batch.capture.reading import TableReader
from dagster_ips.batch.decide.decision import Mode, Plan
from dagster_ips.batch.decide.request import Request
from dagster_ips.batch.definition import Definition, SourceDefinition
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.write import next_cursor
from dagster_ips.consumer.capture import Capture
from dagster_ips.consumer.saved import SOURCE, SavedCapture
from dagster_ips.errors import DefinitionError, FallbackError
from dagster_ips.iceberg import icdc

if TYPE_CHECKING:
    from dagster_ips.assets.catalog import IcebergCatalog


class Consumer:
    """A named reader of one table's changes. Delivery is at least once.

    Args:
        catalog: The catalog that holds the source and `table`.
        name: The name under which the consumer's cursor is stored.
        table: The table whose metadata stores the cursor. It is created, with no rows, if it is missing.
            Many consumers can share one table.
        icdc_namespace: Where ICDC tables are made.

    Raises:
        DefinitionError: If `name` is blank, or `table` is not `namespace.table`.

    Example:
        ```python
        import dagster_ips as ips

        catalog = ips.IcebergCatalog.local("warehouse")
        mailer = ips.Consumer(catalog, "mailer", table="ops.cursors")
        with mailer.capture("raw.plays") as capture:  # Commits the cursor unless the block raises.
            capture.changes.added.show()
        with mailer.capture("raw.plays") as capture:
            assert capture.is_empty
        ```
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
        """Capture a table's pending change. The cursor does not move until the capture is committed.

        Args:
            source: `namespace.table`.
            full_refresh: Capture the whole table, wherever the cursor is.
            fallback: What to do if the change since the cursor is unknown, as after its snapshot expired.
            **options: The options of `Source`, such as `range_columns`, `start` and `max_snapshots`.

        Returns:
            The capture, to commit or release.

        Raises:
            DefinitionError: If an option is invalid, or this consumer's name follows another table.
            FallbackError: If the change since the cursor cannot be known, and a full capture is not allowed.
            MissingTableError: If the source does not exist.
        """
        validate(self.table, Consumer.capture, full_refresh=full_refresh)
        if options.get("columns"):
            raise DefinitionError(f"{self.table}: columns= applies to assets, not consumers. Remove it.")
        source = resolve(self.table, "source", source)
        options = {name: resolve(self.table, name, value) for name, value in options.items()}
        followed = SourceDefinition(source, **options)
        definition = Definition(self.name, self.table, {SOURCE: followed}, fallback=fallback, is_asset=False)
        env = Environment.connect(self.catalog, self.icdc_namespace)
        plan = env.plan(definition, Request(full_refresh=full_refresh))
        self._check(plan, source, full_refresh)
        properties = {
            icdc.SAVED: "true",
            icdc.CURSOR_TABLE: self.table,
            icdc.CURSOR_SNAPSHOT: str(plan.stored.snapshot or ""),
        }
        inputs = Inputs(TableReader(env, self.name, self.table, properties, is_shared=True), plan)
        (read,) = inputs.sources
        saved = SavedCapture(
            catalog=env.lake.name,
            consumer=self.name,
            cursor_table=self.table,
            cursor_snapshot=plan.stored.snapshot,
            cursor=next_cursor.after_capture(inputs, run_id=str(uuid.uuid4())),
            mode=plan.mode.value,
            reason="a full refresh was asked for" if full_refresh else plan.reason.text,
            batch_id=plan.batch_id,
            from_snapshot=read.span.from_snapshot,
            is_empty=plan.mode is not Mode.FULL and not read.changed_size,
            has_more=plan.is_capped,
            range_columns=tuple(followed.range_columns),
            pin=followed.pin,
            icdc_namespace=self.icdc_namespace,
        )
        pins.pin(env, definition, plan.sources)
        return Capture(env, saved, read)

    def _check(self, plan: Plan, source: str, full_refresh: bool) -> None:
        if plan.stored.cursor and plan.stored.cursor.is_asset:
            raise DefinitionError(f"{self.table}: {self.name} is an asset's cursor. Choose another name.")
        position = plan.sources[0].position
        if position and position.table != source and not full_refresh:
            raise DefinitionError(
                f"{self.table}: the consumer {self.name} follows {position.table}, not {source}. Use one "
                "name for each source, or switch sources with full_refresh=True."
            )
        if plan.mode is Mode.REFUSED:
            raise FallbackError(
                f"{self.table}: {plan.reason.text}. Start again with capture(..., full_refresh=True)."
            )
