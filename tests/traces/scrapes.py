"""What Prometheus would have scraped from vLLM, for requests whose times are known."""

from collections import defaultdict

import numpy as np

# As in the /metrics of vLLM 0.35.
TTFT_EDGES = [
    0.001,
    0.005,
    0.01,
    0.02,
    0.04,
    0.06,
    0.08,
    0.1,
    0.25,
    0.5,
    0.75,
    1,
    2.5,
    5,
    7.5,
    10,
    20,
    40,
    80,
]
OLD_NAMES = {
    "inter_token_latency_seconds_sum": "time_per_output_token_seconds_sum",
    "prefix_cache_queries_total": "gpu_prefix_cache_queries_total",
    "prefix_cache_hits_total": "gpu_prefix_cache_hits_total",
}


class History:
    def __init__(self):
        self.lines = defaultdict(list)

    def add_pod(self, labels, scrapes, requests, *, max_model_len=131_072, blocks=20_000, names=None):
        """One life of a process. `requests` has arrays: arrived, first, last, prompt, output and cached."""
        text = ",".join(f'{name}="{value}"' for name, value in labels.items())
        arrived, first, last, output = (requests[name] for name in ("arrived", "first", "last", "output"))

        def so_far(at, amounts):
            order = np.argsort(at)
            return np.append(0, np.cumsum(amounts[order]))[np.searchsorted(at[order], scrapes, "right")]

        def add(name, values, more=""):
            series = f"vllm:{(names or {}).get(name, name)}{{{text}{more}}}"
            self.lines[series] += (f"{series} {v} {t:.3f}\n" for t, v in zip(scrapes, values, strict=True))

        lengths = [m * 10**e for e in range(7) for m in (1, 2, 5) if m * 10**e <= max_model_len]
        for name, at, values, edges in (
            ("request_prompt_tokens", last, requests["prompt"], lengths),
            ("request_generation_tokens", last, output, lengths),
            ("time_to_first_token_seconds", first, first - arrived, TTFT_EDGES),
        ):
            add(f"{name}_sum", so_far(at, values))
            for edge in (*map(float, edges), np.inf):
                add(f"{name}_bucket", so_far(at, values <= edge), f',le="{str(edge).replace("inf", "+Inf")}"')
        decoded = ((scrapes[:, None] - first) / (last - first).clip(1e-9)).clip(0, 1)
        started = so_far(first, np.ones(len(first)))
        add("inter_token_latency_seconds_sum", decoded @ (last - first))
        add("generation_tokens_total", started + (decoded @ (output - 1)).round())
        add("prefix_cache_queries_total", so_far(first, requests["prompt"]))
        add("prefix_cache_hits_total", so_far(first, requests["cached"]))
        add("num_requests_running", started - so_far(last, np.ones(len(last))))
        add("cache_config_info", np.ones(len(scrapes)), f',block_size="16",num_gpu_blocks="{blocks}"')

    def write(self, path):
        path.write_text("".join(line for lines in self.lines.values() for line in lines) + "# EOF\n")
        return path
