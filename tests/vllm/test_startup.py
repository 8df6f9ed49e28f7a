"""Our start-up checks against those that vLLM makes before it needs a GPU."""

import json

import pytest

from tracefit.replay.deployment.serve_line import from_words
from tracefit.replay.simulator.fleet import Deployment

pytestmark = pytest.mark.vllm

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 384,
    "intermediate_size": 768,
    "num_attention_heads": 6,
    "num_hidden_layers": 2,
    "vocab_size": 4096,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}
DRAFT = "-sc.method draft_model -sc.num_speculative_tokens 2 -sc.model"
# The last word of a line that is refused, and of one that starts.
LINES = {
    "--max-model-len": ("8193", "8192"),
    "-tp": ("4", "1"),
    "--max-num-seqs 64 --max-num-batched-tokens": ("63", "64"),
    "--no-enable-chunked-prefill --max-num-batched-tokens": ("8191", "8192"),
    "--long-prefill-token-threshold": ("8193", "8192"),
    "--kv-cache-dtype": ("float16", "bfloat16"),
    "--dtype half --kv-cache-dtype": ("bfloat16", "float16"),
    "--enable-lora --max-lora-rank": ("24", "32"),
    "--enable-lora --max-loras 4 --max-cpu-loras": ("3", "4"),
    "": ("--enable-expert-parallel", "--no-enable-expert-parallel"),
    DRAFT: ("{other}", "{model}"),
    f"{DRAFT} {{model}} -sc.draft_tensor_parallel_size": ("2", "1"),
}


def test_we_refuse_the_lines_that_vllm_refuses_and_no_others(objections, tmp_path):
    folders = {"model": tmp_path / "model", "other": tmp_path / "other"}
    for folder, vocab in zip(folders.values(), (4096, 2048), strict=True):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(CONFIG | {"vocab_size": vocab}))
    lines = [f"{start} {last}".format(**folders).split() for start, both in LINES.items() for last in both]
    theirs = objections([[str(folders["model"]), *words] for words in lines])
    assert [bool(each) for each in theirs] == [True, False] * len(LINES), theirs
    for words, refusal in zip(lines, theirs, strict=True):
        ours = Deployment.from_flags(str(folders["model"]), "H100", from_words(words), check=False).refusal()
        assert bool(ours) == bool(refusal), (words, ours, refusal)
