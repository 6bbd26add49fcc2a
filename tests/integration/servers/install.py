"""Install what the servers need, once, into a cache outside the repository."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dagster-ips"


def run(*command: str | Path, cwd: Path | None = None, user: str | None = None) -> str:
    """Run a program to its end and return its output, which a failure shows."""
    if not shutil.which(command[0]):
        raise RuntimeError(f"The integration tests need {command[0]}, which is not on the PATH.")
    done = subprocess.run(command, cwd=cwd, user=user, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}")
    return done.stdout


def cached(name: str, recipe: Sequence[str], build: Callable[[Path], object]) -> Path:
    """A folder that `build` filled. A changed recipe, or a build that died, starts afresh."""
    folder = CACHE / f"{name}-{hashlib.sha256(repr(list(recipe)).encode()).hexdigest()[:10]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            (folder / ".complete").touch()
    return folder


def maven_jars(name: str, coordinates: Sequence[str], *, transitive: bool = True) -> list[Path]:
    """The jars of `group:artifact:version[:classifier]` coordinates."""

    def build(folder: Path) -> None:
        dependencies = "".join(_dependency(each, transitive) for each in coordinates)
        (folder / "pom.xml").write_text(
            "<project><modelVersion>4.0.0</modelVersion><groupId>tests</groupId>"
            f"<artifactId>{name}</artifactId><version>0</version>"
            f"<dependencies>{dependencies}</dependencies></project>"
        )
        run("mvn", "--batch-mode", "-q", "dependency:copy-dependencies", "-DoutputDirectory=lib", cwd=folder)

    return sorted((cached(name, [*coordinates, str(transitive)], build) / "lib").glob("*.jar"))


def _dependency(coordinates: str, transitive: bool) -> str:
    parts = zip(("groupId", "artifactId", "version", "classifier"), coordinates.split(":"), strict=False)
    fields = "".join(f"<{tag}>{value}</{tag}>" for tag, value in parts)
    if not transitive:
        fields += (
            "<exclusions><exclusion><groupId>*</groupId><artifactId>*</artifactId></exclusion></exclusions>"
        )
    return f"<dependency>{fields}</dependency>"


def maven_archive(name: str, coordinates: str) -> Path:
    """The folder that a `group:artifact:version:tar.gz:classifier` archive unpacks to."""

    def build(folder: Path) -> None:
        options = f"-Dartifact={coordinates}", "-DoutputDirectory=."
        run("mvn", "--batch-mode", "-q", "dependency:copy", *options, cwd=folder)
        (archive,) = folder.glob("*.tar.gz")
        run("tar", "--extract", "--strip-components=1", "--file", archive, cwd=folder)
        archive.unlink()

    return cached(name, [coordinates], build)


def conda_programs(package: str) -> Path:
    """The folder of a conda-forge package's programs."""

    def build(folder: Path) -> None:
        run("micromamba", "create", "--yes", "--prefix", folder / "env", "--channel", "conda-forge", package)

    return cached(package, [package], build) / "env" / "bin"


def pyspark_folder(version: str) -> Path:
    """A folder that holds another release of PySpark, to put first on PYTHONPATH."""

    def build(folder: Path) -> None:
        install = (sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable)
        run(*install, "--target", folder, f"pyspark=={version}")

    return cached(f"pyspark-{version}", [version], build)
