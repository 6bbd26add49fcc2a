"""Which errors to retry, and with what backoff. Errors are matched by type, never by message."""

from __future__ import annotations

import errno
from collections.abc import Callable
from functools import partial

import tenacity
from tenacity import Retrying

from dagster_ips.iceberg.table import TableState

PROGRAMMING_ERRORS = (
    LookupError,
    TypeError,
    AttributeError,
    NameError,
    ArithmeticError,
    AssertionError,
    RecursionError,
)
"""Errors that indicate a bug, and not a problem with the catalog."""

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
_AWS_THROTTLING = ("ThrottlingException", "OperationTimeoutException")
_PERMANENT = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, ValueError)


def is_transient(error: BaseException) -> bool:
    """Whether the error is an outage or throttling of a catalog or its storage."""
    if any(k.__name__ in _TRANSIENT.get(k.__module__.partition(".")[0], ()) for k in type(error).__mro__):
        return True
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", None)
    if isinstance(response, dict):  # From botocore.
        is_throttled = response.get("Error", {}).get("Code") in _AWS_THROTTLING
        status = 429 if is_throttled else response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if status is not None:
        return bool(status in (408, 429) or status >= 500)
    # PyArrow raises a plain OSError for any failure of an object store.
    is_io = isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EROFS, errno.ENAMETOOLONG)
    return is_io and not isinstance(error, _PERMANENT)


_retrying = partial(Retrying, reraise=True)


def for_outage(timeout_seconds: float) -> Retrying:
    """Retry transient errors with exponential backoff, until the timeout."""
    wait, stop = tenacity.wait_exponential(0.1, max=3), tenacity.stop_after_delay(timeout_seconds)
    return _retrying(retry=tenacity.retry_if_exception(is_transient), wait=wait, stop=stop)


def for_conflict(should_retry: Callable[[BaseException], bool], attempts: int) -> Retrying:
    """Retry with jittered backoff, so that two writers do not collide again."""
    wait, stop = tenacity.wait_random_exponential(0.1, max=5), tenacity.stop_after_attempt(attempts)
    return _retrying(retry=tenacity.retry_if_exception(should_retry), wait=wait, stop=stop)


def for_commit(should_retry: Callable[[BaseException], bool], table: TableState) -> Retrying:
    """Retry by the table's `commit.retry.*`. The defaults retry sooner and more often than Java's."""

    def seconds(key: str, default_ms: int) -> float:
        return table.int_property(f"commit.retry.{key}", default_ms) / 1000

    min_wait = seconds("min-wait-ms", 20)
    wait = tenacity.wait_random_exponential(min_wait, min=min_wait, max=seconds("max-wait-ms", 3000))
    attempts = tenacity.stop_after_attempt(table.int_property("commit.retry.num-retries", 9) + 1)
    timeout = tenacity.stop_after_delay(seconds("total-timeout-ms", 1_800_000))
    return _retrying(retry=tenacity.retry_if_exception(should_retry), wait=wait, stop=attempts | timeout)
