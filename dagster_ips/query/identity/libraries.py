"""Tell installed libraries from the user's own modules, and find a library's version without importing it."""

from __future__ import annotations

import importlib.util
import re
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata

from dagster_ips.iceberg.schema import digest

FRAMEWORKS = frozenset({"dagster", "dagster_ips", "dagster_pyspark", "py4j", "pyspark"})
"""Packages whose version is left out of digests. A cursor records Spark's version separately."""


def package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


def is_installed(module: str) -> bool:
    """Whether the module is in the standard library or in `site-packages`."""
    return package_of(module) in sys.stdlib_module_names or "-packages" in file_of(module)


def file_of(module: str) -> str:
    """The module's file or, if the module is not imported, its package's. Empty if there is none."""
    if module in sys.modules:
        return getattr(sys.modules[module], "__file__", None) or ""
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(package_of(module)):
            return spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    return ""


def installed_version(package: str) -> str | None:
    """A digest of the package's files and of its dependencies' versions. `None` if no installer knows it."""
    found = _distribution(package)
    if found is None:
        names = _distributions_by_package().get(package, ())
        found = next(filter(None, map(_distribution, sorted(names))), None)
    if found is None:
        return None
    # RECORD has a hash of each file, so it also shows a new build under the same version.
    records = (found.read_text("RECORD") or "").splitlines()
    files = sorted(line for line in records if line.startswith(package) and ".py,sha" in line)
    versions, unread = {found.name: found.version}, [found]
    while unread:
        for requirement in unread.pop().requires or ():
            name = re.split(r"[^\w.-]", requirement, maxsplit=1)[0]
            is_wanted = "extra" not in requirement.partition(";")[2] and name not in versions
            if is_wanted and name.replace("-", "_") not in FRAMEWORKS and (needed := _distribution(name)):
                versions[name] = needed.version
                unread.append(needed)
    return digest([files, versions])


def _distribution(name: str) -> metadata.Distribution | None:
    try:
        return metadata.distribution(name)
    except (metadata.PackageNotFoundError, ValueError):
        return None


_distributions_by_package = cache(metadata.packages_distributions)
