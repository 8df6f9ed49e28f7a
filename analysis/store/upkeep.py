"""Compacting, dropping old token times, and deleting."""

from collections.abc import Sequence
from datetime import datetime

from tracefit.analysis.store import catalog, damage, diagnostics
from tracefit.analysis.store.catalog import among, literal
from tracefit.analysis.store.remote import Edit
from tracefit.analysis.store.rewriting import changing, rewrite
from tracefit.analysis.store.store import Store
from tracefit.replay.errors import InputError


def compact(store: Store, drop_tokens_before: datetime | None = None) -> tuple[int, int]:
    """Merge small parts and remove what killed commands left. Gives the number of parts before and after."""
    store.clear_scratch()
    with store.lock():
        before, edits = len(store.parts()), []
        if orphans := damage.orphans(store):
            edits.append(Edit("trace_requests", among("batch", orphans), owners=orphans))
        if drop_tokens_before:
            ended = "SELECT run_id FROM parts.run_ends WHERE ended_at < ?"
            old = store.query(ended, [drop_tokens_before])["run_id"].to_list()
            # The diagnostic comes first, so that no kill leaves a run without tokens and without a word.
            told = store.query("SELECT run_id FROM parts.diagnostics WHERE code = 'token_times_dropped'")
            untold = set(old) - set(told["run_id"])
            diagnostics.add(store, ((run_id, diagnostics.TOKEN_TIMES_DROPPED()) for run_id in untold))
            timed = {s.owner for part in store.parts("requests") for s in part.spans if s.token_times}
            if owners := sorted(timed.intersection(old)):
                gaps = dict.fromkeys(("gap_high", "gap_low"), "NULL")
                edits.append(changing("requests", among("run_id", owners), gaps, owners))
        rewrite(store, edits, merge=True)
        return before, len(store.parts())


def tables_with(*columns: str) -> list[str]:
    return [table for table, names in catalog.column_names().items() if set(columns) <= set(names)]


def delete_runs(store: Store, run_ids: Sequence[str], also: Sequence[Edit] = ()) -> None:
    """Delete runs. Their positions count as not done, and their experiments' comparisons go with them."""
    ids, these = list(run_ids), among("run_id", run_ids)
    with store.lock():
        runs = store.query(
            "SELECT run_id, experiment, execution, status FROM runs WHERE list_contains(?, run_id)", [ids]
        )
        listed = {owner for part in store.parts("run_starts") for owner in part.owners}
        if unknown := set(ids) - listed:
            raise InputError(f"The store has no run {min(unknown)}. `tracefit list runs` shows them.")
        if running := runs.filter(status="running")["run_id"].to_list():
            raise InputError(f"Run {running[0]} is still running. Stop it first.")
        executions = runs.drop_nulls("experiment").select("experiment", "execution").unique().rows()
        edits = [
            *(Edit(table, these, owners=ids) for table in tables_with("run_id")),
            Edit("capacities", among("failed_run_id", ids)),
            Edit("positions", f"list_has_any(run_ids, [{', '.join(map(literal, ids))}]::VARCHAR[])"),
            *(Edit("comparisons", f"experiment = {literal(e)} AND execution = {n}") for e, n in executions),
        ]
        rewrite(store, [*edits, *also], deletion=True)


def delete_experiment(store: Store, name: str) -> None:
    """Delete every execution of an experiment, with its runs."""
    with store.lock():
        known = store.query("SELECT execution FROM experiments WHERE experiment = ?", [name])["execution"]
        if known.is_empty():
            raise InputError(f"The store has no experiment {name!r}. `tracefit list experiments` shows them.")
        run_ids = store.query("SELECT run_id FROM runs WHERE experiment = ?", [name])["run_id"].to_list()
        # A lease is the record of money spent and of a machine to tear down, so it stays.
        own = ("experiments", "positions", "shapes", "capacities", "comparisons")
        each = [f"experiment = {literal(name)} AND execution = {number}" for number in known]
        delete_runs(store, run_ids, [Edit(table, where) for table in own for where in each])


def delete_plans(store: Store, plan_ids: Sequence[str]) -> None:
    """Delete plans, with their candidates."""
    with store.lock():
        if unknown := set(plan_ids) - set(store.query("SELECT plan_id FROM plans")["plan_id"]):
            raise InputError(f"The store has no plan {min(unknown)}. `tracefit list plans` shows them.")
        edits = [Edit(table, among("plan_id", plan_ids)) for table in tables_with("plan_id")]
        rewrite(store, edits, deletion=True)


def trace_edits(store: Store, name: str) -> list[Edit]:
    """What drops every version of a trace."""
    spans = (span for part in store.parts("traces", "trace_requests") for span in part.spans)
    batches = sorted({span.owner for span in spans if span.trace == name})
    where = f"trace = {literal(name)}"
    return [Edit(table, where, owners=batches) for table in ("traces", "trace_requests") if batches]


def delete_trace(store: Store, name: str) -> None:
    """Delete every version of a trace, with its profiles and cache curves."""
    with store.lock():
        if not (edits := trace_edits(store, name)):
            raise InputError(f"The store has no trace {name!r}. `tracefit list traces` shows them.")
        for kind in ("run", "plan"):
            if users := store.query(f"SELECT {kind}_id FROM {kind}s WHERE trace = ?", [name]).rows():
                raise InputError(
                    f"{len(users)} {kind}s use {name}, such as {users[0][0]}. Delete them first; nothing was "
                    "deleted."
                )
        windows = f"starts_with(trace, {literal(f'{name} [')})"
        edits += [Edit(table, f"trace = {literal(name)}") for table in ("cache_curves", "cache_reuses")]
        rewrite(store, [*edits, Edit("profiles", f"trace = {literal(name)} OR {windows}")], deletion=True)
