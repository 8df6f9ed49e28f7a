"""`tracefit kv`."""

import logging
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING

from tracefit.flows.cli.app import (
    COMMON,
    EVERY_REQUEST,
    PLAN,
    RECORDED_TIMING,
    Common,
    LoadOptions,
    SelectionOptions,
    app,
)
from tracefit.flows.cli.engine import NO_HARDWARE, VLLM_DEFAULTS, EngineOptions, Hardware
from tracefit.flows.cli.output import log_diagnostics, print_json, print_table, say
from tracefit.replay.core.errors import InputError

if TYPE_CHECKING:
    from tracefit.analysis.whatif.kv import Demand, KvFit

log = logging.getLogger(__name__)
_BAR = 30


@app.command(group=PLAN)
def kv(
    trace: str | None = None,
    /,
    *,
    hardware: Hardware = NO_HARDWARE,
    shape: str | None = None,
    engine: EngineOptions = VLLM_DEFAULTS,
    selection: SelectionOptions = EVERY_REQUEST,
    load: LoadOptions = RECORDED_TIMING,
    common: Common = COMMON,
) -> None:
    """Show a GPU's memory budget, and whether a shape or a trace fits the KV cache.

    Example: `tracefit kv --model llama-3.1-8b --gpu H100-SXM --shape 1000/1000`

    Parameters
    ----------
    trace
        A stored trace or a log file, whose demand on the cache is simulated.
    shape
        Prompt and output tokens of one request, such as 8000/1000.
    """
    from tracefit.analysis.whatif.kv import kv_fit, trace_fit
    from tracefit.replay.workload.shapes import parse_shape

    if trace and shape:
        raise InputError("Give a trace or --shape, not both.")
    if not trace and (selection, load) != (EVERY_REQUEST, RECORDED_TIMING):
        raise InputError("The options that choose and offer requests need a trace. Name one, or drop them.")
    deployment = hardware.deployment(engine.given, check=False)
    if trace:
        from tracefit.analysis.store.traces import resolve_workload

        workload = resolve_workload(common.open(), trace, selection, served=deployment.log_names)
        fit = trace_fit(deployment, workload, load)
    else:
        fit = kv_fit(deployment, parse_shape(shape) if shape else None)
    log_diagnostics(fit.warnings)
    if common.json:
        if fit.message:
            log.warning("%s", fit.message)
        print_json(asdict(fit))
    else:
        _show(fit)


def _show(fit: "KvFit") -> None:
    say(f"{fit.model} on {fit.gpu_count} × {fit.gpu or 'GPU'} (ESTIMATED)\n")
    if fit.memory_gib:
        print_table(("each GPU", "GiB"), ((name, round(size, 2)) for name, size in fit.memory_gib.items()))
        say()
    say(f"A token takes {fit.kv_bytes_per_token:,} bytes, and the cache holds {fit.kv_tokens:,} tokens.")
    if fit.data_parallel_size > 1:
        say(f"That and all below is for each of the {fit.data_parallel_size} data-parallel ranks.")
    if set(fit.cache_groups) != {"full"}:
        groups = ", ".join(f"{count} {kind}" for kind, count in Counter(fit.cache_groups).items())
        say(
            f"Its cache groups are {groups}, in blocks of {fit.block_size:,} tokens. Windows and states do "
            f"not grow with a request, so that is room for {fit.context_tokens:,} tokens of context."
        )
    if fit.requests_that_fit is not None:
        say(
            f"{fit.requests_that_fit:,} requests of {fit.shape} fit at once; max_num_seqs is "
            f"{fit.max_num_seqs:,}."
        )
    if fit.batches:
        say()
        columns = ("max_num_seqs", "tokens each", f"{fit.shape} fits")[: 3 if fit.shape else 2]
        print_table(columns, ((row.batch, row.tokens_each, row.fits)[: len(columns)] for row in fit.batches))
    if fit.demand:
        _show_demand(fit.demand, fit)
    say(f"\nFits: {'yes' if fit.fits else 'no'}")
    if fit.message:
        say(fit.message)


def _show_demand(demand: "Demand", fit: "KvFit") -> None:
    say(
        f"\n{demand.over_max_model_len:.2%} of {demand.requests:,} requests exceed max_model_len "
        f"{fit.max_model_len:,}."
    )
    if demand.peak_tokens is None:
        return
    say("SIMULATED demand of the others, if the cache had no limit:\n")
    scale = _BAR / max(demand.peak_tokens, fit.context_tokens)
    room = round(fit.context_tokens * scale)
    rows = []
    for period in demand.periods:
        bar = ("█" * round(period.peak_tokens * scale)).ljust(room)
        share = f"{period.peak_tokens / fit.context_tokens:4.0%} {bar[:room]}|{bar[room:]}"
        rows.append((period.start_s, period.mean_tokens, period.peak_tokens, share))
    print_table(("from s", "mean tokens", "peak tokens", "peak against capacity"), rows)
    say(
        f"\nDemand peaks at {demand.peak_tokens:,} tokens and is over capacity "
        f"{demand.time_over_capacity:.1%} of the time. With the cache as it is, there are "
        f"{demand.preemptions:,} preemptions."
    )
    if (demand.peak_waiting or 0) > fit.max_num_seqs:
        say(
            f"Up to {demand.peak_waiting:,} requests wait even so: more cache alone would not serve this "
            "load."
        )
