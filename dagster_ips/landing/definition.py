"""What a landing asset is, in plain values."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, FiniteFloat

from dagster_ips.arguments import check_table_name, check_upkeep_switch, validate
from dagster_ips.errors import DefinitionError
from dagster_ips.spark.partition_spec import PartitionField


@dataclass(frozen=True)
class Landing:
    """The validated arguments of `landing_asset`."""

    table: str
    partition_by: tuple[str, ...]
    checkpoint: str
    table_properties: Mapping[str, str]
    run_seconds: Annotated[FiniteFloat, Field(gt=0)] | None
    trigger_seconds: Annotated[FiniteFloat, Field(ge=0)]

    def __post_init__(self) -> None:
        check_table_name(self.table)
        check_upkeep_switch(self.table, self.table_properties)
        validate(self.table, Landing, run_seconds=self.run_seconds, trigger_seconds=self.trigger_seconds)
        if not self.partition_by or not all(isinstance(p, str) and p.strip() for p in self.partition_by):
            raise DefinitionError(
                f"{self.table}: partition_by names no column. Give it the event time, as in "
                "['hours(event_ts)']."
            )
        if len({PartitionField.parse(self.table, text) for text in self.partition_by}) < len(
            self.partition_by
        ):
            raise DefinitionError(
                f"{self.table}: partition_by has one field twice ({list(self.partition_by)}). Remove one."
            )

    @property
    def shown_checkpoint(self) -> str:
        """The checkpoint for messages, with any credentials in its URI redacted."""
        return re.sub(r"(?<=://)[^/@:]*:[^@]*@", "***@", self.checkpoint)
