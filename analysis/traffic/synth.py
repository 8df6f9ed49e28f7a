"""The `synth` job."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.jobs.requests import SynthRequest
from tracefit.analysis.store import Store, open_store
from tracefit.analysis.store.traces import save_trace
from tracefit.analysis.traffic.fit import resolve_profile
from tracefit.analysis.traffic.ingest import IngestResult
from tracefit.replay.core.errors import InputError
from tracefit.replay.workload import synth as drawing
from tracefit.replay.workload.options import parse_duration

log = logging.getLogger(__name__)

_SHAPE_REQUESTS = 1000


@job(SynthRequest)
def synth(store: StoreOrPath, request: SynthRequest) -> IngestResult:
    """Make and store a new trace from profiles, or from a plain shape."""
    profiles, count, rate, seed = request.profiles, request.requests, request.rate, request.seed
    if bool(profiles) == bool(request.shape):
        raise InputError("Give either a profile (from `tracefit fit`) or --shape, such as --shape 1000/256.")
    if profiles and (request.spread or request.arrivals):
        raise InputError(
            "A profile has its own lengths and arrivals: --spread and --arrivals go with --shape."
        )
    duration_s = parse_duration(request.duration, "--duration") if request.duration else None
    store = open_store(store)
    if request.shape:
        count, rate = drawing.extent(count, duration_s, rate, request.growth, default=_SHAPE_REQUESTS)
        if rate is None and request.arrivals:
            raise InputError("--arrivals needs a rate: add --rate, in requests a second.")
        if rate is None:
            log.warning("With no --rate the trace has no times. Run it with --concurrency N.")
        arrivals = request.arrivals or "poisson"
        trace = drawing.shape_trace(
            request.shape, count, spread=request.spread, rate=rate, arrivals=arrivals, seed=seed
        )
    else:
        parts = [_part(store, text, labelled=len(profiles) > 1) for text in profiles]
        trace = drawing.synth(
            parts, requests=count, duration_s=duration_s, rate=rate, growth=request.growth, seed=seed
        )
    stored = save_trace(
        store, replace(trace, name=request.name), if_exists="replace" if request.replace else "refuse"
    )
    return IngestResult(**vars(stored))


def _part(store: Store, text: str, *, labelled: bool) -> drawing.MixPart:
    weighted = None if Path(text).exists() else re.fullmatch(r"(.+)[:=](-?\d*\.?\d+)", text)
    source, weight = (weighted[1], float(weighted[2])) if weighted else (text, 1.0)
    label = Path(source).name.removesuffix(".json").removesuffix(".profile")
    return drawing.MixPart(resolve_profile(store, source), weight, label if labelled else None)
