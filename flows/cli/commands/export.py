"""`tracefit export`."""

from pathlib import Path
from typing import Literal

from tracefit.flows.cli.app import ANSWER, COMMON, Common, app
from tracefit.flows.cli.output import print_json, say
from tracefit.replay.core.errors import InputError


@app.command(group=ANSWER)
def export(
    trace: str | None = None,
    /,
    *,
    out: str,
    format: Literal["duckdb", "parquet", "csv", "mooncake"] | None = None,
    no_tokens: bool = False,
    common: Common = COMMON,
) -> None:
    """Copy the store's views for analysts on other machines, or write a trace for other tools.

    Example: `tracefit export --out results.duckdb`, or `tracefit export prod --out prod.jsonl`

    Parameters
    ----------
    trace
        Write this trace as Mooncake JSON Lines, and not the store.
    out
        A .duckdb file, which may be s3://BUCKET/KEY; a folder for Parquet or CSV; a .jsonl file for a trace.
    format
        Default: duckdb for the store, and mooncake for a trace.
    no_tokens
        Leave out the `tokens` view, which is nearly all of the size.
    """
    if bool(trace) != ((format or ("mooncake" if trace else "")) == "mooncake"):
        raise InputError(
            "A trace is written as Mooncake JSON Lines, and the store as duckdb, parquet or csv. Choose one."
        )
    if trace:
        from tracefit.analysis.store.traces import resolve_trace
        from tracefit.replay.workload.export import write_mooncake

        found = resolve_trace(common.open(), trace)
        write_mooncake(found, Path(out))
        result: dict[str, object] = {"out": out, "requests": found.requests.height}
    else:
        from tracefit.analysis.store import exporting

        if format is None and not out.endswith((".duckdb", ".db")):
            raise InputError("End --out in .duckdb, or give a folder and --format parquet or --format csv.")
        assert format != "mooncake"
        views = exporting.export(common.open(create=False), out, format or "duckdb", tokens=not no_tokens)
        result = {"out": out, "tables": views}
    if common.json:
        print_json(result)
    else:
        say(f"Wrote {out}")
