"""A plan's page as its recipient uses it."""

import re

import pytest

from tests.planning.test_plan import SERIAL
from tests.report.browser import MARKS, visit

pytestmark = pytest.mark.system


def bars(page):
    """Each bar's label and its plotted value, from the top. A bar's length must be in step with its value."""
    chart = page.locator("#chart-0")
    marks = chart.locator(f'{MARKS}[aria-roledescription="bar"]').all()
    values = [
        float(re.search(r"usd_per_month: ([\d,.]+)", each.get_attribute("aria-label"))[1].replace(",", ""))
        for each in marks
    ]
    boxes = [each.bounding_box() for each in marks]
    assert [box["y"] for box in boxes] == sorted(box["y"] for box in boxes)
    lengths = [box["width"] / boxes[-1]["width"] for box in boxes]
    assert lengths == pytest.approx([value / values[-1] for value in values], abs=0.01)
    labels = chart.locator('text[aria-roledescription="text mark"]').all_text_contents()
    return list(zip(labels, values, strict=True))


def test_the_first_screen_decides_and_the_ranking_follows_the_readers_prices_and_volume(
    cli, trace_file, tmp_path
):
    """3.5 requests a second need four replicas. Today's three have two GPUs each, and are too few."""
    (tmp_path / "prices.toml").write_text("[L40S]\nprice_per_hour = 1\n[H100]\nprice_per_hour = 3\n")
    log = trace_file([(i / 3.5, 100, 10) for i in range(700)])
    asked = (
        "--gpu-file",
        tmp_path / "prices.toml",
        "--current",
        "3xH100 -tp 2 --routing least-loaded",
        "--json",
    )
    doubled = cli("plan", log, *SERIAL, *asked, "--growth", 2).json["candidates"][0]["replicas"]
    cli("plan", log, *SERIAL, *asked)
    cli("report", "--out", tmp_path / "plan.html")
    with visit(tmp_path / "plan.html", {"width": 1100, "height": 800}) as seen:
        page = seen.page
        assert all(seen.marks())
        header = page.locator("header")
        assert header.bounding_box()["y"] + header.bounding_box()["height"] < 800
        said = (
            "Run 4 L40S GPUs, at $2,920 a month",
            "$35,040",
            "$122,640 less than today's $157,680",
            "Risk",
        )
        assert [part for part in said if part not in header.inner_text()] == []
        assert bars(page) == [
            ("$2,920 · 4 L40S GPUs (TP1), advised", 4 * 730),
            ("$8,760 · 4 H100-SXM GPUs (TP1)", 4 * 3 * 730),
            ("$13,140 · Today: 6 H100-SXM GPUs, too slow", 6 * 3 * 730),
        ]

        page.get_by_label("H100-SXM, $ an hour").fill("0.5")
        page.wait_for_selector("#chart-0 >> text=$1,460")
        assert [value for _, value in bars(page)] == [4 * 0.5 * 730, 6 * 0.5 * 730, 4 * 730]
        assert "4 H100-SXM GPUs (TP1), at $1,460 a month and $17,520 a year" in page.inner_text("#repriced")
        page.get_by_role("combobox").select_option("2.0")
        page.wait_for_selector(f"#chart-0 >> text={doubled} L40S")
        assert [value for _, value in bars(page)] == [6 * 0.5 * 730, doubled * 0.5 * 730, doubled * 730]
        page.get_by_label("L40S, $ an hour").fill("-1")
        assert "Give each GPU a price" in page.inner_text("#repriced")

        for width, media in ((1100, "screen"), (400, "screen"), (718, "print")):
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(media=media)
            page.reload()
            assert all(seen.marks())
            assert seen.too_wide("html, .scroll, pre, .figures div") == []
        assert seen.console == seen.requests == []
