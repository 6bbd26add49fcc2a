"""The example on workspace.yaml, under the real daemon and in the real UI."""

import shutil
from collections.abc import Iterator
from datetime import date

import polars as pl
import pytest
from playwright.sync_api import Page, expect, sync_playwright
from polars.testing import assert_frame_equal

from tests.integration.example_deployment import ExampleDeployment, deploy_example
from tests.integration.servers.process import HOST

FLIGHT_TARGETS = ["carrier_delays_daily", "fleet_delays", "most_delayed_destinations"]
STAGES = ["analytics.playback_daily", "analytics.playback_daily_agg", "analytics.playback_rolling_7d"]
# A run must carry a partition, whatever it changes, and the sensor gives it the last one.
CARRIED_PARTITION = "2025-02-28"
PAGE_MILLISECONDS = 180_000


@pytest.fixture(scope="module")
def example(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ExampleDeployment]:
    """The example, once the sensor has built every target."""
    with deploy_example(tmp_path_factory.mktemp("example"), playback_days=20, flight_days=3) as example:
        targets = [*STAGES, *(f"analytics.{name}" for name in FLIGHT_TARGETS)]
        example.wait_until(lambda: all(example.materializations(target) for target in targets))
        example.wait_until(lambda: example.read(STAGES[-1]).height)
        yield example


@pytest.fixture
def page() -> Iterator[Page]:
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "This test needs Chromium on PATH: apt-get install chromium"
    # The browser can reach nothing but the webserver.
    flags = ["--disable-gpu", "--disable-quic", f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page()
        page.set_default_timeout(PAGE_MILLISECONDS)
        expect.set_options(timeout=PAGE_MILLISECONDS)
        yield page


def land_a_day(example: ExampleDeployment) -> None:
    """Land events and do nothing else until they have reached the last stage."""
    before = len(example.materializations(STAGES[-1]))
    example.land("playback")
    example.wait_until(lambda: len(example.materializations(STAGES[-1])) > before)


def open_partitions(page: Page, example: ExampleDeployment, table: str) -> None:
    page.goto(f"{example.url}/assets/{table.replace('.', '/')}?view=partitions")


def days_of(account_id: int, rows: pl.DataFrame) -> set[date]:
    return set(rows.filter(account_id=account_id)["event_date"])


def test_the_daemon_moves_a_source_commit_through_every_stage(example: ExampleDeployment) -> None:
    earlier_runs = set(example.instance.get_run_ids())

    land_a_day(example)

    runs = [run for run in example.instance.get_runs() if run.run_id not in earlier_runs]
    assert [run.tags.get("dagster/sensor_name") for run in runs] == ["ips_sensor"] * len(STAGES)
    for stage in STAGES:
        metadata = example.materializations(stage)[0].asset_materialization.metadata
        assert metadata["dagster_ips/mode"].value == "incremental"
    expected = (
        example.read("raw.playback")
        .join(example.read("raw.test_accounts"), on="account_id", how="anti")
        .sort("received_at")
        .unique("event_id", keep="last")
        .group_by(pl.col("event_ts").dt.date().alias("event_date"), "account_id")
        .agg(pl.len().cast(pl.Int64).alias("plays"), pl.sum("seconds"))
    )
    assert_frame_equal(example.read("analytics.playback_daily_agg"), expected, check_row_order=False)


def test_late_events_fill_the_partitions_that_they_belong_to(example: ExampleDeployment, page: Page) -> None:
    table = "analytics.playback_daily_agg"
    before = example.read(table)
    days = len({*map(str, before["event_date"]), CARRIED_PARTITION})
    open_partitions(page, example, table)
    expect(page.get_by_text(f"Materialized ({days})")).to_be_visible()
    page.goto("about:blank")

    land_a_day(example)

    open_partitions(page, example, table)
    expect(page.get_by_text(f"Materialized ({days + 1})")).to_be_visible()
    changed = {str(day) for day in example.read(table).join(before, before.columns, "anti")["event_date"]}
    records = example.materializations(table)
    run_id = records[0].run_id
    assert len(changed) > 10
    marked = {record.partition_key for record in records if record.run_id == run_id}
    assert marked - {CARRIED_PARTITION} == changed
    page.goto(f"{page.url}&partition={min(changed)}")
    expect(page.get_by_role("link", name=run_id[:8]).first).to_be_visible()


def test_a_backfill_launched_in_the_ui_reaches_the_last_stage(example: ExampleDeployment, page: Page) -> None:
    backfilled = {date(2025, 1, day) for day in (5, 6, 7)}
    watched = days_of(7, example.read(STAGES[-1]))
    assert backfilled < watched
    example.land("test-account", "7")
    before = len(example.materializations(STAGES[-1]))

    open_partitions(page, example, STAGES[0])
    page.get_by_role("button", name="Materialize").first.click()
    dialog = page.get_by_role("dialog")
    partitions = dialog.get_by_role("textbox").first
    partitions.fill(f"[{min(backfilled)}...{max(backfilled)}]")
    partitions.press("Enter")
    dialog.get_by_role("button", name="Launch backfill").click()
    expect(dialog).to_be_hidden()
    page.goto("about:blank")
    example.wait_until(lambda: len(example.materializations(STAGES[-1])) > before)

    for stage in STAGES:
        assert days_of(7, example.read(stage)) == watched - backfilled
    # The rolling week carries a change to 7 January forward to 13 January.
    run_id = example.materializations(STAGES[-1])[0].run_id
    open_partitions(page, example, STAGES[-1])
    page.goto(f"{page.url}&partition=2025-01-13")
    expect(page.get_by_role("link", name=run_id[:8]).first).to_be_visible()
