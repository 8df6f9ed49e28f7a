"""The emulator's /metrics, under vLLM's names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import Histogram, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

_BUCKETS_S = (0.01, 0.02, 0.04, 0.08, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640, 2560)


def _histogram(name: str) -> Histogram:
    return Histogram(f"vllm:{name}", "Emulated.", buckets=_BUCKETS_S, registry=None)


@dataclass
class Totals:
    """Since the emulator started."""

    preemptions: int = 0
    prompt_tokens: int = 0
    generation_tokens: int = 0
    prefix_hits: int = 0
    finished: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    ttft: Histogram = field(default_factory=lambda: _histogram("time_to_first_token_seconds"))
    e2e: Histogram = field(default_factory=lambda: _histogram("e2e_request_latency_seconds"))


@dataclass(frozen=True)
class Snapshot(Collector):
    """One scrape."""

    model: str
    totals: Totals
    running: int
    waiting: int
    kv_usage: float
    cache_config: Mapping[str, Any]
    speculates: bool

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        totals, labels = self.totals, {"engine": "0", "model_name": self.model}
        queried = totals.prompt_tokens if self.cache_config["enable_prefix_caching"] else 0
        speculation = (
            ("spec_decode_num_draft_tokens", "counter", totals.draft_tokens, labels),
            ("spec_decode_num_accepted_tokens", "counter", totals.accepted_tokens, labels),
        )
        for name, kind, value, own_labels in (
            ("num_requests_running", "gauge", self.running, labels),
            ("num_requests_waiting", "gauge", self.waiting, labels),
            ("kv_cache_usage_perc", "gauge", self.kv_usage, labels),
            ("num_preemptions", "counter", totals.preemptions, labels),
            ("prompt_tokens", "counter", totals.prompt_tokens, labels),
            ("generation_tokens", "counter", totals.generation_tokens, labels),
            ("prefix_cache_queries", "counter", queried, labels),
            ("prefix_cache_hits", "counter", totals.prefix_hits, labels),
            *(speculation if self.speculates else ()),
            ("request_success", "counter", totals.finished, labels | {"finished_reason": "length"}),
            (
                "cache_config_info",
                "gauge",
                1,
                {"engine": "0"} | {k: str(v) for k, v in self.cache_config.items()},
            ),
        ):
            metric = Metric(f"vllm:{name}", "Emulated.", kind)
            metric.add_sample(metric.name + ("_total" if kind == "counter" else ""), own_labels, value)
            yield metric
        for histogram in (totals.ttft, totals.e2e):
            for metric in histogram.collect():
                metric.samples = [sample._replace(labels=labels | sample.labels) for sample in metric.samples]
                yield metric
