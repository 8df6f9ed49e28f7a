"""`tracefit ingest`."""

import logging
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from tracefit.flows.cli.app import COMMON, Common, app
from tracefit.flows.cli.output import print_json, say
from tracefit.replay.errors import InputError
from tracefit.replay.traces.options import ReadOptions

if TYPE_CHECKING:
    from tracefit.analysis.store.traces import Ingested

DETECT_EVERYTHING = ReadOptions()

log = logging.getLogger(__name__)


@app.command
def ingest(
    *logs: Annotated[str, Parameter(name="LOG", allow_leading_hyphen=True, required=True)],
    name: str | None = None,
    append: bool = False,
    replace: bool = False,
    options: Annotated[ReadOptions, Parameter(name="*", group="How logs are read")] = DETECT_EVERYTHING,
    common: Common = COMMON,
) -> None:
    """Read request logs into a stored trace.

    Example: `tracefit ingest logs/*.jsonl.gz --name prod --append`

    Parameters
    ----------
    logs
        Files, folders, globs, s3:// locations, or - for standard input.
    name
        The trace's name. Default: the first log's stem.
    append
        Add to the trace if it exists. Requests that it already has are not added twice.
    replace
        Make these logs alone the trace's next version.
    """
    from tracefit.analysis.store import traces

    if flag := next((word for word in logs if word.startswith("--")), None):
        raise InputError(f"Unknown option: {flag}. (--help lists the options.)")
    if append and replace:
        raise InputError("--append keeps the trace's requests and --replace drops them: choose one.")
    if_exists: traces.IfExists = "append" if append else "replace" if replace else "refuse"
    show_trace(traces.ingest(common.open(), logs, name, options, if_exists=if_exists), common.json)


def show_trace(stored: "Ingested", as_json: bool) -> None:
    """Print what a trace now holds."""
    from tracefit.replay.workload.spans import duration_text

    for warning in stored.warnings:
        log.warning("%s", warning)
    if as_json:
        print_json(asdict(stored))
        return
    span = "with no times" if stored.span_s is None else f"over {duration_text(stored.span_s)}"
    say(f"{stored.trace}, version {stored.version} ({stored.format}): {stored.requests:,} requests {span}")
    for side, tokens in (("prompt", stored.prompt_tokens), ("output", stored.output_tokens)):
        say(f"  {side} tokens  {tokens:,} ({tokens / stored.requests:,.0f} a request)")
    if stored.added != stored.requests:
        say(f"  new requests   {stored.added:,}")
    if stored.skipped:
        say(f"  skipped        {', '.join(f'{n:,} {reason}' for reason, n in stored.skipped.items())}")
