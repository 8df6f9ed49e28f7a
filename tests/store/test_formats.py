"""What users stored in format 1 opens whole. The fixtures are never made again."""

import json
from pathlib import Path

import pytest

from tests.made_runs import request, stored_run
from tracefit.analysis.store import open_store

KEPT = Path(__file__).parents[1] / "data" / "format-1"
EXPECTED = json.loads((KEPT / "expected.json").read_text())


def test_every_name_of_the_store_still_answers_with_all_of_its_rows(released_original):
    with open_store(released_original).connect() as connection:
        for view, kept in EXPECTED["views"].items():
            rows = connection.sql(
                f"SELECT {', '.join(map(json.dumps, kept['columns'].split()))} FROM {view}"
            ).pl()
            assert rows.height == kept["rows"], view
        total = connection.sql("SELECT sum(t_ms) FROM tokens").pl().item()
    assert total == pytest.approx(EXPECTED["sum_of_t_ms"], abs=0.01)


def test_the_store_can_be_written_compared_and_compacted(cli, released_store):
    stored_run(open_store(released_store), [request(0, [1, 2])])
    cli("compact", "--store", released_store)
    assert (
        len(cli("list", "runs", "--json", "--store", released_store).json)
        == EXPECTED["views"]["runs"]["rows"] + 1
    )
    rows = cli("compare", "demo", "--json", "--store", released_store).json["comparisons"]
    assert [row["change_pct"] for row in rows if row["deciding"]] == [
        pytest.approx(EXPECTED["demo_change_pct"])
    ]


def test_the_profile_still_gives_its_traffic(cli):
    made = cli("synth", KEPT / "profile.json", "--name", "again", "--requests", 5000, "--json").json
    # It was fitted to the first 60 requests of support.csv.
    assert made["prompt_tokens"] / 5000 == pytest.approx(EXPECTED["profile_prompt_mean"], rel=0.03)
    assert made["output_tokens"] / 5000 == pytest.approx(EXPECTED["profile_output_mean"], rel=0.03)
