"""`tracefit ingest` and `synth`: the commands that make a trace."""

import dataclasses
import logging
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Final

from cyclopts import Parameter, validators

from tracefit.flows.cli.app import COMMON, TRAFFIC, Common, app
from tracefit.flows.cli.options import show
from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.options import ReadOptions
from tracefit.replay.workload.options import MAX_SEED

if TYPE_CHECKING:
    from tracefit.analysis.store import Store
    from tracefit.replay.workload.synth import MixPart

DETECT_EVERYTHING = ReadOptions()

log = logging.getLogger(__name__)

SHAPE_REQUESTS = 1000


@app.command(group=TRAFFIC)
def ingest(
    *logs: Annotated[str, Parameter(name="LOG", allow_leading_hyphen=True, required=True)],
    name: str | None = None,
    append: bool = False,
    replace: bool = False,
    dry_run: bool = False,
    options: Annotated[ReadOptions, Parameter(name="*", group="How logs are read")] = DETECT_EVERYTHING,
    common: Common = COMMON,
) -> int:
    """Read request logs into a stored trace.

    Example: `tracefit ingest logs/*.jsonl.gz --name prod --append`

    Parameters
    ----------
    logs
        Files, folders, globs, URLs (s3://, gs://, az://, https://), or - for standard input.
    name
        The trace's name. Default: the first log's stem.
    append
        Add to the trace if it exists. Requests that it already has are not added twice.
    replace
        Make these logs alone the trace's next version.
    dry_run
        Store nothing. Show the format, where each field comes from, the first requests, and the totals.
    """
    if flag := next((word for word in logs if word.startswith("--")), None):
        raise InputError(f"Unknown option: {flag}. (--help lists the options.)")
    if append and replace:
        raise InputError("--append keeps the trace's requests and --replace drops them: choose one.")
    from tracefit.analysis.traffic import ingest as job

    if dry_run:
        if append:
            log.info("A dry run reads the logs alone, so its totals include what the trace may already have.")
        return show(job.dry_run(logs, options), common)
    if_exists: Final = "append" if append else "replace" if replace else "refuse"
    return show(job.ingest(common.store, logs, name, options, if_exists=if_exists), common)


@app.command(group=TRAFFIC)
def synth(
    *profiles: Annotated[str, Parameter(name="PROFILE")],
    name: str,
    requests: int | None = None,
    duration: str | None = None,
    rate: float | None = None,
    growth: float = 1.0,
    shape: str | None = None,
    spread: float = 0.0,
    arrivals: str | None = None,
    seed: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=MAX_SEED))] = 0,
    replace: bool = False,
    common: Common = COMMON,
) -> None:
    """Make a new trace from profiles, or from a plain shape.

    Example: `tracefit synth prod --name next-year --growth 3 --duration 1h`

    Parameters
    ----------
    profiles
        Profile files or fitted traces. To mix them, give each a weight: chat.json:3 agents.json:1.
    name
        The new trace's name.
    requests
        How many requests to make. Any two of requests, duration and rate fix the third.
    duration
        How long the trace lasts, such as 2h. Default: as long as the profile.
    rate
        Mean requests a second. Default: the profile's. A shape with no rate has no times.
    growth
        Multiply the rate by this.
    shape
        In place of a profile: PROMPT/OUTPUT tokens, or chat, reasoning or summarization. Commas mix them.
    spread
        A shape's lengths are uniform within this share of it, such as 0.2.
    arrivals
        A shape's arrivals: poisson (the default), constant, or gamma:CV such as gamma:2.
    seed
        Seed for every draw.
    replace
        Make this the next version of a trace that exists.
    """
    from tracefit.analysis.store.traces import save_trace
    from tracefit.replay.workload import synth as drawing
    from tracefit.replay.workload.options import parse_duration
    from tracefit.replay.workload.synth import extent, shape_trace

    if bool(profiles) == bool(shape):
        raise InputError("Give either a profile (from `tracefit fit`) or --shape, such as --shape 1000/256.")
    if profiles and (spread or arrivals):
        raise InputError(
            "A profile has its own lengths and arrivals: --spread and --arrivals go with --shape."
        )
    duration_s = parse_duration(duration, "--duration") if duration else None
    store = common.open()
    if shape:
        count, rate = extent(requests, duration_s, rate, growth, default=SHAPE_REQUESTS)
        if rate is None and arrivals:
            raise InputError("--arrivals needs a rate: add --rate, in requests a second.")
        if rate is None:
            log.warning("With no --rate the trace has no times. Run it with --concurrency N.")
        trace = shape_trace(shape, count, spread=spread, rate=rate, arrivals=arrivals or "poisson", seed=seed)
    else:
        parts = [_part(store, text, labelled=len(profiles) > 1) for text in profiles]
        trace = drawing.synth(
            parts, requests=requests, duration_s=duration_s, rate=rate, growth=growth, seed=seed
        )
    stored = save_trace(
        store, dataclasses.replace(trace, name=name), if_exists="replace" if replace else "refuse"
    )
    from tracefit.analysis.traffic.ingest import IngestResult

    show(IngestResult(**vars(stored)), common)


def _part(store: "Store", text: str, *, labelled: bool) -> "MixPart":
    from tracefit.analysis.traffic.fit import resolve_profile
    from tracefit.replay.workload.synth import MixPart

    weighted = None if Path(text).exists() else re.fullmatch(r"(.+)[:=](-?\d*\.?\d+)", text)
    source, weight = (weighted[1], float(weighted[2])) if weighted else (text, 1.0)
    label = Path(source).name.removesuffix(".json").removesuffix(".profile")
    return MixPart(resolve_profile(store, source), weight, label if labelled else None)
