"""`calibrate` from each kind of source. The truth is a GPU whose data sheet the fit is not told."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.simulator.drive import workload
from tracefit.replay.simulator.calibration import built_in
from tracefit.replay.simulator.calibration_file import read_calibration
from tracefit.replay.simulator.fleet import Deployment
from tracefit.replay.simulator.simulate import simulate
from tracefit.replay.workload.options import Load

H100 = ("--model", "llama-3.1-8b", "--gpu", "H100")
FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1" / "calibration.json"


@pytest.fixture
def slower(tmp_path):
    (tmp_path / "slower.toml").write_text("[H100]\nbandwidth_gb_s = 2000\ntflops = 500\nmemory_gib = 75\n")
    return tmp_path / "slower.toml"


def served(slower, requests, load=None):
    truth = Deployment.from_flags("llama-3.1-8b", "H100", {}, gpu_file=slower)
    rows = simulate(requests, load or Load(), truth, token_times=False).collect().requests.sort("request_id")
    return ((rows[name] - rows["arrival_us"]).to_numpy() / 1000 for name in ("first_us", "last_us"))


def traffic(seed, count=150):
    rng = np.random.default_rng(seed)
    return (
        rng.exponential(0.2, count).cumsum().round(3),
        rng.integers(50, 4000, count),
        rng.integers(20, 200, count),
    )


def assert_predicts_other_traffic(cli, trace_file, slower, calibration):
    other = trace_file(list(zip(*(column.tolist() for column in traffic(9)), strict=True)), "other")
    truth, usual, fitted = (
        cli("simulate", other, *H100, *more, "--json").json
        for more in (("--gpu-file", slower), (), ("--calibration", calibration))
    )
    for metric in ("ttft_p50_ms", "tpot_p50_ms"):
        assert usual[metric] < 0.8 * truth[metric]
        assert fitted[metric] == pytest.approx(truth[metric], rel=0.05)


@pytest.mark.system
def test_a_production_log_calibrates(cli, trace_file, slower, tmp_path):
    times, prompts, outputs = traffic(1)
    lines = zip(times, prompts, outputs, *served(slower, workload(times, prompts, outputs)), strict=True)
    log, out = tmp_path / "prod.csv", tmp_path / "fit.json"
    log.write_text(
        "timestamp,prompt_tokens,output_tokens,ttft_ms,latency_ms\n"
        + "".join(f"{1.7e9 + t:.3f},{p},{o},{a},{b}\n" for t, p, o, a, b in lines)
    )
    assert "does not say which model" in cli("calibrate", log, "--out", out, status=2).err
    errors = cli("calibrate", log, *H100, "--out", out, "--json").json["errors"]
    assert all(row["held_out_pct"] < 3 and row["built_in_pct"] > 20 for row in errors)
    assert_predicts_other_traffic(cli, trace_file, slower, out)


@pytest.mark.system
def test_stored_runs_calibrate_with_their_real_cache_size(cli, sql, trace_file, slower, tmp_path):
    trace = trace_file(list(zip(*(column.tolist() for column in traffic(1)), strict=True)))
    run = cli("simulate", trace, *H100, "--gpu-file", slower, "--json").json
    result = cli("calibrate", run["run_id"], "--out", tmp_path / "fit.json")
    assert "says nothing of a real GPU" in result.err
    sizes = [
        cli("kv", *H100, *more, "--json").json["kv_tokens"]
        for more in (("--gpu-file", slower), ("--calibration", tmp_path / "fit.json"))
    ]
    assert sizes[0] == sizes[1]
    rows = sql("FROM predicted_vs_measured WHERE metric = 'tpot_p50_ms' ORDER BY fitted_to_it")
    assert [(row["basis"], row["fitted_to_it"], abs(row["error_pct"]) < 3) for row in rows] == [
        ("built-in", False, False),
        ("calibrated", True, True),
    ]
    assert rows[0]["predicted_high"] == pytest.approx(rows[0]["predicted"] * built_in().ranges.tpot[1])


@pytest.mark.system
def test_a_server_that_is_nothing_like_its_data_sheet_is_learnt_too(cli, trace_file, tmp_path):
    seen, other = (
        trace_file(list(zip(*(c.tolist() for c in traffic(seed)), strict=True)), f"t{seed}")
        for seed in (1, 9)
    )
    tiny, truth = ("--model", "smollm2-135m", "--gpu", "H100"), ("--step-ms", 20, "--token-ms", 0.03)
    cli(
        "calibrate",
        cli("simulate", seen, *tiny, *truth, "--json").json["run_id"],
        "--out",
        tmp_path / "fit.json",
    )
    real, ours = (
        cli("simulate", other, *tiny, *more, "--json").json
        for more in (truth, ("--calibration", tmp_path / "fit.json"))
    )
    for metric in ("ttft_p50_ms", "ttft_p95_ms", "tpot_p50_ms", "tpot_p95_ms"):
        assert ours[metric] == pytest.approx(real[metric], rel=0.10)


def points_file(path, slower, cases):
    lines = ["gpu,model,concurrency,num_requests,prompt_nominal,output_nominal,ttft_mean_ms,tpot_mean_ms"]
    for slots, prompt in cases:
        ttft, e2e = served(slower, workload(np.zeros(4 * slots), prompt, 100), Load(concurrency=slots))
        means = f"{ttft.mean():.3f},{(e2e - ttft).mean() / 99:.3f}"
        lines.append(f"H100,llama-3.1-8b,{slots},{4 * slots},{prompt},100,{means}")
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.mark.system
def test_summary_points_calibrate(cli, trace_file, slower, tmp_path):
    points = points_file(
        tmp_path / "points.csv", slower, [(slots, prompt) for slots in (1, 8, 32) for prompt in (200, 3000)]
    )
    result = cli("calibrate", "--points", points, "--out", tmp_path / "fit.json", "--json").json
    assert result["held_out"]["tpot"] < 3
    assert_predicts_other_traffic(cli, trace_file, slower, tmp_path / "fit.json")


def test_thin_data_leaves_the_rest_as_built_in(cli, slower, tmp_path):
    result = cli(
        "calibrate",
        "--points",
        points_file(tmp_path / "one.csv", slower, [(1, 200)]),
        "--out",
        tmp_path / "fit.json",
    )
    fitted = read_calibration(tmp_path / "fit.json")
    assert "keeps the built-in range" in result.err
    assert (fitted.ranges, fitted.held_out) == (built_in().ranges, {})
    for name in ("all_reduce_us", "sequence_us", "expert_slowdown"):
        assert getattr(fitted.coefficients, name) == pytest.approx(
            getattr(built_in().coefficients, name), rel=0.05
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no point"),
        ("gpu,model,max_num_seq\nH100,llama-3.1-8b,4", "Did you mean max_num_seqs"),
        ("gpu,model,tensor_parallel_size\nH100,llama-3.1-8b,4", "Did you mean tp"),
        ("gpu,model,tpot_mean_ms\nH100,llama-3.1-8b,4,5", "more cells than the header"),
        (
            "gpu,model,concurrency,prompt_nominal,output_nominal\nH100,llama-3.1-8b,4,10,10",
            "line 2: The point has no latency",
        ),
        ("gpu,model,prompt_nominal,output_nominal,tpot_mean_ms\nH100,llama-3.1-8b,10,10,5", "no load"),
        ("gpu,model,concurrency,tpot_mean_ms\nH100,llama-3.1-8b,4,-5", "tpot_mean_ms"),
    ],
)
def test_bad_points_are_refused_and_nothing_is_written(cli, tmp_path, text, message):
    (tmp_path / "points.csv").write_text(text)
    assert (
        message
        in cli("calibrate", "--points", tmp_path / "points.csv", "--out", tmp_path / "fit.json", status=2).err
    )
    assert not (tmp_path / "fit.json").exists()


def test_a_calibration_of_format_1_opens_and_applies_only_to_what_it_covers(cli, trace_file):
    trace = trace_file([(0, 100, 50)])
    result = cli("simulate", trace, *H100, "--calibration", FORMAT_1)
    assert "Range (calibrated)" in result.out
    assert read_calibration(FORMAT_1).coefficients.layer_us == 80
    result = cli("simulate", trace, *H100, "--pipeline-parallel-size", 2, "--calibration", FORMAT_1)
    assert "Range (not calibrated)" in result.out
    assert "without pipeline parallelism" in result.err
    result = cli("simulate", trace, *H100[:3], "H200", "--calibration", FORMAT_1)
    assert "Range (not calibrated)" in result.out
    assert "built-in coefficients are used" in result.err


def test_a_newer_format_and_other_files_are_refused(cli, tmp_path):
    newer = json.dumps(json.loads(FORMAT_1.read_text()) | {"format": 4, "novelty": 1})
    for text, message in (
        (newer, "has format 4, and this tracefit reads up to format 3. Upgrade"),
        ("[]", "not a calibration"),
        ("{", "Cannot read"),
    ):
        (tmp_path / "fit.json").write_text(text)
        assert message in cli("kv", *H100, "--calibration", tmp_path / "fit.json", status=2).err


@pytest.mark.parametrize("folder", ["format-2", "format-3"])
def test_a_kept_calibration_opens_and_applies_to_a_model_of_the_same_shape(cli, trace_file, folder):
    kept = FORMAT_1.parents[1] / folder / "calibration.json"
    written, read = json.loads(kept.read_text()), read_calibration(kept).model_dump(mode="json")
    read["coefficients"] = {name: read["coefficients"][name] for name in written["coefficients"]}
    assert {name: read[name] for name in written} == written
    words = ("--model", "llama-3-8b", "--gpu", "H100", "--calibration", kept)
    assert "Range (calibrated)" in cli("simulate", trace_file([(0, 100, 50)]), *words).out


def test_a_cache_size_that_format_2_measured_is_not_corrected_twice(cli, tmp_path):
    """That release estimated 2,809 blocks of 2 MiB here, and vLLM had 2,588."""
    kept = json.loads((FORMAT_1.parents[1] / "format-2" / "calibration.json").read_text())
    kept["tested"][0]["gpu"] = "RTX-4090"
    size = {"model": "llama-3.1-8b", "gpu": "RTX-4090", "tensor_parallel": 1, "extra_bytes": -221 * 2**21}
    (tmp_path / "fit.json").write_text(json.dumps(kept | {"cache_sizes": [size]}))
    flags = ("--vllm-version", "0.19.0", "--max-model-len", 32768, "--calibration", tmp_path / "fit.json")
    assert (
        cli("kv", "--model", "llama-3.1-8b", "--gpu", "RTX-4090", *flags, "--json").json["kv_tokens"]
        == 41_408
    )
