import json
from pathlib import Path

import pytest

from tracefit.analysis.store import open_store
from tracefit.analysis.store.traces import resolve_trace
from tracefit.replay.core.errors import InputError
from tracefit.replay.workload.prefixes import ideal_reuse

LOGS = Path(__file__).parents[1] / "data" / "logs"
EXPECTED = json.loads((LOGS / "expected.json").read_text())["files"]


@pytest.mark.parametrize("name", [name for name in EXPECTED if name != "vllm_info.log"])
def test_each_example_log_gives_its_known_figures_with_no_flags(cli, name):
    got, want = cli("ingest", LOGS / name, "--json").json, EXPECTED[name]
    assert got["format"] != "table"
    assert got["requests"] == want["usable_requests"]
    assert (got["prompt_tokens"], got["output_tokens"]) == (want["prompt_tokens"], want["output_tokens"])
    assert got["span_s"] == pytest.approx(want["span_s"], abs=1e-6)
    assert got["skipped"] == want["skipped"]


def test_vllm_info_log_is_refused_with_what_to_turn_on(cli, sql):
    error = cli("ingest", LOGS / "vllm_info.log", status=2).err
    assert "9 requests" in error
    assert "--otlp-traces-endpoint" in error
    assert sql("FROM traces") == []


@pytest.mark.system
def test_each_public_trace_gives_its_reference_figures(shared):
    store = open_store()
    for name, want in json.loads((shared / "traces" / "expected.json").read_text())["files"].items():
        trace = resolve_trace(store, shared / "traces" / name)
        rows = trace.requests
        assert rows.height == want["rows"], name
        assert rows["arrival_s"][-1] == pytest.approx(want["duration_s"], abs=1e-6), name
        assert rows["arrival_s"].n_unique() == want["distinct_timestamps"], name
        for side in ("prompt", "output"):
            lengths = rows[f"{side}_tokens"]
            assert lengths.sum() == want[side]["sum"], name
            assert lengths.quantile(0.99, "linear") == pytest.approx(want[side]["p99"], abs=0.01), name
        gaps = rows["arrival_s"].diff().drop_nulls()
        assert gaps.std(ddof=0) / gaps.mean() == pytest.approx(want["interarrival_cv"], abs=1e-4), name
        assert trace.hash_block_size == want["block_size"], name
        reuse = ideal_reuse(rows, trace.hash_block_size)
        assert reuse == pytest.approx(want["ideal_prefix_reuse"] or 0, abs=1e-4), name


FOLDERS = {path.name: path.parent for folder in ("field", "more") for path in (LOGS / folder).iterdir()}
FIELD = {
    name: want
    for folder in ("field", "more")
    for name, want in json.loads((LOGS / folder / "expected.json").read_text())["files"].items()
}
REFUSALS = {
    "openai_usage_buckets.json": r"sum of many requests.*num_model_requests.*a row for each request",
    "openai_usage_export.csv": r"sum of many requests.*num_model_requests.*a row for each request",
    "app_character_lengths.jsonl": r"prompt_length and response_length count characters.*--tokenizer",
    "tgi_router.log": "TGI log, which has times but no token counts",
    "mooncake_seconds.jsonl": "--time-unit s",
}


@pytest.mark.parametrize("name", REFUSALS)
def test_what_has_no_request_s_counts_or_no_unit_is_refused_with_the_cause(read, name):
    assert "refuse" in FIELD[name] or "or_refuse" in FIELD[name]
    with pytest.raises(InputError, match=REFUSALS[name]):
        read(FOLDERS[name] / name)


@pytest.mark.parametrize("name", [name for name in FIELD if "refuse" not in FIELD[name]])
def test_each_producer_s_layout_gives_its_known_figures(read, name):
    want = FIELD[name]
    frame, reading = read(FOLDERS[name] / name, **{"time_unit": "s"} if "or_refuse" in want else {})
    assert frame.height == want["usable_requests"]
    assert frame.select("prompt_tokens", "output_tokens").sum().row(0) == (
        want["prompt_tokens"],
        want["output_tokens"],
    )
    times = frame["t_us"].drop_nulls()
    assert ((times[-1] - times[0]) / 1e6 if len(times) else None) == pytest.approx(want["span_s"], abs=1e-5)
    assert reading.skipped == want["skipped"]
    assert {warning.code for warning in reading.warnings} <= {"trace_coarse_clock"}
    kept = {
        "cached_tokens": lambda: frame["cached_tokens"].sum(),
        "ttft_s": lambda: round(frame["logged_ttft_ms"].sum() / 1e3, 3),
        "models": lambda: sorted(set(frame["model"])),
    }
    assert {key: kept[key]() for key in want.get("also", {})} == want.get("also", {})
