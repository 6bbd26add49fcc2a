"""What each release offered still works, and today's code carries on from the tables that it wrote."""

import io
import itertools
import json
import os
import re
import subprocess
import sys
import tarfile
from collections import Counter
from pathlib import Path

import pytest

from tests.lake import SMALL

RELEASES = {"0.1.0": "7193527", "0.2.0": "a85e978"}
STRATEGIES = {
    "Auto",
    "AppendRows",
    "MergeRows",
    "ApplyChanges",
    "MergeAggregates",
    "RecomputeKeys",
    "RecomputeRange",
    "ExternalWrite",
}
CHECKOUT = Path(__file__).parents[2]
REGIONS = {"ann": "EU", "bob": "US"}


@pytest.fixture(params=RELEASES)
def release(request, tmp_path_factory):
    folder, commit = tmp_path_factory.mktemp("release"), RELEASES[request.param]
    done = subprocess.run(["git", "archive", commit], cwd=CHECKOUT, capture_output=True)
    assert done.returncode == 0, f"Commit {commit} is not in this clone. Run `git fetch --unshallow`."
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder


def run_with(code, script, *arguments, cwd):
    done = subprocess.run(
        [sys.executable, Path(__file__).parent / "released" / script, *arguments],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(code), "TZ": "UTC"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


def from_code(code, text):
    """A script's report, once it is certain which code the script imported."""
    report = json.loads(text)
    assert Path(report.pop("code")) == code / "dagster_ips" / "__init__.py"
    return report


def test_the_public_surface_of_the_release_is_all_there(release, tmp_path):
    manual = "".join(page.read_text() for page in [release / "README.md", *release.glob("docs/*.md")])
    paths = sorted(set(re.findall(r"\bdagster_ips(?:\.\w+)+", manual)))
    assert "dagster_ips.errors.ConflictError" in paths
    old, new = (
        from_code(code, run_with(code, "surface.py", *paths, cwd=tmp_path)) for code in (release, CHECKOUT)
    )
    samples = {
        "build_ips_sensor(max_attempts)",
        "Consumer.capture(full_refresh)",
        "status().sources.table",
        "cli reset(--forget)",
        "input config(to_snapshot)",
        "IncrementalAssetComponent:strategy:preceding",
        "dagster_ips.errors.FallbackError",
    }
    assert samples <= old.keys()

    def is_kept(name, fact):
        # An omitted YAML field is None in its model, and then takes the default of the Python argument.
        is_omitted = "Component:" in name and fact in ("[]", "{}") and new.get(name) == "None"
        return name in new and (new[name] == fact or fact == "required" or is_omitted)

    def is_internal(name):
        """A method that only the library or Dagster calls: Python shows it, and the manual does not."""
        member = re.match(r"([A-Z]\w+)\.(\w+)", name)
        if member and member[1] in STRATEGIES:  # Only the page for contributors names their methods.
            return True
        return member and not re.search(rf"[.`]{member[2]}\b", manual)

    changed = {name: (fact, new.get(name)) for name, fact in old.items() if not is_kept(name, fact)}
    assert {name: facts for name, facts in changed.items() if not is_internal(name)} == {}

    def owner(name):
        return re.sub(r"(\([^()]*\)|:\w+)$", "", name)

    newly_required = [name for name in new.keys() - old.keys() if new[name] == "required"]
    assert [name for name in newly_required if owner(name) in old and not is_internal(name)] == []


def recomputed(orders, clicks):
    """Each table's rows, in plain Python."""
    by_region, by_day = {}, Counter()
    for _, customer, ts, amount in orders:
        by_region.setdefault(REGIONS[customer], []).append(amount)
        by_day[ts[:10]] += amount
    days = sorted(by_day)
    return {
        "click_ids": [(click,) for click in clicks],
        "latest": {customer: id for id, customer, *_ in sorted(orders)}.items(),
        "by_region": [(region, sum(amounts), max(amounts)) for region, amounts in by_region.items()],
        "running": zip(days, itertools.accumulate(by_day[day] for day in days), strict=True),
        "by_customer": Counter(customer for _, customer, *_ in orders).items(),
    }


def before_and_after(release, program, folder):
    """What the program saw under the release, and then under today's code."""

    def run(code, stage):
        run_with(code, program, folder, stage, json.dumps(SMALL), cwd=folder)
        return from_code(code, (folder / f"{stage}.json").read_text())

    return run(release, "before"), run(CHECKOUT, "after")


@pytest.mark.parametrize("release", ["0.2.0"], indirect=True)
def test_state_tables_udfs_feeds_and_quarantines_carry_on_with_no_rebuild(release, tmp_path):
    before, after = before_and_after(release, "program_0_2.py", tmp_path)
    first, second = after["runs"]

    assert after["saved"] == [[[3, "ann", 40]], []]
    assert {at.get("role") for at in json.loads(before["active"])["states"].values()} == {None}
    assert first["rows"]["active"] == [["bob", 2, 20]]

    # The release applied an edit of `mixed` to later batches only.
    assert (after["planned"].pop("mixed"), first["modes"].pop("mixed")) == ("incremental", "full")
    assert first["rows"]["mixed"] == [[id, 2] for id in (1, 2, 3, 4)]
    assert (second["modes"].pop("mixed"), second["rows"].pop("mixed")) == (
        "incremental",
        [[1, 2], [2, 2], [4, 2]],
    )
    assert set(after["planned"].values()) == {"noop"}
    assert first["modes"] == second["modes"] == dict.fromkeys(after["planned"], "incremental")
    assert sorted(after["protected"]) == [
        "shop.all_moves",
        "shop.cities",
        "shop.last_moves",
        "shop.named_moves",
    ]
    assert first["rows"]["quarantined"] == [[3], [4]]
    assert second["rows"] == {
        "means": [["ann", 10], ["bob", 25]],
        "doubled_means": [["ann", 20], ["bob", 50]],
        "lifetime_means": [["ann", 50], ["bob", 50]],
        "largest": [[4]],
        "totals": [["ann", 10], ["bob", 50]],
        "unreadable": [[1, 20], [2, 40], [4, 60]],
        "small": [[1, 10], [2, 20]],
        "quarantined": [[4]],
        "active": [["ann", 1, 10], ["bob", 2, 20]],
        "last_moves": [[1, 10, 1], [3, 40, 1]],
        "all_moves": [
            [1, 10, 1, 10, None],
            [2, 5, 1, 5, 10],
            [2, 10, 1, 10, 20],
            [2, 20, 1, 20, 30],
            [3, 40, 1, 40, None],
        ],
        "named_moves": [[1, "ann", 10, 1, None], [3, "cy", 40, 1, None]],  # The lookup has since lost 1.
        "cities": [[1, 10, "Oslo"], [3, 40, "Lima"]],
    }


@pytest.mark.parametrize("release", ["0.1.0"], indirect=True)
def test_todays_code_carries_on_from_the_first_release_with_no_rebuild(release, tmp_path):
    before, after = before_and_after(release, "program.py", tmp_path)

    targets = ["click_ids", "latest", "by_region", "running", "by_customer", "exported"]
    assert after["planned"] == {f"shop.{name}": "noop" for name in targets}
    runs = [*before["runs"], *after["runs"]]
    modes = ["full", "incremental", "incremental", "incremental"]
    assert [seen["modes"] for seen in runs] == [dict.fromkeys(targets, mode) for mode in modes]
    for count, seen in enumerate(runs, 1):
        rows, clicks = seen["rows"], list(range(1, count + 1))
        assert sorted(click for click, _ in rows["clicks"]) == clicks
        for name, expected in recomputed(rows["orders"], clicks).items():
            assert sorted(map(tuple, rows[name])) == sorted(expected), name

    assert [seen["verdicts"] for seen in after["runs"]] == [["fits"]] * 2
    # Of two assets that do not fit their strategy, the next batch rebuilds only the one with wrong rows.
    assert before["misfits"][-1] == [["incremental"] * 2, ["ann", "ann", "bob"]]
    assert after["misfits"] == [
        [["noop"] * 2, ["ann", "ann", "bob"]],
        [["full", "incremental"], ["ann", "bob"]],
        [["incremental"] * 2, ["ann", "bob"]],
    ]

    added_and_removed = [[[1, 2], []], [[3], []], [[4], [3]], [[5], [2]]]
    assert [seen["exported"] for seen in runs] == [seen["mailed"] for seen in runs] == added_and_removed
    assert [after["saved"], *after["audited"]] == added_and_removed[1:]

    readers = 7  # Five assets and two consumers.
    assert list(before["pins"].values()).count(before["head"]) == readers
    assert list(after["pins"].values()).count(after["head"]) == readers
    assert not set(before["pins"].values()) & set(after["pins"].values())
    assert (len(before["icdc_tables"]), after["icdc_tables"]) == (1, [])
