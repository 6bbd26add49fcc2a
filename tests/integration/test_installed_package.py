"""The package as a user gets it: installed outside the checkout, with none of the development tools."""

import os
import re
import subprocess
import sys
import zipfile
from datetime import date
from pathlib import Path

import pytest

from tests.integration.servers.process import ENVIRONMENT

CHECKOUT = Path(__file__).resolve().parents[2]
UV = Path(sys.executable).with_name("uv")


def run(*command: str | Path, cwd: Path) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | ENVIRONMENT
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Built from the source distribution, so that both are known to be whole."""
    dist = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--python", sys.executable, "--out-dir", dist, cwd=CHECKOUT)
    (wheel,) = dist.glob("*.whl")
    return wheel


def test_the_wheel_holds_every_file_of_the_package_and_nothing_else(wheel: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = (path for path in (CHECKOUT / "dagster_ips").rglob("*") if path.is_file())
    assert packed == {path.relative_to(CHECKOUT).as_posix() for path in files if path.suffix != ".pyc"}


@pytest.mark.matrix
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_package_runs_the_readme_example(origin: str, wheel: Path, tmp_path: Path) -> None:
    requirement = wheel if origin == "wheel" else f"git+{CHECKOUT.as_uri()}"
    scripts, lock = tmp_path / "venv" / "bin", CHECKOUT / "requirements.lock"
    run(UV, "venv", "--python", sys.executable, "venv", cwd=tmp_path)
    run(UV, "pip", "install", "--python", scripts / "python", "--constraint", lock, requirement, cwd=tmp_path)
    example = re.findall(r"```python\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL)[0]
    (tmp_path / "example.py").write_text(example)

    printed = run(scripts / "python", "example.py", cwd=tmp_path)

    totals = [{"day": date(2026, 1, 1), "seconds": 120}, {"day": date(2026, 1, 30), "seconds": 60}]
    assert str(totals) in printed
    assert "verify" in run(scripts / "dagster-ips", "--help", cwd=tmp_path)
