"""`make demo-dbt`: a dbt project on real dbt-spark, whose tables are compared with dbt's own full refresh."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.integration.servers.process import ENVIRONMENT, SMALL_JVM
from tests.without_java import CHECKOUT


def test_every_table_equals_dbts_full_refresh_after_each_change(tmp_path):
    environment = {
        **os.environ,
        **ENVIRONMENT,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "JAVA_TOOL_OPTIONS": " ".join([os.environ.get("JAVA_TOOL_OPTIONS", ""), *SMALL_JVM]),
    }
    command = [sys.executable, "-m", "example_project.dbt_demo", tmp_path]
    done = subprocess.run(command, cwd=CHECKOUT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-6000:]
    _, _, takeover, late_order, new_column = done.stdout.split("\n\n")
    assert "calendar stays with dbt: its Jinja runs a query" in takeover
    assert re.findall(r"^  \w+ +(incremental|full) ", late_order, re.MULTILINE) == ["incremental"] * 4
    assert "check not_null_customers_region: WARN" in new_column
    assert [part.count("equals dbt's full refresh") for part in (late_order, new_column)] == [5, 5]
