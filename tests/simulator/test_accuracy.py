"""The step-time model against real GPUs, always on measurements that its fit had not seen."""

import polars as pl
import pytest

from benchmarks import accuracy, calibration, fit_step_time, public_points
from tracefit.replay.simulator.calibration import built_in

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def study(shared):
    points = public_points.all_points(shared / "gpu")
    return fit_step_time.Study([point for point in points if not point.row.get("doubt")])


def test_the_built_in_fit_is_reproduced(study):
    again = study.calibration()
    assert again.coefficients.model_dump() == pytest.approx(built_in().coefficients.model_dump(), rel=0.02)
    assert [(each.model, each.gpu) for each in again.tested] == [
        (each.model, each.gpu) for each in built_in().tested
    ]
    for found, kept in zip(
        (again.ranges, *again.farther_ranges), (built_in().ranges, *built_in().farther_ranges), strict=True
    ):
        assert (*found.tpot, *found.ttft) == pytest.approx((*kept.tpot, *kept.ttft), rel=0.01)


def test_closed_loops_carry_over_to_gpus_and_models_left_out(study):
    # Every dense point is Llama 3.3 70B, so with that model left out the fit has no dense point of this
    # source. It misses the 6% for that reason, and is held where it is.
    limits_pct = {("tpot", False): 6, ("tpot", True): 10, ("ttft", False): 15, ("ttft", True): 20}
    rows = fit_step_time.headline(study.scores).rows()
    assert len(rows) == 8
    misses = {row[:3]: row[4] for row in rows if row[4] > limits_pct[row[1:3]]}
    assert misses == pytest.approx({("model", "tpot", False): 6.9}, abs=0.15)


def test_open_loops_carry_over_as_far_as_the_manual_says(study):
    # Near a full cache or max_num_seqs a small error in step time is a large one in TTFT, and neither jitter
    # nor the API server's CPU is modelled. So these miss their targets, and are held where they are.
    known_misses = {
        ("tpot", "GPU"): 7.7,
        ("tpot", "model"): 8.2,
        ("ttft", "GPU"): 13.8,
        ("ttft", "model"): 11.6,
        ("ttft_p99", "GPU"): 28.7,
        ("ttft_p99", "model"): 30.6,
    }
    rows = accuracy.open_loop(study.scores).rows()
    assert len(rows) == 8
    misses = {row[:2]: row[3] for row in rows if row[3] > accuracy.OPEN_LOOP_TARGETS_PCT[row[0]]}
    assert misses == pytest.approx(known_misses, rel=0.05)


def test_the_range_holds_nine_in_ten_at_every_distance_from_the_evidence(study):
    covered = fit_step_time.coverage(study.scores)["covered_pct"]
    assert (covered.len(), covered.is_between(85, 95).all()) == (6, True)


def test_the_range_holds_the_real_layouts_and_every_set_that_is_far_off(study):
    assert accuracy.real_layouts(study).rows() == [
        ("llmd_offload", 26, 26),
        ("llmd_pd", 3, 3),
        ("llmd_router", 18, 18),
    ]
    assert accuracy.far_off(study).filter(~pl.col("held")).rows() == []


@pytest.mark.parametrize("name", ["B200-SXM, llama-3.3-70b fp8", "B200-SXM, kimi-k2.5 int4"])
def test_six_points_predict_the_rest_of_their_set(study, name):
    errors = calibration.from_six_points(study, f"inferencemax, {name}", calibration.DRAWS)
    assert errors["tpot"] <= calibration.TARGETS_PCT["worst set"]


@pytest.mark.parametrize("run", calibration.RUNS)
def test_the_first_hundred_requests_predict_the_rest_of_their_run(shared, run):
    assert abs(calibration.from_first_requests(run)[1]) <= 3


def test_a_folder_of_records_calibrates_with_its_recorded_cache(cli, shared, tmp_path):
    cli("calibrate", shared / "gpu" / "runs" / calibration.RUNS[0], "--out", tmp_path / "fit.json")
    flags = ("--vllm-version", "0.19.0", "--max-model-len", 32768, "--calibration", tmp_path / "fit.json")
    assert (
        cli("kv", "--model", "llama-3.1-8b", "--gpu", "RTX-4090", *flags, "--json").json["kv_tokens"]
        == 41_408
    )
