"""Keep secrets out of what Pipes carries, which a service may show in a job's arguments and logs."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from dagster_ips.spark.config.settings import SECRET_NAMES

# A variable such as TOKENIZERS_PARALLELISM=false is only named like a secret.
_SHORTEST_SECRET = 8
# Masking a value such as 1 or dev would garble every line.
_SHORTEST_VALUE = 5


def in_environment() -> Sequence[str]:
    """The values of the environment variables that are named like a secret."""
    named = (value for name, value in os.environ.items() if re.search(SECRET_NAMES, name))
    return [value for value in named if len(value) >= _SHORTEST_SECRET]


def in_variables(config: Any) -> Iterator[str]:
    """The values of the environment variables that config names, whatever they are called."""
    if isinstance(config, Mapping) and set(config) == {"env"} and isinstance(config["env"], str):
        value = os.environ.get(config["env"], "")
        if len(value) >= _SHORTEST_VALUE:
            yield value
    elif isinstance(config, Mapping | list):
        for each in config.values() if isinstance(config, Mapping) else config:
            yield from in_variables(each)


def without(secrets: Sequence[str], config: Any, on_drop: Callable[[str], None]) -> Any:
    """Run config or tags, without the fields that are named like a secret or that hold one of `secrets`.

    A number, a flag and the name of an environment variable are no secrets.
    """
    if isinstance(config, list):
        return [without(secrets, each, on_drop) for each in config]
    if not isinstance(config, Mapping):
        return config
    kept = {}
    for name, value in config.items():
        texts = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)]
        if not _has_text(value):
            kept[name] = value
        elif re.search(SECRET_NAMES, str(name)) or any(
            secret in text for text in texts for secret in secrets
        ):
            on_drop(str(name))
        else:
            kept[name] = without(secrets, value, on_drop)
    return kept


def _has_text(value: Any) -> bool:
    if isinstance(value, Mapping):
        return set(value) != {"env"} and any(map(_has_text, value.values()))
    return (
        any(map(_has_text, value)) if isinstance(value, list) else not isinstance(value, int | float | None)
    )
