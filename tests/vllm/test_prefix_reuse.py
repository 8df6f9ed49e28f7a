import json
import re
from pathlib import Path

import httpx
import pytest

from tracefit import sample_traces

pytestmark = pytest.mark.vllm

CACHE_BLOCKS = 30_000  # of 16 tokens: every prompt of the slice fits at once


def mooncake_slice():
    """The first requests that SmolLM2's context holds, with short replies, since only prompts matter."""
    public = Path(__file__).resolve().parents[3] / "shared" / "traces" / "mooncake_arxiv_head1000.jsonl"
    log = public if public.exists() else Path(sample_traces.__file__).parent / "agentic.jsonl"
    records = map(json.loads, log.read_text().splitlines())
    return [record | {"output_length": 2} for record in records if record["input_length"] < 8000][:60]


def ideal_hit_rate(records):
    seen, hits = set(), 0
    for record in records:
        blocks = record["hash_ids"]
        leading = next((index for index, block in enumerate(blocks) if block not in seen), len(blocks))
        hits += min(512 * leading, record["input_length"])
        seen.update(blocks)
    return hits / sum(record["input_length"] for record in records)


def counters(url):
    text = httpx.get(f"{url}/metrics", trust_env=False).text
    pattern = r"^vllm:prefix_cache_{}_total\S* (\S+)$"
    return [float(re.search(pattern.format(name), text, re.MULTILINE)[1]) for name in ("hits", "queries")]


def test_a_mooncake_slice_gets_its_ideal_prefix_hit_rate(start_vllm, cli, tmp_path):
    records = mooncake_slice()
    (log := tmp_path / "slice.jsonl").write_text("\n".join(map(json.dumps, records)))
    tokens, ideal = sum(record["input_length"] for record in records), ideal_hit_rate(records)
    assert tokens < 16 * CACHE_BLOCKS
    assert 0.2 < ideal < 0.9
    flags = {"max_model_len": 8192, "num_gpu_blocks_override": CACHE_BLOCKS, "enable_prefix_caching": True}
    with start_vllm(step_ms=2, token_ms=0.001, **flags) as url:
        assert cli("replay", log, "--url", url, "--concurrency", 1, "--json").json["failed"] == 0
        hits, queries = counters(url)
    print(f"ideal {ideal:.4f}, hit {hits / tokens:.4f}; {queries - tokens:.0f} tokens of warm-up")
    assert tokens <= queries < 1.2 * tokens  # the rest is the warm-up, which shares nothing
    assert hits / tokens == pytest.approx(ideal, abs=0.02)
