"""Which errors are worth another try, and how long to wait. Errors are known by type, never by message."""

from __future__ import annotations

import errno
from collections.abc import Callable

from tenacity import (
    Retrying,
    retry_if_exception,
    stop_after_attempt,
    stop_after_delay,
    wait_exponential,
    wait_random_exponential,
)

from dagster_ips.iceberg.table import TableState

BUGS = (LookupError, TypeError, AttributeError, NameError, ArithmeticError, AssertionError, RecursionError)
"""Errors that come from code, and say nothing about the catalog."""

# By package and class name, as most of these packages are optional.
_TRANSIENT = {
    "pyiceberg": {
        "ServerError",
        "ServiceUnavailableError",
        "TooManyRequestsError",
        "CommitStateUnknownException",
        "AuthorizationExpiredError",
    },
    # IntegrityError: two clients created one namespace at once.
    "sqlalchemy": {"OperationalError", "InterfaceError", "TimeoutError", "IntegrityError"},
    "thrift": {"TTransportException"},
    "botocore": {"ConnectionError", "HTTPClientError", "IncompleteReadError"},
    "urllib3": {"ProtocolError", "TimeoutError"},
    "aiohttp": {"ClientConnectionError", "ClientPayloadError"},
    "azure": {"ServiceRequestError", "ServiceResponseError"},
    "google": {"ServerError", "TooManyRequests", "TransportError"},
}
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, ValueError)


def is_transient(error: BaseException) -> bool:
    """Whether the error is an outage or throttling of a catalog or its storage."""
    if any(k.__name__ in _TRANSIENT.get(k.__module__.partition(".")[0], ()) for k in type(error).__mro__):
        return True
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", None)
    if isinstance(response, dict):  # From botocore.
        is_throttled = response.get("Error", {}).get("Code") in (
            "ThrottlingException",
            "OperationTimeoutException",
        )
        status = 429 if is_throttled else response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if status is not None:
        return bool(status in (408, 429) or status >= 500)
    # PyArrow raises a plain OSError for any failure of an object store.
    is_io = isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EROFS, errno.ENAMETOOLONG)
    return is_io and not isinstance(error, _LASTING)


def for_outage(timeout_seconds: float) -> Retrying:
    return Retrying(
        retry=retry_if_exception(is_transient),
        wait=wait_exponential(0.1, max=3),
        stop=stop_after_delay(timeout_seconds),
        reraise=True,
    )


def for_conflict(should_retry: Callable[[BaseException], bool], attempts: int) -> Retrying:
    return Retrying(
        retry=retry_if_exception(should_retry),
        wait=wait_random_exponential(0.1, max=5),
        stop=stop_after_attempt(attempts),
        reraise=True,
    )


def for_commit(should_retry: Callable[[BaseException], bool], table: TableState) -> Retrying:
    """By the table's `commit.retry.*`. The defaults try sooner and more often than Java's."""

    def seconds(key: str, default_ms: int) -> float:
        return table.int_property(f"commit.retry.{key}", default_ms) / 1000

    shortest = seconds("min-wait-ms", 20)
    return Retrying(
        retry=retry_if_exception(should_retry),
        wait=wait_random_exponential(shortest, min=shortest, max=seconds("max-wait-ms", 3000)),
        stop=stop_after_attempt(table.int_property("commit.retry.num-retries", 9) + 1)
        | stop_after_delay(seconds("total-timeout-ms", 1_800_000)),
        reraise=True,
    )
