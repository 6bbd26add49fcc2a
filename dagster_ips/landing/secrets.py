"""Redact passwords from a stream's errors. Spark does not expose a source's options, so patterns are used."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from dagster_ips.batch.environment import Environment
from dagster_ips.errors import IPSError

_SECRETS = (
    r"""(?i)((?:password|secret|token|credentials?|user\.info)[\w.-]*\s*(?:=|->)\s*)("[^"]*"|'[^']*'|\S+)""",
    r"(://)[^/@:\s]*:[^@\s]*(?=@)",
    # Kafka's error quotes the token at which it failed to parse the JAAS config, which may be the password.
    r"(')[^\n]*?(?=' in JAAS config)",
)


def redact_secrets(text: str) -> str:
    for pattern in _SECRETS:
        text = re.sub(pattern, r"\1***", text)
    return text


@contextmanager
def without_secrets(env: Environment, table: str) -> Iterator[None]:
    try:
        with env.translating_errors(table):
            yield
    except IPSError as error:
        error.args = (redact_secrets(str(error)),)
        raise
