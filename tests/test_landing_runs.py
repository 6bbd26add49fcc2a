"""Landing runs that last: reports, takeovers, cancellation and failures."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import dagster as dg
import pytest
from pyspark.sql import functions as F

from dagster_ips import IPSError
from dagster_ips.errors import CheckpointError
from dagster_ips.landing import epochs
from dagster_ips.landing.secrets import redact_secrets
from tests import faults
from tests.inbox import bury_history, rows_reported, wait_until


def test_a_set_time_shorter_than_a_batch_still_lands_it(inbox):
    inbox.send(0, 1)
    run = inbox.land(run_seconds=0.01)
    assert [event.metadata["dagster_ips/rows_landed"].value for event in run.events] == [2, 0]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_rollback_or_replacement_under_a_landing_run_fails_it_and_later_ones(lake, inbox, is_replaced):
    inbox.send()
    with ThreadPoolExecutor() as pool:
        run = pool.submit(inbox.land, run_seconds=120, trigger_seconds=0.1)
        wait_until(lambda: rows_reported(lake) == [1])
        first = lake.head("raw")
        inbox.send()
        wait_until(lambda: rows_reported(lake) == [1, 1])
        if is_replaced:
            lake.sql(
                "REPLACE TABLE @raw USING iceberg PARTITIONED BY (hours(ts)) AS FROM @raw SELECT * LIMIT 0"
            )
        else:
            lake.rollback("raw", first)
        inbox.send()
        cause = "replaced or rolled back" if is_replaced else f"rolled back to snapshot {first}"
        with pytest.raises(CheckpointError, match=f"{cause} while a run was landing"):
            run.result()
    bury_history(lake)
    assert cause in inbox.refusal()
    inbox.send()
    inbox.adopt()
    assert (inbox.land()["rows_landed"], inbox.ids()) == (0, [2, 3] if is_replaced else [0, 2, 3])


def test_of_two_runs_that_start_together_the_first_to_claim_the_table_keeps_it(lake, inbox):
    def other_run():
        inbox.land()
        inbox.send()

    inbox.send()
    with faults.at("landing checked", other_run):
        assert (inbox.land()["rows_landed"], inbox.ids()) == (0, [0])
    assert (inbox.land()["rows_landed"], inbox.ids()) == (1, [0, 1])


def test_a_run_reports_each_batch_as_it_lands_and_stops_when_cancelled(lake, inbox):
    def feed_then_cancel():
        wait_until(lambda: rows_reported(lake) == [1])
        inbox.send(0, 1)
        wait_until(lambda: rows_reported(lake) == [1, 2])
        os.kill(os.getpid(), signal.SIGINT)
        return time.monotonic()

    inbox.send()
    with ThreadPoolExecutor() as pool:
        cancelled = pool.submit(feed_then_cancel)
        with pytest.raises(dg.DagsterExecutionInterruptedError):
            inbox.land(run_seconds=120, trigger_seconds=0.1)
    assert time.monotonic() - cancelled.result() < 60  # The run did not wait for its 120 seconds.
    assert epochs.read_binding(lake.state("raw")).run is None
    assert inbox.ids() == [0, 1, 2]


def test_a_run_that_is_cancelled_while_dagster_records_a_batch_stops_its_query(lake, inbox, monkeypatch):
    def record(instance, event, original=dg.DagsterInstance.handle_new_event, **options):
        original(instance, event, **options)
        if event.dagster_event and event.dagster_event.is_step_materialization:
            os.kill(os.getpid(), signal.SIGINT)

    inbox.send()
    monkeypatch.setattr(dg.DagsterInstance, "handle_new_event", record)
    with pytest.raises(dg.DagsterExecutionInterruptedError):
        inbox.land(run_seconds=120, trigger_seconds=0.1)
    assert lake.spark.streams.active == []
    assert (epochs.read_binding(lake.state("raw")).run, inbox.ids()) == (None, [0])


def test_a_newer_run_takes_over_from_one_that_is_still_landing(lake, inbox):
    inbox.send()
    with ThreadPoolExecutor() as pool:
        older = pool.submit(inbox.land, run_seconds=120, trigger_seconds=3600)
        wait_until(lambda: older.done() or rows_reported(lake) == [1])
        inbox.send()
        assert inbox.land()["rows_landed"] == 1
        assert any("a newer run has taken over" in line for line in lake.logs(older.result()))
    assert inbox.ids() == [0, 1]


def test_a_failed_batch_names_its_cause_without_a_password_and_lands_once_mended(lake, inbox):
    inbox.send()
    refuse = F.raise_error('login refused: password="open sesame"')
    with pytest.raises(IPSError, match=r"login refused: password=\*\*\*"):
        inbox.land(change=lambda rows: rows.where(refuse.isNull()))
    (failed,) = lake.instance.get_run_ids()
    assert "sesame" not in str(lake.instance.all_logs(failed))
    assert (inbox.land()["rows_landed"], inbox.ids()) == (1, [0])


def test_secrets_are_known_by_their_form():
    assert redact_secrets("key 'hunter2' in JAAS config") == "key '***' in JAAS config"
    assert (
        redact_secrets("s3a://id:hunter2@bucket, ssl.key.password -> x")
        == "s3a://***@bucket, ssl.key.password -> ***"
    )
