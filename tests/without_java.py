"""Run Python, such as a docs page's examples, in a process that could not start a JVM."""

import os
import re
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (CHECKOUT / "docs" / page).read_text(), re.DOTALL)


def run_without_java(folder, *code):
    """Returns what the code printed."""
    nowhere = str(folder / "no-java")
    done = subprocess.run(
        [sys.executable, "-c", "\n".join(code)],
        cwd=folder,
        env={**os.environ, "JAVA_HOME": nowhere, "PATH": nowhere},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
