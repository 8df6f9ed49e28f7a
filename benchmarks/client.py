"""The timed client against a server with known timings, beside vllm-rs: `python -m benchmarks.client`.

The server has one core and each client the other. It needs Linux, a C compiler, and the vLLM that
`make test-vllm` installs, whose wheel holds vllm-rs. It takes about seven minutes.
"""

import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from huggingface_hub import hf_hub_download

from benchmarks.measuring import CACHE_ROOT, TRACEFIT, Usage, measure, within
from tracefit.replay.servers.agent import free_port

STREAMS, OUTPUT_TOKENS, TTFT_MS, STEP_MS = 256, 256, 50, 10
FEW, MANY = 768, 7680  # requests; the difference between the two leaves start-up out
PAIRS = 2
ON_CLIENT_CORE = ("taskset", "-c", "1")


@dataclass(frozen=True)
class Bench:
    url: str
    folder: Path

    def truth(self) -> dict[str, float]:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{self.url}/truth") as reply:
            truth: dict[str, float] = json.load(reply)
        assert not truth["short_writes"], "a client stopped reading"
        return truth

    def replay(
        self,
        prompts: list[int],
        *load: object,
        output: int = OUTPUT_TOKENS,
        gap_s: float = 0,
        pin: bool = True,
    ) -> tuple[Usage, dict[str, Any], dict[str, float]]:
        """One whole command, storing included: its usage, its summary, and the server's truth."""
        log = self.folder / "log.csv"
        rows = "".join(f"{1.8e9 + i * gap_s:.6f},{prompt},{output}\n" for i, prompt in enumerate(prompts))
        log.write_text(f"timestamp,prompt_tokens,output_tokens\n{rows}")
        words = ("replay", log, "--url", self.url, "--store", self.folder / "store", "--json", *load)
        usage = measure(*(ON_CLIENT_CORE if pin else ()), *TRACEFIT, *words)
        summary, truth = json.loads(usage.out), self.truth()
        served = truth["requests"] - 1  # `replay` begins with a trial request
        assert (summary["requests"], summary["failed"], served) == (len(prompts), 0, len(prompts))
        return usage, summary, truth

    def peer(self, requests: int) -> Usage:
        program = next(CACHE_ROOT.glob("vllm-0.35.0/lib/*/site-packages/vllm/vllm-rs"))
        tokenizer = Path(hf_hub_download("openai-community/gpt2", "tokenizer.json")).parent
        words = (
            f"bench serve --backend openai --base-url {self.url} --model gpt2 --disable-tqdm "
            f"--dataset-name random --random-input-len 128 --random-output-len {OUTPUT_TOKENS} --ignore-eos "
            f"--max-concurrency {STREAMS} --num-prompts {requests}"
        )
        usage = measure(*ON_CLIENT_CORE, program, *words.split(), "--tokenizer", tokenizer)
        assert usage.status == 0 and self.truth()["tokens"] >= requests * OUTPUT_TOKENS, usage.out
        return usage

    def sql(self, query: str) -> Any:
        return json.loads(measure(*TRACEFIT, "sql", query, "--store", self.folder / "store", "--json").out)


@contextmanager
def pacer(*, stamps: bool = False) -> Iterator[Bench]:
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), free_port()
        subprocess.run(["cc", "-O2", "-o", folder / "pacer", Path(__file__).with_name("pacer.c")], check=True)
        words = [folder / "pacer", port, TTFT_MS, STEP_MS, 900, *([folder / "stamps"] if stamps else [])]
        with subprocess.Popen(["taskset", "-c", "0", *map(str, words)]) as server:
            time.sleep(0.3)
            try:
                yield Bench(f"http://127.0.0.1:{port}", folder)
            finally:
                server.kill()


def cost(many: int) -> list[bool]:
    with pacer() as bench:
        bench.replay([128], "--concurrency", 1, output=2)  # makes the store
        our_s = their_s = 0.0
        for _ in range(PAIRS):  # in turns, because a shared machine's speed drifts
            small, peer_small = bench.replay([128] * FEW, "--concurrency", STREAMS)[0], bench.peer(FEW)
            large, summary, truth = bench.replay([128] * many, "--concurrency", STREAMS)
            our_s += large.cpu_s - small.cpu_s
            their_s += bench.peer(many).cpu_s - peer_small.cpu_s
        size = sum(f.stat().st_size for f in (bench.folder / "store").rglob("*") if f.is_file())
    ours, theirs = (s / (PAIRS * (many - FEW) * OUTPUT_TOKENS) * 1e6 for s in (our_s, their_s))
    ttft_ms = summary["ttft_mean_ms"] - summary["wait_mean_ms"]
    return [
        within("CPU a token, against vllm-rs", ours / theirs, 0.8, f"{ours:.1f} against {theirs:.1f} µs"),
        within(
            "error of mean send-to-first-token, ms",
            abs(ttft_ms - truth["ttft_mean_ms"]),
            3,
            f"{ttft_ms:.1f} against {truth['ttft_mean_ms']:.1f} ms",
        ),
        within(
            f"memory for {many / FEW:g}× the requests",
            large.gb / small.gb,
            1.5,
            f"{large.gb:.2f} against {small.gb:.2f} GB",
        ),
        within("bytes a token of the whole store", size / (PAIRS * (FEW + many) * OUTPUT_TOKENS), 2.5),
    ]


def accuracy() -> list[bool]:
    with pacer(stamps=True) as bench:
        bench.replay([100 + i for i in range(FEW)], "--concurrency", STREAMS)  # a prompt's length names it
        written = array("q", (bench.folder / "stamps").read_bytes())
        stored = bench.sql(
            "SELECT request_id, list(t_ms ORDER BY token_index) AS t_ms FROM tokens GROUP BY 1"
        )
        _, open_loop, _ = bench.replay([128] * 3000, output=64, gap_s=1 / 200)
    true_ms = defaultdict(list)
    for prompt, t_ns in zip(written[::2], written[1::2], strict=True):
        true_ms[prompt - 100].append(t_ns / 1e6)
    errors = [
        ours - true
        for row in stored
        for ours, true in zip(row["t_ms"], true_ms[row["request_id"]], strict=True)
    ]
    zero_ms = median(errors)  # the two count from different zeros
    return [
        within(
            "p99 error of a token's stamp, ms", quantiles((abs(e - zero_ms) for e in errors), n=100)[-1], 0.1
        ),
        within("p99 lateness of sends at 200 a second, ms", open_loop["late_p99_ms"], 2),
    ]


def sharding() -> list[bool]:
    with pacer() as bench:
        one, two = (
            bench.replay([128] * 256, "--concurrency", 64, "--processes", n, pin=False)[1] for n in (1, 2)
        )
    return [
        within(f"{key}, two processes against one, %", abs(two[key] / one[key] - 1) * 100, 2)
        for key in ("output_tok_s", "tpot_mean_ms")
    ]


if __name__ == "__main__":
    sys.exit(not all([*cost(int(sys.argv[1]) if sys.argv[1:] else MANY), *accuracy(), *sharding()]))
