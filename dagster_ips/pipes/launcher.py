"""The step's side: launch a driver through a Pipes client, and log its batches as they are published."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import dagster as dg

from dagster_ips.assets import dagster_internals
from dagster_ips.assets.incremental import incremental_assets
from dagster_ips.assets.task import AuditReport, BatchReport, Report, Task
from dagster_ips.assets.termination import interrupting_once_ended
from dagster_ips.batch.decide.decision import Mode
from dagster_ips.batch.definition import Definition
from dagster_ips.batch.environment import Environment
from dagster_ips.batch.outcome import Outcome
from dagster_ips.batch.pins import pin_cursor
from dagster_ips.batch.run import require_agreeing_sources
from dagster_ips.batch.state import quarantine
from dagster_ips.errors import DefinitionError, FallbackError, IPSError
from dagster_ips.pipes import identity, messages
from dagster_ips.pipes.messages import Failure, Message, Order
from dagster_ips.pipes.stages import StepWork, followers


class PipesDriver:
    """Runs incremental assets' batches in a Spark driver that a Dagster Pipes client launches.

    The driver's script calls `run_driver`. A step with nothing pending launches nothing, and the steps of a
    run that has one process share a launch.

    Args:
        client: Any Pipes client, such as `PipesEMRServerlessClient` or `PipesK8sClient`.
        **arguments: The arguments of the client's `run`, except `context`.

    Raises:
        DefinitionError: If `client` is no Pipes client, or its `run` does not take these arguments.
        IPSError: In a run, if the driver has other code, settings or versions than the step, or ends with no
            result.

    Example:
        ```python
        import dagster as dg

        import dagster_ips as ips

        driver = ips.PipesDriver(dg.PipesSubprocessClient(), command=["spark-submit", "driver.py"])
        manager = ips.IPSIOManager(catalog=ips.IcebergCatalog.local("warehouse"), driver=driver)
        ```
    """

    def __init__(self, client: dg.PipesClient, **arguments: Any) -> None:
        if not isinstance(client, dg.PipesClient):
            raise DefinitionError(
                f"PipesDriver: client is a {type(client).__name__}. Give a Pipes client, such as "
                "dagster.PipesSubprocessClient()."
            )
        try:
            inspect.signature(client.run).bind(context=None, **{"extras": None, **arguments})
        except TypeError as error:
            raise DefinitionError(
                f"PipesDriver: the arguments do not fit {type(client).__name__}.run ({error}). Give that "
                "method's arguments, except context."
            ) from None
        self._client, self._arguments = client, arguments
        self._ended: dict[str, dict[str, StepWork]] = {}
        """By run and step. A step finds its work here if an earlier step's launch has done it."""

    def forget(self, run_id: str) -> None:
        self._ended.pop(run_id, None)

    def perform(
        self, context: dg.AssetExecutionContext, env: Environment, definition: Definition, task: Task
    ) -> Iterator[Report]:
        asset, ended = context.assets_def, self._ended.setdefault(context.run.run_id, {})
        work = ended.get(asset.op.name)
        if work is None or context.retry_number:
            ((_, incremental),) = incremental_assets([asset]).values()
            work = StepWork(asset, incremental.io_manager_key, definition, task)
            ended[asset.op.name] = work  # Even if this step raises, no later launch may run it again.
            launched = [work, *followers(context, work, ended)] if _needs_spark(env, work) else []
            if launched:
                self._launch(context, env, launched)
            ended |= {each.asset.op.name: each for each in launched if each.has_ended}
        yield from work.reports
        if work.error:
            raise work.error

    def _launch(self, context: dg.AssetExecutionContext, env: Environment, works: Sequence[StepWork]) -> None:
        """Launch one driver for this step's work, and for that of the later steps in `works`.

        If the driver does not finish a later step's work, that step launches a driver of its own.
        """
        first, table = works[0], works[0].definition.table
        stages = {first.definition.owner: first.stage(context, env)}
        for work in works[1:]:
            with suppress(Exception):  # Its own step reports the error, such as a catalog that is down.
                if stages.keys() >= set(work.after):
                    stages[work.definition.owner] = work.stage(context, env)
        works = [work for work in works if work.definition.owner in stages]
        order = Order(
            stages=list(stages.values()),
            icdc_namespace=env.icdc_namespace,
            tuning=env.tuning_overrides,
            upkeep=env.does_upkeep,
        )
        arguments = _copied(self._arguments)
        extras = {messages.RUNTIME: identity.runtime(), messages.ORDER: order.model_dump(mode="json")}
        arguments["extras"] = {**(arguments.get("extras") or {}), **extras}
        context.log.info(f"Launching a driver for {', '.join(work.definition.table for work in works)}.")
        receiver, cause = _Receiver(context, works), None
        context.log.addFilter(receiver)
        try:
            with (
                dg.build_resources({"client": self._client}, context.instance) as resources,
                _restoring_readers(resources.client),
                interrupting_once_ended(context),
            ):
                resources.client.run(context=context, **arguments)
        except Exception as error:
            cause = error
        finally:
            context.log.removeFilter(receiver)
            dagster_internals.allow_missing_results(context)
        if not first.has_ended:
            first.has_ended, first.error = True, _no_result(env, table, cause)
        elif cause:
            context.log.warning(
                f"{table}: the driver failed after this asset's batches ({env.describe(cause)})."
            )


def _copied(arguments: Any) -> Any:
    """A copy of the dicts and lists among the arguments, as some clients add to them on each launch."""
    if type(arguments) is dict:
        return {key: _copied(value) for key, value in arguments.items()}
    return [_copied(each) for each in arguments] if type(arguments) is list else arguments


@contextmanager
def _restoring_readers(client: dg.PipesClient) -> Iterator[None]:
    """Make the client's message readers forget a launch when it ends.

    The CloudWatch reader keeps its job's log stream, and would replay that job's messages in the next launch.
    """
    readers = [vars(each) for each in vars(client).values() if isinstance(each, dg.PipesMessageReader)]
    before = _copied(readers)
    try:
        yield
    finally:
        for attributes, saved in zip(readers, before, strict=True):
            attributes.update(saved)


def _needs_spark(env: Environment, work: StepWork) -> bool:
    """Plan the first batch. If it is a no-op or a refusal, record that result in `work`."""
    if work.task.only_audits is not None:
        return True
    definition, request, backfill = work.task.arguments(work.definition, work.spec)
    plan = env.plan(definition, request, backfill)
    require_agreeing_sources(plan, None if definition.ignores_deletes else backfill)
    # If this process has a Spark session, the plan used its time zone, which may differ from the driver's.
    if plan.mode is Mode.REFUSED and not env.sessions.is_running:
        work.has_ended, work.error = True, FallbackError(plan.explanation)
    elif plan.mode is Mode.NOOP and not quarantine.is_behind(env, plan):
        pin_cursor(env, plan, is_sensor=True)
        work.reports += [BatchReport.of(Outcome.of_nothing(plan), work.spec, is_last=True), AuditReport()]
        work.has_ended = True
    return not work.has_ended


def _no_result(env: Environment, table: str, cause: Exception | None) -> IPSError:
    if cause:
        problem = f"failed ({env.describe(cause)}). See the driver's own output for the cause"
    else:
        problem = (
            "ended without a result. Check that its script calls run_driver, and opens Pipes with the "
            "message writer that the client reads"
        )
    return IPSError(f"{table}: the driver {problem}. The next run continues from the last published batch.")


class _Receiver(logging.Filter):
    """Takes the driver's reports out of the step's log. The client calls it, usually from another thread."""

    def __init__(self, context: dg.AssetExecutionContext, works: Sequence[StepWork]) -> None:
        super().__init__()
        self._context = context
        self._first = works[0]
        self._works = {work.definition.owner: work for work in works}

    def filter(self, record: logging.LogRecord) -> bool:
        if not (isinstance(record.msg, str) and record.msg.startswith(messages.PREFIX)):
            return True
        work = self._first
        try:
            asset, message = messages.decode(record.msg, self._definition_of)
            work = self._works[asset]
            if not work.has_ended:  # A cluster may run the whole job a second time.
                self._receive(work, message)
        except Exception as error:  # Raising would end the client's reader.
            work.has_ended, work.error = True, work.error or error
        return False

    def _definition_of(self, asset: str | None) -> Definition:
        return (self._works[asset] if asset else self._first).definition

    def _receive(self, work: StepWork, message: Message) -> None:
        if isinstance(message, BatchReport):
            for event in work.reporter(self._context).materializations(message):
                self._context.log_event(event)
            if message.is_last:
                work.reports = [replace(message, is_logged=True)]
        elif isinstance(message, AuditReport):
            work.reports = [*(each for each in work.reports if isinstance(each, BatchReport)), message]
        else:
            work.has_ended = True
            work.error = message.to_error() if isinstance(message, Failure) else None
