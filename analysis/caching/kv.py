"""The `kv` job."""

from collections import Counter
from dataclasses import dataclass

from tracefit.analysis.caching.kv_fit import Demand, KvFit, kv_fit, trace_fit
from tracefit.analysis.document.model import Document, Section, Table
from tracefit.analysis.document.result import Result
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.jobs.requests import KvRequest
from tracefit.analysis.store import open_store
from tracefit.analysis.store.traces import resolve_workload
from tracefit.replay.core.errors import InputError
from tracefit.replay.workload.options import Load, Selection
from tracefit.replay.workload.shapes import parse_shape

_BAR = 30


@dataclass(frozen=True)
class KvResult(KvFit, Result):
    def document(self) -> Document:
        evidence = [*filter(None, [self.message])]
        evidence.append(
            f"A token takes {self.kv_bytes_per_token:,} bytes, and the cache holds {self.kv_tokens:,} tokens."
        )
        if self.data_parallel_size > 1:
            evidence.append(
                f"That and all below is for each of the {self.data_parallel_size} data-parallel ranks."
            )
        if set(self.cache_groups) != {"full"}:
            groups = ", ".join(f"{count} {kind}" for kind, count in Counter(self.cache_groups).items())
            evidence.append(
                f"Its cache groups are {groups}, in blocks of {self.block_size:,} tokens. Windows and states "
                f"do not grow with a request, so that is room for {self.context_tokens:,} tokens of context."
            )
        if self.requests_that_fit is not None:
            evidence.append(
                f"{self.requests_that_fit:,} requests of {self.shape} fit at once; max_num_seqs is "
                f"{self.max_num_seqs:,}."
            )
        memory = [(name, round(size, 2)) for name, size in (self.memory_gib or {}).items()]
        document = Document(
            f"{self.model} on {self.gpu_count} × {self.gpu or 'GPU'} (ESTIMATED)",
            f"Fits: {'yes' if self.fits else 'no'}",
            evidence=evidence,
            table=Table(("each GPU", "GiB"), memory) if memory else None,
            warnings=self.warnings,
        )
        if batches := [(row.batch, row.tokens_each, row.fits) for row in self.batches]:
            table = Table(
                ("max_num_seqs", "tokens each", f"{self.shape} fits"), batches
            ).without_empty_columns()
            document.sections.append(Section("A full batch", tables=[table]))
        if self.demand:
            document.sections.append(self._demand(self.demand))
        return document

    def _demand(self, demand: Demand) -> Section:
        lines = [
            f"{demand.over_max_model_len:.2%} of {demand.requests:,} requests exceed max_model_len "
            f"{self.max_model_len:,}."
        ]
        if demand.peak_tokens is None:
            return Section("The trace", lines)
        lines.append(
            f"With no limit on the cache, the others' demand peaks at {demand.peak_tokens:,} tokens and is "
            f"over capacity {demand.time_over_capacity:.1%} of the time. With the cache as it is, there are "
            f"{demand.preemptions:,} preemptions."
        )
        if (demand.peak_waiting or 0) > self.max_num_seqs:
            lines.append(
                f"Up to {demand.peak_waiting:,} requests wait even so: more cache alone would not serve this "
                "load."
            )
        scale = _BAR / max(demand.peak_tokens, self.context_tokens)
        room, rows = round(self.context_tokens * scale), []
        for period in demand.periods:
            bar = ("█" * round(period.peak_tokens * scale)).ljust(room)
            share = f"{period.peak_tokens / self.context_tokens:4.0%} {bar[:room]}|{bar[room:]}"
            rows.append((period.start_s, period.mean_tokens, period.peak_tokens, share))
        return Section(
            "The trace, SIMULATED",
            lines,
            [Table(("from s", "mean tokens", "peak tokens", "peak against capacity"), rows)],
        )


@job(KvRequest)
def kv(store: StoreOrPath, request: KvRequest) -> KvResult:
    """Give a GPU's memory budget, and whether a shape or a trace fits the KV cache."""
    if request.trace and request.shape:
        raise InputError("Give a trace or --shape, not both.")
    if not request.trace and (dict(request.selection), dict(request.load)) != (
        dict(Selection()),
        dict(Load()),
    ):
        raise InputError("The options that choose and offer requests need a trace. Name one, or drop them.")
    fleet = request.server.fleet(check=False)
    if not request.trace:
        return KvResult(**vars(kv_fit(fleet, parse_shape(request.shape) if request.shape else None)))
    workload = resolve_workload(
        open_store(store), request.trace, request.selection, served=fleet.replica.log_names
    )
    return KvResult(**vars(trace_fit(fleet, workload, request.load)))
