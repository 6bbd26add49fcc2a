"""The names of pins and staging branches. A name holds all that `clean` needs to find the ref's owner."""

from __future__ import annotations

import re
import time
import uuid
from dataclasses import dataclass
from urllib.parse import quote, unquote

from dagster_ips.iceberg.schema import digest
from dagster_ips.iceberg.table import TableState

_PIN = re.compile(r"ips-pin:([^:]*):([^:]*):([^:]*):(-?\d+)(?::([^:]+))?")
_BRANCH = re.compile(r"ips_staged_([0-9a-f]{8})_(\d+)_([0-9a-f]*)_[0-9a-f]{6}")


@dataclass(frozen=True)
class Pin:
    """A tag on a source that keeps the snapshot of one cursor from expiring."""

    target: str
    owner: str
    source: str
    snapshot: int
    catalog: str | None = None
    """The target's catalog, if that is not the source's."""

    @property
    def name(self) -> str:
        parts = (quote(part, safe="/") for part in (self.target, self.owner, self.source))
        catalog = f":{quote(self.catalog, safe='')}" if self.catalog else ""
        return f"ips-pin:{':'.join(parts)}:{self.snapshot}{catalog}"


def pins(table: TableState) -> list[Pin]:
    found = filter(None, map(_PIN.fullmatch, table.refs))
    return [
        Pin(unquote(m[1]), unquote(m[2]), unquote(m[3]), int(m[4]), m[5] and unquote(m[5])) for m in found
    ]


@dataclass(frozen=True)
class StagingBranch:
    """A branch on a target that holds one batch until the batch is published."""

    name: str
    owner_digest: str
    created_ms: int
    run_id: str | None

    def belongs_to(self, *owners: str) -> bool:
        return any(self.owner_digest == digest(owner)[:8] for owner in owners)


def new_branch(owner: str, run_id: str | None) -> str:
    run = (run_id or "").replace("-", "")
    run = run if re.fullmatch(r"[0-9a-f]{32}", run) else ""
    return f"ips_staged_{digest(owner)[:8]}_{int(time.time() * 1000)}_{run}_{uuid.uuid4().hex[:6]}"


def staging_branches(table: TableState) -> list[StagingBranch]:
    found = filter(None, map(_BRANCH.fullmatch, table.refs))
    return [StagingBranch(m[0], m[1], int(m[2]), str(uuid.UUID(m[3])) if m[3] else None) for m in found]
