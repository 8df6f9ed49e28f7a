"""vLLM's `/metrics`, under its old and new names, and `nvidia-smi`, as columns of a run's samples."""

from statistics import fmean

from prometheus_client.parser import text_string_to_metric_families

# The first name that the server has is used: some versions give both.
_NAMES = {
    "running": ("vllm:num_requests_running",),
    "waiting": ("vllm:num_requests_waiting",),
    "kv_usage": ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
    "preemptions_total": ("vllm:num_preemptions_total",),
    "prefix_queries_total": ("vllm:prefix_cache_queries_total", "vllm:gpu_prefix_cache_queries_total"),
    "prefix_hits_total": ("vllm:prefix_cache_hits_total", "vllm:gpu_prefix_cache_hits_total"),
    "draft_tokens_total": ("vllm:spec_decode_num_draft_tokens_total",),
    "accepted_tokens_total": ("vllm:spec_decode_num_accepted_tokens_total",),
    "generated_total": ("vllm:generation_tokens_total",),
    "prompted_total": ("vllm:prompt_tokens_total",),
}
METRIC_NAMES = [name for names in _NAMES.values() for name in names]

GPU_COMMAND = [
    "nvidia-smi",
    "--query-gpu=utilization.gpu,memory.used,temperature.gpu,clocks.sm,power.draw",
    "--format=csv,noheader,nounits",
]


def samples(text: str) -> list[tuple[str, dict[str, str], float]]:
    """Each sample's name, labels and value; none if `text` is not Prometheus's format."""
    try:
        return [
            (s.name, s.labels, s.value)
            for family in text_string_to_metric_families(text)
            for s in family.samples
        ]
    except ValueError:
        return []


def parse_metrics(text: str) -> dict[str, float]:
    """The figures of one page. Over several engines, counts are summed and the fullest cache is kept."""
    values: dict[str, list[float]] = {}
    for name, _, value in samples(text):
        if abs(value) < 2**62:  # neither NaN nor infinite
            values.setdefault(name, []).append(value)
    figures = {}
    for column, names in _NAMES.items():
        if found := next((values[name] for name in names if name in values), None):
            figures[column] = max(found) if column == "kv_usage" else sum(found)
    return figures


def parse_gpus(text: str) -> dict[str, float]:
    """The figures of one run of `GPU_COMMAND`, which prints a line a GPU."""
    rows = [[cell.strip() for cell in line.split(",")] for line in text.splitlines() if line.count(",") == 4]
    columns = [[float(row[i]) for row in rows if row[i].replace(".", "", 1).isdecimal()] for i in range(5)]
    use, memory, heat, clock, power = columns
    figures = {
        "gpu_utilization": fmean(use) / 100 if use else None,
        "gpu_memory_mib": sum(memory) if memory else None,
        "gpu_temperature_c": max(heat, default=None),
        "gpu_clock_mhz": min(clock, default=None),
        "gpu_power_w": sum(power) if power else None,
    }
    return {name: value for name, value in figures.items() if value is not None}
