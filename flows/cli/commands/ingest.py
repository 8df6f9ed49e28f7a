"""`tracefit ingest`."""

import logging
from typing import Annotated, Final

from cyclopts import Parameter

from tracefit.flows.cli.app import COMMON, TRAFFIC, Common, app
from tracefit.flows.cli.options import show
from tracefit.replay.core.errors import InputError
from tracefit.replay.traces.options import ReadOptions

DETECT_EVERYTHING = ReadOptions()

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
) -> int:
    """Read request logs into a stored trace.

    Example: `tracefit ingest logs/*.jsonl.gz --name prod --append`

    Parameters
    ----------
    logs
        Files, folders, globs, URLs (s3://, gs://, az://, https://), Delta or Iceberg tables,
        postgresql://HOST/DATABASE, prometheus+http://HOST:9090, or - for standard input.
    name
        The trace's name. Default: the first log's stem.
    append
        Add to the trace if it exists. Only what is new is read, and no request is added twice.
    replace
        Make these logs alone the trace's next version. With --since or --until, replace only that period.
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
