"""Keep a stream's passwords out of its errors. Spark hides a source's options, so patterns are matched."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from dagster_ips.batch.environment import Environment
from dagster_ips.errors import IPSError

_SECRETS = (
    r"""(?i)((?:password|secret|token|credentials?|user\.info)[\w.-]*\s*(?:=|->)\s*)("[^"]*"|'[^']*'|\S+)""",
    r"(://)[^/@:\s]*:[^@\s]*(?=@)",
    # Kafka quotes the word at which a login's settings stop making sense, which may be the password.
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
