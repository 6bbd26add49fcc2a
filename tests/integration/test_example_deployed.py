"""The example on workspace.yaml, under the real daemon and in the real UI."""

import re
import shutil
import time
from collections.abc import Iterator
from datetime import date

import dagster as dg
import polars as pl
import pytest
from playwright.sync_api import Locator, Page, ViewportSize, expect, sync_playwright
from polars.testing import assert_frame_equal

from tests.integration.example_deployment import ExampleDeployment, deploy_example
from tests.integration.servers.process import HOST

FLIGHT_TARGETS = ["carrier_delays_daily", "fleet_delays", "most_delayed_destinations"]
STAGES = ["analytics.playback_daily", "analytics.playback_daily_agg", "analytics.playback_rolling_7d"]
PAGE_MILLISECONDS = 180_000
LAPTOP = ViewportSize(width=1440, height=900)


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
        page = playwright.chromium.launch(executable_path=chromium, args=flags).new_page(viewport=LAPTOP)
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


def backfill(page: Page, example: ExampleDeployment, first: date, last: date) -> None:
    open_partitions(page, example, STAGES[0])
    page.get_by_role("button", name="Materialize").first.click()
    dialog = page.get_by_role("dialog")
    partitions = dialog.get_by_role("textbox").first
    partitions.fill(f"[{first}...{last}]")
    partitions.press("Enter")
    dialog.get_by_role("button", name="Launch backfill").click()
    expect(dialog).to_be_hidden()
    page.goto("about:blank")


def open_lineage(page: Page, example: ExampleDeployment, group: str = "playback") -> None:
    page.goto(f"{example.url}/locations/example_project/asset-groups/{group}")


def assert_playback_looks_up_to_date(page: Page, example: ExampleDeployment) -> None:
    open_lineage(page, example)
    expect(page.get_by_text("100% filled")).to_have_count(3)
    expect(page.get_by_text(re.compile(r"(\d) / \1 Passed"))).to_have_count(3)
    expect(page.get_by_text("Materialized", exact=True)).to_have_count(2)


def assert_totals_are_right(example: ExampleDeployment) -> None:
    expected = (
        example.read("raw.playback")
        .join(example.read("raw.test_accounts"), on="account_id", how="anti")
        .sort("received_at")
        .unique("event_id", keep="last")
        .group_by(pl.col("event_ts").dt.date().alias("event_date"), "account_id")
        .agg(pl.len().cast(pl.Int64).alias("plays"), pl.sum("seconds"))
    )
    assert_frame_equal(example.read(STAGES[1]), expected, check_row_order=False)
    assert example.read(STAGES[2]).height == expected.height


def newest_reasons(example: ExampleDeployment) -> str:
    (sensor,) = example.instance.all_instigator_state()
    ticks = example.instance.get_ticks(sensor.instigator_origin_id, sensor.selector_id, limit=2)
    return " ".join(tick.skip_reason or "" for tick in ticks)


def metadata_value(page: Page, key: str) -> Locator:
    row = page.get_by_role("row").filter(has=page.get_by_text(f"dagster_ips/{key}", exact=True))
    return row.get_by_role("cell").filter(has=page.locator("p, pre"))


def assert_not_cut_off(value: Locator) -> None:
    """No line reaches beyond the visible part of its table."""
    overhang = value.evaluate("""cell => {
        const visible = cell.closest('table').parentElement.getBoundingClientRect().right;
        const texts = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT), range = document.createRange();
        let right = 0;
        while (texts.nextNode()) {
            range.selectNodeContents(texts.currentNode);
            right = Math.max(right, range.getBoundingClientRect().right);
        }
        return right - visible;
    }""")
    assert overhang <= 0


def test_an_asset_s_page_shows_its_last_batch_and_plan_also_after_a_run_with_nothing_to_do(
    example: ExampleDeployment, page: Page
) -> None:
    def assert_tells_the_story(view: str) -> None:
        page.goto(f"{example.url}/assets/analytics/fleet_delays?view={view}")
        summary, plan = metadata_value(page, "summary"), metadata_value(page, "plan")
        expect(summary).to_contain_text(re.compile(r"Read\s+all\s+[\d,]+\s+rows,\s+in\s+[\d.]+\s+(s|min)"))
        assert "├ Left join on tailnum\n" in plan.inner_text()
        assert_not_cut_off(summary)
        assert_not_cut_off(plan)
        if view == "events":
            expect(summary).to_be_in_viewport(ratio=0.5)
            expect(plan).to_be_in_viewport()

    assert_tells_the_story("events")
    assert_tells_the_story("overview")
    for section in ("Description", "Columns"):
        page.get_by_text(section, exact=True).first.click()
    page.reload()
    expect(metadata_value(page, "summary")).to_be_in_viewport()
    page.get_by_role("button", name="Materialize").first.click()
    example.wait_until(lambda: len(example.materializations("analytics.fleet_delays")) == 2)
    assert_tells_the_story("events")
    expect(metadata_value(page, "summary")).to_contain_text("No new batch: nothing is pending.")


def test_a_pipeline_that_the_sensor_has_built_looks_up_to_date_and_explains_itself(
    example: ExampleDeployment, page: Page
) -> None:
    assert_playback_looks_up_to_date(page, example)
    page.goto(f"{example.url}/assets/analytics/fleet_delays")
    expect(page.get_by_text("To force a full refresh")).to_be_visible()
    expect(page.get_by_text("tab shows each batch's summary and plan")).to_be_in_viewport()
    expect(page.get_by_text("Auto(refresh='incremental')", exact=True)).to_be_visible()
    page.get_by_role("button", name="Materialize").first.click(modifiers=["Shift"])
    expect(page.get_by_role("dialog")).to_contain_text("full_refresh: false")
    page.goto(f"{example.url}/assets/analytics/playback_daily")
    expect(page.get_by_text("Choose any value in the Partition field")).to_be_visible()
    page.goto(f"{example.url}/assets/analytics/playback_daily?view=checks")
    expect(page.get_by_text("Every row must meet seconds BETWEEN 0 AND 86400")).to_be_visible()

    example.wait_until(lambda: newest_reasons(example).count("assets: up to date") == 2)
    assert "ips_sensor - analytics/carrier_delays_daily: up to date" not in example.server.log.read_text()
    page.goto(f"{example.url}/locations/example_project/sensors/ips_sensor")
    page.get_by_text("View logs").nth(1).click()
    for stage in STAGES:
        line = f"{stage.replace('.', '/')}: up to date"
        expect(page.get_by_role("dialog").get_by_text(line, exact=True)).to_be_visible()


def test_one_run_takes_a_commit_through_every_stage_and_marks_the_days_that_changed(
    example: ExampleDeployment, page: Page
) -> None:
    earlier_runs, before = set(example.instance.get_run_ids()), example.read(STAGES[1])

    land_a_day(example)

    (run,) = (run for run in example.instance.get_runs() if run.run_id not in earlier_runs)
    assert run.run_config["ops"]["analytics__playback_daily"]["inputs"]["events"]["ranges"]
    for stage, source in zip(STAGES, ("events", "plays", "totals"), strict=True):
        record = example.materializations(stage)[0]
        facts = {
            key.removeprefix("dagster_ips/"): v.value
            for key, v in record.asset_materialization.metadata.items()
        }
        assert (record.run_id, facts["mode"]) == (run.run_id, "incremental")
        assert facts[f"{source}/ranges"]
        assert facts[f"{source}/icdc_table"]
    assert_totals_are_right(example)

    written = example.read(STAGES[1]).join(before, before.columns, "anti")
    changed = {str(day) for day in written["event_date"]}
    marked = {
        record.partition_key for record in example.materializations(STAGES[1]) if record.run_id == run.run_id
    }
    assert len(changed) > 10 and marked == changed
    day = sorted(changed)[-2]
    of_day = written.filter(event_date=date.fromisoformat(day))
    added = of_day.join(before, ["event_date", "account_id"], "anti").height
    open_partitions(page, example, STAGES[1])
    page.goto(f"{page.url}&partition={day}")
    expect(page.get_by_role("link", name=run.run_id[:8]).first).to_be_visible()
    summary = metadata_value(page, "summary")
    expect(summary).to_contain_text(f"{day}: added {added}, changed {of_day.height - added} and removed 0")
    expect(summary).to_contain_text(
        re.compile(r"^Read [\d,]+ of [\d,]+ rows.*last\s+full\s+refresh\s+took", re.S)
    )
    assert_not_cut_off(summary)

    # Both the check's result and its target are of this run.
    page.goto(f"{example.url}/assets/analytics/playback_daily?view=checks")
    expect(page.locator(f'a[href*="/runs/{run.run_id}"]')).to_have_count(2)

    page.goto(f"{example.url}/runs/{run.run_id}")
    page.get_by_role("button", name="View tags and config").click()
    tags = page.get_by_role("dialog")
    expect(tags).to_contain_text("ips/batch: sensor")
    expect(tags).not_to_contain_text(re.compile(r"retry_series|ips[/.]code|run_key|\bpartition: "))
    assert not example.instance.fetch_observations(dg.AssetKey(STAGES[0].split(".")), limit=1).records


@pytest.mark.matrix
def test_a_failure_in_the_middle_stops_the_last_stage_and_shows_the_days_that_are_behind(
    example: ExampleDeployment, page: Page
) -> None:
    earlier_runs, before = example.instance.get_run_ids(), [example.read(stage).height for stage in STAGES]
    files = example.warehouse / "analytics" / "playback_daily_agg" / "data"
    files.rename(away := files.with_name("away"))
    example.land("playback")
    run_id = example.wait_for_event("STEP_FAILURE", earlier_runs, STAGES[1])
    example.failed_on_purpose.add(run_id)
    after = example.read(STAGES[0]).height, example.read(STAGES[2]).height
    marks = len(example.materializations(STAGES[2]))
    try:
        assert after[0] > before[0] and after[1] == before[2]
        behind = [record for record in example.materializations(STAGES[0]) if record.run_id == run_id]
        while not example.instance.get_run_by_id(run_id).is_finished:
            time.sleep(0.2)
        open_partitions(page, example, STAGES[1])
        expect(page.get_by_text(f"Failed ({len(behind)})")).to_be_visible()
        page.goto("about:blank")
        example.failed_on_purpose.update(example.instance.get_run_ids())
    finally:
        shutil.copytree(away, files, dirs_exist_ok=True)
    example.wait_until(lambda: len(example.materializations(STAGES[2])) > marks)
    assert_totals_are_right(example)


@pytest.mark.matrix
def test_the_assets_carry_on_after_a_restart_in_the_middle_of_a_run(example: ExampleDeployment) -> None:
    earlier_runs, marks = example.instance.get_run_ids(), len(example.materializations(STAGES[2]))
    example.land("playback")
    run_id = example.wait_for_event("STEP_START", earlier_runs, STAGES[0])
    while f"playback_daily_agg: waiting for analytics/playback_daily; run {run_id}" not in newest_reasons(
        example
    ):
        assert not example.instance.get_run_by_id(run_id).is_finished
        time.sleep(0.2)

    example.server.stop(is_crash=True)
    example.server.start()

    example.failed_on_purpose.add(run_id)
    example.wait_until(lambda: len(example.materializations(STAGES[2])) > marks)
    (failure,) = example.instance.all_logs(run_id, of_type=dg.DagsterEventType.RUN_FAILURE)
    assert "no heartbeat" in failure.message
    assert_totals_are_right(example)


@pytest.mark.matrix
def test_a_backfill_that_changes_nothing_leaves_checks_and_days_as_they_were(
    example: ExampleDeployment, page: Page
) -> None:
    before = len(example.materializations(STAGES[0]))

    backfill(page, example, date(2025, 1, 2), date(2025, 1, 3))

    example.wait_until(lambda: len(example.materializations(STAGES[0])) == before + 2)
    assert_playback_looks_up_to_date(page, example)
    for stage in STAGES[:2]:
        with page.expect_response(lambda response: "AssetPartitionStaleQuery" in response.url) as answer:
            page.goto(f"{example.url}/assets/{stage.replace('.', '/')}?view=partitions&partition=2025-01-02")
        assert answer.value.json()["data"]["assetNodeOrError"]["staleStatus"] == "FRESH"


@pytest.mark.matrix
def test_a_backfill_launched_in_the_ui_reaches_the_last_stage(example: ExampleDeployment, page: Page) -> None:
    backfilled = {date(2025, 1, day) for day in (5, 6, 7)}
    watched = days_of(7, example.read(STAGES[-1]))
    assert backfilled < watched
    example.land("test-account", "7")
    before = len(example.materializations(STAGES[-1]))

    backfill(page, example, min(backfilled), max(backfilled))
    example.wait_until(lambda: len(example.materializations(STAGES[-1])) > before)

    for stage in STAGES:
        assert days_of(7, example.read(stage)) == watched - backfilled
    # The rolling week carries a change to 7 January forward to 13 January.
    run_id = example.materializations(STAGES[-1])[0].run_id
    open_partitions(page, example, STAGES[-1])
    page.goto(f"{page.url}&partition=2025-01-13")
    expect(page.get_by_role("link", name=run_id[:8]).first).to_be_visible()
