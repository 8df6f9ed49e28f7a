"""The demo's story, and its pages in a real browser."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.report.browser import A4, DESKTOP, MARKS, PHONE, visit

pytestmark = pytest.mark.system

PAGES = ("replay", "plan", "incident")


@pytest.fixture(scope="module")
def demo(tmp_path_factory, prefect_url):
    store = tmp_path_factory.mktemp("demo") / "store"
    words = [Path(sys.executable).with_name("tracefit"), "demo", "--json", "--store", store]
    done = subprocess.run(
        words, capture_output=True, text=True, env=os.environ | {"PREFECT_API_URL": prefect_url}, check=False
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) | {"store": store}


def test_the_incident_that_was_written_into_the_log_is_found(demo):
    (incident,) = demo["explanation"]["incidents"]
    assert (incident["cause"], incident["tenant"]) == ("sequence_slots", "evals")
    assert incident["start_at"][11:16] in ("13:59", "14:00")


def test_the_replay_tries_what_the_plan_asks_for_and_finds_it_better(cli, demo):
    planned = tomllib.loads((Path(__file__).parents[1] / "sample_traces/demo.toml").read_text())
    flags = planned["configs"]["planned"]
    best = demo["plan"]["candidates"][0]
    assert best["usd_per_month"] == pytest.approx(730 * flags.pop("price_per_hour"))
    assert all(
        f"--{name.replace('_', '-')} {value}" in best["serve_command"] for name, value in flags.items()
    )
    (verdict,) = (row for row in demo["comparisons"] if row["deciding"])
    assert (verdict["config"], verdict["source"]) == ("planned", "emulated")
    assert verdict["change_pct"] < -50 and not verdict["decision_eligible"]
    runs = cli("sql", "SELECT config FROM runs ORDER BY position", "--json", "--store", demo["store"]).json
    assert [run["config"] for run in runs] == ["today", "planned"] * 2
    planned_cost, todays_cost = (row["usd_per_m_output"] for row in demo["cost"])
    assert planned_cost == pytest.approx(todays_cost / 2, rel=0.1)
    assert (demo["preemption"], [row["fits"] for row in demo["kv_fit"]]) == ([], [True, True])


@pytest.mark.parametrize("name", PAGES)
def test_on_a_desktop_the_summary_is_one_screen_and_hovering_gives_values(demo, name):
    with visit(demo["reports"][name], DESKTOP) as seen:
        assert len(seen.marks()) >= 3 and all(seen.marks())
        header = seen.page.locator("header")
        assert header.bounding_box()["y"] + header.bounding_box()["height"] < DESKTOP["height"]
        assert header.locator(".chart").count() == (name != "replay")
        summary = seen.page.inner_text(".summary")
        assert all(part in summary for part in ("SLO", "Price", "Traffic", "to trust it"))
        assert seen.too_wide("html, .scroll") == []
        load = seen.page.locator("section", has_text="Load by tenant")
        assert "14:00" in load.inner_text()
        bars = load.locator(f'{MARKS}[aria-label*="tenant: assistant"]')
        bars.nth(10).hover()
        assert "assistant" in seen.page.locator("#vg-tooltip-element.visible").inner_text()
        assert seen.console == seen.requests == []


@pytest.mark.parametrize("name", PAGES)
def test_on_a_phone_the_page_fits_and_charts_are_not_shrunk_past_reading(demo, name):
    with visit(demo["reports"][name], PHONE) as seen:
        assert all(seen.marks())
        assert seen.too_wide("html, .scroll") == []
        scales = "all => all.map(svg => svg.getBoundingClientRect().width / svg.getAttribute('width'))"
        assert min(seen.page.eval_on_selector_all(".chart svg", scales)) > 0.85
        assert seen.console == []


@pytest.mark.parametrize("name", PAGES)
def test_in_print_no_table_is_cut_off(demo, name):
    with visit(demo["reports"][name], A4, "print") as seen:
        assert all(seen.marks())
        assert seen.too_wide("html, .scroll, pre") == []
        assert "SELECT" not in seen.page.inner_text("body")
        assert seen.page.locator("header").bounding_box()["height"] < A4["height"]
