"""The measured points in ../shared/gpu, in sets: one model and precision on one GPU, from one source."""

from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.open_loop import open_loop_points
from tracefit.analysis.calibration.points import PointCase, read_points

GPU = Path(__file__).resolve().parents[2] / "shared" / "gpu"
HEADLINE = "inferencemax"
# A larger set weighs as much as this many points. The flags of the headline source are known. Those of the
# others often are not, and GPUStack's bursts may have hit the prefix cache of an earlier run.
POINTS_THAT_COUNT = {HEADLINE: 30, f"{HEADLINE} (flags inferred)": 30, "gpustack": 1, "blis_figures": 30}
OTHER_POINTS_THAT_COUNT = 10


def all_points(folder: Path = GPU) -> list[PointCase]:
    """With those in doubt, which are shown but never fitted or scored."""
    points = read_points(folder / "points.csv") + read_points(folder / "corpus" / "points.csv", doubtful=True)
    points += open_loop_points(folder / "open_loop")
    # These are faster than the card can be.
    return [p for p in points if (p.row["group"], p.row["model_key"]) != ("nvidia", "llama-3.1-8b")]


def source_of(point: PointCase) -> str:
    return point.row["group"] + " (flags inferred)" * ("doubtful" in point.row["config_quality"])


def set_of(point: PointCase) -> str:
    model = point.row["model_key"], point.row.get("weight_dtype", "bf16")
    return f"{source_of(point)}, {point.case.fleet.replica.gpu.name}, {' '.join(model)}"


def weights_of(points: list[PointCase]) -> np.ndarray:
    sizes = Counter(map(set_of, points))
    return np.array(
        [
            min(1, POINTS_THAT_COUNT.get(source_of(p), OTHER_POINTS_THAT_COUNT) / sizes[set_of(p)])
            for p in points
        ]
    )
