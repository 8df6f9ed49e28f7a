"""`tracefit sql`, `list`, `show`, `delete` and `compact`: the commands that read and look after the store."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Literal

from tracefit.analysis.document.model import cell
from tracefit.flows.cli.app import ANSWER, COMMON, STORE, Common, app
from tracefit.flows.cli.output import fail, print_json, print_table, say
from tracefit.replay.core.errors import InputError

if TYPE_CHECKING:
    from tracefit.analysis.store import Store

log = logging.getLogger(__name__)

_LISTS = {
    "traces": (
        "SELECT trace, version, format, first_at, span_s, requests, prompt_tokens, output_tokens FROM "
        "traces ORDER BY trace"
    ),
    "experiments": (
        "SELECT experiment, execution, started_at, positions_done, positions, varied FROM experiments "
        "ORDER BY started_at"
    ),
    "plans": "SELECT plan_id, trace, model, slo_ttft_ms, slo_tpot_ms, growth FROM plans ORDER BY made_at",
    "runs": (
        "SELECT run_id, experiment, config, trace, load, source, status, requests, output_tok_s FROM "
        "run_summary ORDER BY started_at"
    ),
}
_TABLE_ROWS = 1000


@app.command(name="list", group=STORE)
def list_(
    kind: Literal["traces", "experiments", "plans", "runs"] | None = None, /, *, common: Common = COMMON
) -> None:
    """List what the store holds.

    Example: `tracefit list runs`

    Parameters
    ----------
    kind
        Default: all of them.
    """
    store = common.open(create=False)
    tables = {name: store.records(query) for name, query in _LISTS.items() if kind in (None, name)}
    if common.json:
        print_json(tables[kind] if kind else tables)
        return
    for name, rows in tables.items():
        say(f"{name.capitalize()}: {len(rows):,}")
        if rows:
            print_table([*rows[0]], ([*row.values()] for row in rows))
            say()


@app.command(group=STORE)
def show(name: str, /, *, common: Common = COMMON) -> None:
    """Show one run or trace in full.

    Example: `tracefit show prod`

    Parameters
    ----------
    name
        A run's id or a trace's name. `tracefit compare` shows an experiment.
    """
    store = common.open(create=False)
    row: dict[str, object] = {}
    for view, key in (("runs", "run_id"), ("run_summary", "run_id"), ("traces", "trace")):
        for found in store.query(f"SELECT * FROM {view} WHERE {key} = ?", [name]).to_dicts():
            row |= found
    if not row:
        raise InputError(f"The store has no run or trace {name!r}. `tracefit list` shows them.")
    if "models" in row and row["models"] is None:  # an earlier release stored no list
        counted = (
            "SELECT json_group_object(model, requests) FROM (SELECT model, count(*) AS requests "
            "FROM trace_requests WHERE trace = ? AND model IS NOT NULL GROUP BY 1 ORDER BY 2 DESC)"
        )
        row["models"] = store.query(counted, [name]).item()
    if common.json:
        print_json(row)
    else:
        print_table(
            ("column", "value"), ((key, cell(value)) for key, value in row.items() if value not in (None, []))
        )


@app.command(group=STORE)
def delete(
    kind: Literal["trace", "experiment", "plan", "run", "tenant"] | None = None,
    /,
    *names: str,
    before: str | None = None,
    common: Common = COMMON,
) -> None:
    """Delete traces, experiments, plans or runs for good, or erase a tenant's requests or old ones.

    Example: `tracefit delete experiment batching`

    Parameters
    ----------
    kind
        What the names are. An experiment takes its runs with it; a trace that is in use is refused.
    names
        Their names or ids.
    before
        Erase only requests from before this date or age, such as 90d: of these tenants or traces, or of all.
    """
    from tracefit.analysis.store import upkeep

    if kind is None and not before:
        raise InputError(
            "Say what to delete: trace, experiment, plan, run or tenant with a name, or --before."
        )
    if before and kind not in (None, "tenant", "trace"):
        raise InputError(
            f"--before erases old requests, of a tenant, a trace or all. Name each {kind} instead."
        )
    if kind == "tenant" and not (names and all(names)):
        raise InputError("Name the tenant to erase. The view `trace_spend` shows them.")
    if kind and not names:
        raise InputError(f"Name the {kind} to delete. `tracefit list {kind}s` shows them.")
    store = common.open(create=False)
    if kind in (None, "tenant") or before:
        return _erase(store, kind, names, before, common)
    if kind in ("run", "plan"):
        (upkeep.delete_runs if kind == "run" else upkeep.delete_plans)(store, names)
    else:
        for name in names:
            (upkeep.delete_trace if kind == "trace" else upkeep.delete_experiment)(store, name)
    if common.json:
        print_json({"deleted": names})
    else:
        say(f"Deleted {kind} {', '.join(names)}.")
    return None


def _erase(
    store: "Store", kind: str | None, names: Sequence[str], before: str | None, common: Common
) -> None:
    from tracefit.analysis.store.erasing import erase
    from tracefit.replay.workload.options import parse_moment

    cutoff = parse_moment(before, "--before", datetime.now(UTC)) if before else None
    results = [
        erase(store, before=cutoff, **{kind: name}) if kind else erase(store, before=cutoff)
        for name in names or [""]
    ]
    if common.json:
        print_json({"erased": [*map(asdict, results)]})
    else:
        say("\n".join(map(str, results)))


@app.command(group=STORE)
def compact(*, drop_tokens_before: str | None = None, common: Common = COMMON) -> int:
    """Check every part, merge the small ones, and remove what killed commands left. Exits 1 on damage.

    Readers and writers may stay open.

    Example: `tracefit compact --drop-tokens-before 90d`

    Parameters
    ----------
    drop_tokens_before
        Drop the token times of runs that ended before this date or age. Requests and summaries stay.
    """
    from tracefit.analysis.store import upkeep
    from tracefit.replay.workload.options import parse_moment

    cutoff = drop_tokens_before and parse_moment(
        drop_tokens_before, "--drop-tokens-before", datetime.now(UTC)
    )
    store = common.open(create=False)
    problems = upkeep.examine(store)
    before, after = upkeep.compact(store, cutoff or None)
    if common.json:
        print_json({"parts_before": before, "parts_after": after})
    else:
        say(f"{before:,} parts became {after:,}.")
    return fail(f"{problems[0]} `tracefit doctor` lists all damage.", 1) if problems else 0


@app.command(group=ANSWER)
def sql(query: str, /, *, csv: bool = False, common: Common = COMMON) -> None:
    """Run SQL on the store. `SHOW TABLES` lists the views.

    Example: `tracefit sql "SELECT config, avg(ttft_p95_ms) FROM run_summary GROUP BY config"`

    Parameters
    ----------
    query
        A DuckDB query.
    csv
        Print CSV that is safe to open in a spreadsheet.
    """
    from tracefit.analysis.store.query import ask, write_csv

    if csv and common.json:
        raise InputError("--csv and --json each choose the output: keep one.")
    store = common.open(create=False)
    if csv:
        names, table = ask(store, query, lambda answer: answer.to_arrow_table())
        write_csv(names, table.to_batches(), sys.stdout)
    elif common.json:
        names, rows = ask(store, query, lambda answer: answer.fetchall())
        print_json([dict(zip(names, row, strict=True)) for row in rows])
    else:
        names, rows = ask(store, query, lambda answer: answer.limit(_TABLE_ROWS + 1).fetchall())
        print_table(names, rows[:_TABLE_ROWS])
        if len(rows) > _TABLE_ROWS:
            log.warning("Only %s rows are shown. --csv or --json gives all.", _TABLE_ROWS)
