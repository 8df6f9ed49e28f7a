"""The step-time model against real GPUs, always on measurements that its fit had not seen."""

import numpy as np
import pytest

from benchmarks import calibration, fit_step_time
from tracefit.analysis.calibration.calibrate import median_pct
from tracefit.analysis.calibration.points import read_points
from tracefit.replay.simulator.calibration import built_in

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def points(shared):
    return read_points(shared / "gpu" / "points.csv")


def test_the_built_in_fit_is_reproduced_and_carries_over_to_sets_left_out(points):
    fit = fit_step_time.fit_all(points)
    scores = fit_step_time.score_sets(fit)
    again = fit_step_time.as_calibration(fit, scores)
    assert again.coefficients.model_dump() == pytest.approx(built_in().coefficients.model_dump(), rel=0.02)
    assert [(each.model, each.gpu) for each in again.tested] == [
        (each.model, each.gpu) for each in built_in().tested
    ]
    for metric, target in (("tpot", 7), ("ttft", 15)):
        assert getattr(again.ranges, metric) == pytest.approx(getattr(built_in().ranges, metric), rel=0.01)
        assert median_pct(fit_step_time.pooled(scores, metric, "inferencemax")) <= target
        covered = sum(score.covered for score in scores if score.metric == metric)
        assert covered / len(fit_step_time.pooled(scores, metric)) >= 0.78


def test_six_points_predict_the_rest_of_their_set(points):
    scores = list(calibration.from_six_points(points, "inferencemax", calibration.DRAWS["inferencemax"]))
    for metric, target in (("tpot", 3), ("ttft", 7)):
        assert median_pct(np.concatenate([errors for _, each, errors in scores if each == metric])) <= target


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
