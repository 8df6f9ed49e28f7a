"""Parameter counts against the models that `transformers` builds on the meta device."""

import json
import subprocess
from pathlib import Path

import pytest

from tracefit.replay.deployment.models.finding import find_model

pytestmark = pytest.mark.vllm
UNKNOWN_TO_TRANSFORMERS = ("MiniMax-M3", "MiMo-7B", "Kimi-K3", "Nemotron-Super-49B", "Step-3.7")


def test_counts_are_within_a_hundredth(vllm_venv, shared, tmp_path):
    folder = shared / "gpu" / "configs"
    files = [file for file in sorted(folder.glob("*_config.json")) if "hf_quant" not in file.name]
    shapes = {find_model(str(file)).shape: file for file in reversed(files)}
    script = Path(__file__).with_name("meta_device.py")
    subprocess.run(
        [vllm_venv / "bin" / "python", "-P", script, tmp_path / "out", *shapes.values()], check=True
    )
    counts = json.loads((tmp_path / "out").read_text())
    unbuilt = {file.name.removesuffix("_config.json") for file in shapes.values() if file.name not in counts}
    assert [name for name in unbuilt if not any(part in name for part in UNKNOWN_TO_TRANSFORMERS)] == []
    assert {name: find_model(str(folder / name)).params for name in counts} == pytest.approx(counts, rel=0.01)
