"""Re-execution replays a run's stale config, which must repeat nothing and lose nothing."""

import os
from pathlib import Path

import dagster as dg
import pyarrow as pa

import dagster_ips as ips
from tests.lake import QUIET


def job():
    folder = Path(os.environ["REEXECUTION_FOLDER"])
    source = ips.iceberg_source("raw.ids")

    @ips.incremental_asset("out.cursor", sources={"ids": source}, strategy=ips.ExternalWrite())
    def export(ids: ips.Changes):
        with (folder / "delivered").open("a") as file:
            file.write(f"{ids.from_snapshot} {ids.to_snapshot}\n")
        if (folder / "broken").exists():
            raise OSError

    resources = {"ips": ips.IPSIOManager(catalog=ips.IcebergCatalog.local(folder))}
    jobs = [dg.define_asset_job("export", executor_def=dg.in_process_executor)]
    return dg.Definitions([source, export], jobs=jobs, resources=resources).resolve_job_def("export")


def test_a_failed_run_is_finished_by_re_execution_and_a_second_one_does_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("REEXECUTION_FOLDER", str(tmp_path))
    catalog, rows = ips.IcebergCatalog.local(tmp_path).load(), pa.table({"id": [1]})
    catalog.create_namespace("raw")
    table = catalog.create_table("raw.ids", rows.schema)
    table.append(rows)
    first = table.current_snapshot().snapshot_id
    config = {**QUIET, "ops": {"out__cursor": {"inputs": {"ids": {"to_snapshot": str(first)}}}}}
    (tmp_path / "broken").touch()

    with dg.instance_for_test() as instance:
        failed = dg.execute_job(dg.reconstructable(job), instance, run_config=config)
        assert not failed.success
        (tmp_path / "broken").unlink()
        table.append(rows)
        for _ in range(2):
            again = dg.ReexecutionOptions.from_failure(failed.run_id, instance)
            assert dg.execute_job(dg.reconstructable(job), instance, reexecution_options=again).success

    assert (tmp_path / "delivered").read_text().splitlines() == [f"None {first}"] * 2
