"""What the step sends to the driver, and what the driver sends back.

The driver's reports travel as log lines with a prefix. Every Pipes client passes those on as they arrive,
whereas it hands over custom messages only at the end, and not at all if the driver was killed.
"""

from __future__ import annotations

import json
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

import dagster as dg
from dagster_pipes import decode_param, encode_param
from pydantic import BaseModel

from dagster_ips import errors
from dagster_ips.assets.task import AuditReport, BatchReport, Report, Task
from dagster_ips.batch.decide.decision import Mode
from dagster_ips.batch.definition import Definition
from dagster_ips.spark.audits import AuditResult
from dagster_ips.spark.row_counts import PartitionValues, RowCounts

# Another version of the library must understand these three, and a `Failure`, in order to refuse.
RUNTIME, ORDER = "dagster_ips_runtime", "dagster_ips_order"
"""The keys of Pipes' extras."""
PREFIX = "dagster-ips report: "


class LaunchStage(BaseModel):
    """One asset's part of a launch."""

    asset: str
    task: Task
    identity: Mapping[str, str]
    after: Sequence[str] = ()
    """The earlier stages that must have succeeded."""
    config: Any = None
    resource_config: Mapping[str, Any] = {}


class Order(BaseModel):
    """One launch. The other fields are those of the step's IO manager, which run config may have set."""

    stages: Sequence[LaunchStage]
    icdc_namespace: str
    tuning: Mapping[str, int]
    upkeep: bool


class DriverTraceback(Exception):
    """The stack of an error in the driver."""


@dataclass(frozen=True)
class Failure:
    """The error that ended a stage."""

    name: str
    message: str
    stack: str = ""
    is_from_library: bool = True
    dagster_arguments: Mapping[str, Any] | None = None
    """The arguments of Dagster's `Failure` or `RetryRequested`, which control retries."""

    @classmethod
    def of(cls, error: Exception, mask: Callable[[str], str]) -> Failure:
        name = type(error).__name__
        arguments: dict[str, Any] | None = None
        if isinstance(error, dg.RetryRequested):
            name = "RetryRequested"
            arguments = {"max_retries": error.max_retries, "seconds_to_wait": error.seconds_to_wait}
        elif isinstance(error, dg.Failure):
            name = "Failure"
            arguments = {
                "description": error.description and mask(error.description),
                "allow_retries": error.allow_retries,
                "metadata": _encode_metadata(masked(error.metadata, mask)),
            }
        stack = mask("".join(traceback.format_exception(error)))
        return cls(name, mask(str(error)), stack, isinstance(error, errors.IPSError), arguments)

    def to_error(self) -> Exception:
        """An error with the name and message that a run in the step would show."""
        error: Exception
        if (arguments := self.dagster_arguments) and self.name == "Failure":
            error = dg.Failure(**{**arguments, "metadata": _decode_metadata(arguments["metadata"])})
        elif arguments:
            error = dg.RetryRequested(**arguments)
        elif self.is_from_library:
            known = getattr(errors, self.name, None)
            error = (known or type(self.name, (errors.IPSError,), {}))(self.message)
        else:
            error = type(self.name, (Exception,), {"__module__": "builtins"})(self.message)
        error.__cause__ = DriverTraceback(self.stack) if self.stack else None
        return error


@dataclass(frozen=True)
class Success:
    """The end of a stage that did not fail."""


Message = Report | Failure | Success


def encode(asset: str | None, message: Message) -> str:
    """A log line. With no asset, the message is for the step that launched the driver."""
    fields: dict[str, Any]
    if isinstance(message, BatchReport):
        fields = {
            **vars(message),
            "mode": message.mode.value,
            "metadata": _encode_metadata(message.metadata),
            "changed_values": _encode_values(message.changed_values),
        }
    elif isinstance(message, AuditReport):
        fields = {
            **vars(message),
            "results": [{**vars(result), "audit": result.audit.name} for result in message.results],
            "blocked_values": _encode_values(message.blocked_values),
        }
    else:
        fields = asdict(message)
    return PREFIX + encode_param([asset, type(message).__name__, fields])


def decode(line: str, definition_of: Callable[[str | None], Definition]) -> tuple[str, Message]:
    """The asset and the message of a log line."""
    asset, kind, fields = decode_param(line.removeprefix(PREFIX))
    definition = definition_of(asset)
    message: Message
    if kind == BatchReport.__name__:
        message = replace(
            BatchReport(**fields),
            mode=Mode(fields["mode"]),
            metadata=_decode_metadata(fields["metadata"]),
            changed_values=_decode_values(fields["changed_values"]),
        )
    elif kind == AuditReport.__name__:
        audits = {audit.name: audit for audit in definition.output.audits} if definition.output else {}
        results = [AuditResult(**{**each, "audit": audits[each["audit"]]}) for each in fields["results"]]
        message = AuditReport(results, fields["blocked_branch"], _decode_values(fields["blocked_values"]))
    else:
        message = Failure(**fields) if kind == Failure.__name__ else Success()
    return definition.owner, message


def masked(metadata: Mapping[str, Any], mask: Callable[[str], str]) -> Mapping[str, Any]:
    """Metadata of any type, with the secrets in its text masked."""

    def walk(value: Any) -> Any:
        if isinstance(value, dict):  # Dagster's serializer keeps types under keys such as __class__.
            return {key: each if key.startswith("__") else walk(each) for key, each in value.items()}
        if isinstance(value, list):
            return [walk(each) for each in value]
        return mask(value) if isinstance(value, str) else value

    return _decode_metadata(json.dumps(walk(json.loads(_encode_metadata(metadata)))))


def _encode_metadata(metadata: Mapping[str, Any]) -> str:
    return dg.serialize_value(dg.AssetMaterialization("any", metadata=metadata))


def _decode_metadata(text: str) -> Mapping[str, Any]:
    return dg.deserialize_value(text, dg.AssetMaterialization).metadata


def _encode_values(values: PartitionValues | None) -> dict[str, Any] | None:
    """The counts become a list, as JSON would turn their keys into strings."""
    if values is None:
        return None
    return {**vars(values), "counts": [[value, *astuple(rows)] for value, rows in values.counts.items()]}


def _decode_values(fields: Mapping[str, Any] | None) -> PartitionValues | None:
    if fields is None:
        return None
    counts = {value: RowCounts(*numbers) for value, *numbers in fields["counts"]}
    return replace(PartitionValues(**fields), counts=counts)
