"""The driver's side: check that it is what the step expects, perform each stage, and report."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import dagster as dg
from dagster_pipes import PipesContext

from dagster_ips.assets import dagster_internals
from dagster_ips.assets.task import BatchReport, perform
from dagster_ips.batch.environment import Environment
from dagster_ips.errors import IPSError
from dagster_ips.iceberg.lake import redact
from dagster_ips.operations.project import Asset, Defs, Project, connect
from dagster_ips.operations.run_context import as_in_a_run
from dagster_ips.pipes import identity, messages
from dagster_ips.pipes.messages import Failure, LaunchStage, Message, Order, Success
from dagster_ips.pipes.secrets import in_environment, in_variables
from dagster_ips.spark.session import is_submitted

_REMEDY = "Nothing was changed. Deploy the same build, with the same settings, to Dagster and to the driver."
_CLEANUP_SECONDS = 5


def run_driver(defs: Defs, pipes: PipesContext) -> None:
    """Run the batches for which a `PipesDriver` has launched this process.

    A batch's error goes to its Dagster step, and is not raised here, so that the cluster does not run the
    job again by itself.

    Args:
        defs: The definitions that Dagster has loaded too.
        pipes: The result of `open_dagster_pipes`, with the loaders and the writer that the client needs.

    Returns:
        Nothing. Results, logs and errors go through `pipes`.

    Raises:
        IPSError: If the process was not launched by a `PipesDriver`.

    Example:
        ```python
        from dagster_pipes import open_dagster_pipes
        from my_project import defs

        import dagster_ips as ips

        if __name__ == "__main__":
            with open_dagster_pipes() as pipes:
                ips.run_driver(defs, pipes)
        ```
    """
    if messages.RUNTIME not in pipes.extras:
        raise IPSError(
            "run_driver: this process got no work from Dagster. Launch it through "
            "IPSIOManager(driver=PipesDriver(...)), and open Pipes with the loaders that the client needs."
        )
    channel = _Channel(pipes)
    try:
        if (expected := pipes.extras[messages.RUNTIME]) != identity.runtime():
            raise IPSError(f"The driver has {identity.runtime()}, and the step has {expected}. {_REMEDY}")
        order, project = Order.model_validate(pipes.extras[messages.ORDER]), Project(defs)
    except Exception as error:
        channel.send(None, Failure.of(error, channel.mask))
        return
    submitter, succeeded = _Submitter(), set[str]()
    for stage in order.stages:
        if not succeeded.issuperset(stage.after):
            continue
        try:
            (asset,) = project.select(stage.asset)
            owners = (asset.assets_def.op, *asset.resources.values())
            defaults = [each for owner in owners for each in dagster_internals.default_configs(owner)]
            channel.secrets.append([*in_variables([stage.config, stage.resource_config, defaults])])
            with connect(asset.resources[asset.incremental.io_manager_key]) as env:
                channel.secrets.append(env.lake.secrets)
                env = replace(
                    env,
                    log=channel.log,
                    run_id=pipes.run_id,
                    icdc_namespace=order.icdc_namespace,
                    tuning_overrides=order.tuning,
                    does_upkeep=order.upkeep,
                    before_publish=submitter.raise_if_gone,
                )
                _run_stage(env, asset, stage, channel)
        except Exception as error:
            submitter.raise_if_gone()
            channel.send(stage.asset, Failure.of(error, channel.mask))
        else:
            succeeded.add(stage.asset)
            channel.send(stage.asset, Success())


def _run_stage(env: Environment, asset: Asset, stage: LaunchStage, channel: _Channel) -> None:
    spec = asset.assets_def.get_asset_spec()

    def use(given: Mapping[str, Any]) -> None:
        definition = asset.incremental.definition_for(given)
        found = identity.of_asset(env, definition, spec)
        for difference in (what for what, value in stage.identity.items() if found.get(what) != value):
            raise IPSError(
                f"{definition.table}: compared with the step, the driver has {difference}. {_REMEDY}"
            )
        context: dg.AssetExecutionContext | None = given.get("context")
        if context:
            context.log.addFilter(channel.divert)
        try:
            for report in perform(env, definition, spec, asset.incremental.bind(given), stage.task):
                if context and isinstance(report, BatchReport):
                    added = messages.masked(dagster_internals.added_metadata(context), channel.mask)
                    report = replace(report, metadata={**report.metadata, **added})
                channel.send(stage.asset, report)
        finally:
            if context:
                context.log.removeFilter(channel.divert)

    as_in_a_run(
        env,
        asset,
        stage.config,
        use,
        resource_config=stage.resource_config,
        tags=stage.task.tags,
        run_id=env.run_id,
    )


class _Channel(logging.Handler):
    """Sends reports and log lines to the step. Secrets are masked here, before a service stores the lines."""

    def __init__(self, pipes: PipesContext) -> None:
        super().__init__()
        self._pipes = pipes
        self.secrets = [in_environment()]
        """Each catalog's list grows when a source's catalog is opened."""
        self.log = logging.Logger("dagster_ips")
        self.log.addHandler(self)

    def mask(self, text: str) -> str:
        return redact(text, (secret for each in self.secrets for secret in each))

    def emit(self, record: logging.LogRecord) -> None:
        self._pipes.log.log(record.levelno, self.mask(self.format(record)))

    def divert(self, record: logging.LogRecord) -> bool:
        """A filter for a Dagster log. As a handler, the channel would get lines with Dagster's prefix."""
        self.emit(record)
        return False

    def send(self, asset: str | None, message: Message) -> None:
        # At this level, no setting of Dagster's drops the line.
        self._pipes.log.critical(messages.encode(asset, message))


class _Submitter:
    """Ends this process with the JVM of `spark-submit`, which would leave it running when it is stopped."""

    def __init__(self) -> None:
        self._parent = os.getppid() if is_submitted() else None
        if self._parent:
            threading.Thread(target=self._watch, name="dagster-ips-submitter", daemon=True).start()

    def raise_if_gone(self) -> None:
        if self._parent not in (None, os.getppid()):
            raise SystemExit("spark-submit has ended, so the driver publishes nothing more.")

    def _watch(self) -> None:
        while os.getppid() == self._parent:
            time.sleep(1)
        time.sleep(_CLEANUP_SECONDS)
        os._exit(1)
