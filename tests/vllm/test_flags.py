"""Our table of flags, and the lines that we print, against vLLM's own argument parser."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings

from tests.config import lines
from tracefit.replay.deployment.flags import NEWEST_VLLM, number_in, resolve, table
from tracefit.replay.deployment.serve_line import ServeLine, read_line

pytestmark = pytest.mark.vllm

CURRENT = {name: row for name, row in table().items() if not row.retired}
TYPED = [
    "org/m -tp 2 -q fp8 -O2 --no-enable-prefix-caching --disable-chunked-prefill --max_model_len=32k",
    "org/m --tensor-parallel 4 --gpu-memory-util 0.5 --served-model-name a b -ep --max-model-len -1",
    "org/m -cc.mode=3 -cc.pass_config.fuse_norm true -cc.custom_ops+=a,b -cc.custom_ops+ c -cc.size 2k",
    """org/m --hf-overrides '{"a": 1}' --hf_overrides.b_c 2 --max-num-seqs 1 --max-num-seqs 2""",
    "org/m --max-num-seqs 4 --config {yaml}",
]


@pytest.fixture(scope="module")
def vllm(vllm_venv, tmp_path_factory):
    """vLLM's flags, and pairs of a config as we have it and as vLLM reads its line."""
    folder, configs = tmp_path_factory.mktemp("flags"), []
    (folder / "v.yaml").write_text(
        "max-num-seqs: 8\nblock_size: 32\nasync-scheduling: false\nhf-overrides: {a: 1}"
    )

    @settings(max_examples=500)
    @given(lines.configs([name for name in lines.NAMES if name in CURRENT and name != "lora_modules"]))
    def collect(flags):
        configs.append((flags, shlex.split(str(ServeLine("org/m", flags)))[2:]))

    collect()
    typed = [text.replace("{yaml}", str(folder / "v.yaml")) for text in TYPED]
    configs += [(read_line(text).flags, shlex.split(text)) for text in typed]
    # vLLM looks for its config file only after the word `serve`, or before every other word.
    words = [[*each[1:], "--model", each[0]] if "--config" in each else each for _, each in configs]
    (folder / "in").write_text(json.dumps(words))
    script = Path(__file__).with_name("parser.py")
    subprocess.run([vllm_venv / "bin" / "python", "-P", script, folder / "in", folder / "out"], check=True)
    found = json.loads((folder / "out").read_text())
    return found["flags"], zip([flags for flags, _ in configs], found["parsed"], strict=True)


def test_the_table_has_every_flag_with_its_spellings_and_defaults(vllm):
    flags = {name: flag for name, flag in vllm[0].items() if name not in ("help", "model_tag")}
    assert flags.keys() == CURRENT.keys()
    for name, flag in flags.items():
        row = CURRENT[name]
        # Old versions had --disable-log-requests as a flag of its own. Kept as written, it suits them all.
        spellings = [each for each in flag["spellings"] if each != "--disable-log-requests"]
        assert [resolve(each) for each in spellings] == [
            (name, each in flag["negative"]) for each in spellings
        ]
        assert (
            row.takes == "switch",
            row.takes == "nothing",
            row.takes == "list",
            row.takes == "integer",
        ) == (
            flag["action"] == "EnableDisableAction",
            flag["action"] == "_StoreTrueAction",
            flag["nargs"] == "+",
            flag["type"] == "int" and flag["nargs"] != "+",
        ), name
        if row.default_in(NEWEST_VLLM) is not None and flag["default"] is not None:
            assert row.default_in(NEWEST_VLLM) == flag["default"], name


def test_vllm_reads_each_line_as_we_do(vllm):
    for ours, theirs in vllm[1]:
        assert (theirs.pop("model_tag", None) or theirs.pop("model")) == "org/m"
        assert theirs.keys() == ours.keys()
        for name, value in ours.items():
            takes, found = CURRENT[name].takes, theirs[name]
            if takes == "json":
                assert json.loads(found) == value
            elif takes == "list":
                assert [*map(str, found)] == (value if isinstance(value, list) else [value])
            else:
                assert found == (number_in(value) if takes == "size" else value), name
