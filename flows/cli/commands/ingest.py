"""`tracefit ingest`."""

import logging
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from tracefit.flows.cli.app import COMMON, TRAFFIC, Common, app
from tracefit.flows.cli.output import log_diagnostics, print_json, print_table, say
from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.options import ReadOptions

if TYPE_CHECKING:
    from tracefit.analysis.store.traces import Ingested
    from tracefit.replay.traces.preview import Preview

DETECT_EVERYTHING = ReadOptions()
_SHOWN_BAD_LINES, _SHOWN_NAMES = 20, 20

log = logging.getLogger(__name__)


@app.command(group=TRAFFIC)
def ingest(
    *logs: Annotated[str, Parameter(name="LOG", allow_leading_hyphen=True, required=True)],
    name: str | None = None,
    append: bool = False,
    replace: bool = False,
    dry_run: bool = False,
    options: Annotated[ReadOptions, Parameter(name="*", group="How logs are read")] = DETECT_EVERYTHING,
    common: Common = COMMON,
) -> None:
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
    if dry_run:
        from tracefit.replay.traces.preview import preview

        if append:
            log.info("A dry run reads the logs alone, so its totals include what the trace may already have.")
        _show_preview(preview(logs, options), common.json)
        return
    from tracefit.analysis.store import traces

    if_exists: traces.IfExists = "append" if append else "replace" if replace else "refuse"
    show_trace(traces.ingest(common.open(), logs, name, options, if_exists=if_exists), common.json)


def show_trace(stored: "Ingested", as_json: bool) -> None:
    """Print what a trace now holds."""
    log_diagnostics(stored.warnings)
    if as_json:
        print_json(asdict(stored))
    else:
        _show_totals(f"{stored.trace}, version {stored.version}", stored, stored.added)


def _show_preview(seen: "Preview", as_json: bool) -> None:
    for note in seen.notes:
        log.info("%s", note)
    log_diagnostics([*map(str, seen.bad_lines[:_SHOWN_BAD_LINES]), *seen.warnings])
    if as_json:
        print_json(asdict(seen))
        return
    print_table(["field", "read from"], seen.fields.items())
    say()
    print_table(list(seen.first_requests[0]), (list(row.values()) for row in seen.first_requests))
    say()
    _show_totals("Dry run, nothing stored", seen, seen.requests)


def _show_totals(title: str, read: "Ingested | Preview", added: int) -> None:
    from tracefit.replay.workload.spans import duration_text

    span = "with no times" if read.span_s is None else f"over {duration_text(read.span_s)}"
    say(f"{title} ({read.format}): {read.requests:,} requests {span}")
    for side, tokens in (("prompt", read.prompt_tokens), ("output", read.output_tokens)):
        say(f"  {side} tokens  {tokens:,} ({tokens / read.requests:,.0f} a request)")
    if added != read.requests:
        say(f"  new requests   {added:,}")
    for label, counts in (
        ("models", read.models),
        ("skipped", read.skipped),
        ("kept as demand", read.unserved),
    ):
        if counts:
            shown = [f"{count:,} {name}" for name, count in counts.items()]
            more = f", and {len(shown) - _SHOWN_NAMES:,} more" if len(shown) > _SHOWN_NAMES else ""
            say(f"  {label:14} {', '.join(shown[:_SHOWN_NAMES])}{more}")
