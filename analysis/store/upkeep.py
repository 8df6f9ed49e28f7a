"""Compacting, dropping old token times, and deleting."""

from collections.abc import Sequence
from datetime import datetime

from tracefit.analysis.store import damage, diagnostics
from tracefit.analysis.store.catalog import among
from tracefit.analysis.store.changes import Changes, about, batches_by_trace, dropping, no_longer_used
from tracefit.analysis.store.deletions import EXECUTION_ID, Deleted, delete
from tracefit.analysis.store.remote import Edit
from tracefit.analysis.store.rewriting import changing, rewrite
from tracefit.analysis.store.store import Store
from tracefit.replay.core.errors import InputError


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


def delete_runs(store: Store, run_ids: Sequence[str], also: Sequence[Deleted] = ()) -> None:
    """Delete runs. Their positions count as not done, and their experiments' comparisons go with them."""
    with store.lock():
        listed = {owner for part in store.parts("run_starts") for owner in part.owners}
        if unknown := set(run_ids) - listed:
            raise InputError(f"The store has no run {min(unknown)}. `tracefit list runs` shows them.")
        if running := set(run_ids) & set(
            store.query("SELECT run_id FROM runs WHERE status = 'running'")["run_id"]
        ):
            raise InputError(f"Run {min(running)} is still running. Stop it first.")
        delete(store, [*(Deleted("run", each) for each in run_ids), *also], no_longer_used(store, run_ids))


def delete_experiment(store: Store, name: str) -> None:
    """Delete every execution of an experiment, with its runs."""
    with store.lock():
        known = store.query(
            f"SELECT {EXECUTION_ID} AS id FROM parts.experiments WHERE experiment = ?", [name]
        )
        if known.is_empty():
            raise InputError(f"The store has no experiment {name!r}. `tracefit list experiments` shows them.")
        run_ids = store.query("SELECT run_id FROM runs WHERE experiment = ?", [name])["run_id"].to_list()
        delete_runs(store, run_ids, [Deleted("execution", each) for each in known["id"]])


def delete_plans(store: Store, plan_ids: Sequence[str]) -> None:
    """Delete plans, with their candidates."""
    with store.lock():
        if unknown := set(plan_ids) - set(store.query("SELECT plan_id FROM plans")["plan_id"]):
            raise InputError(f"The store has no plan {min(unknown)}. `tracefit list plans` shows them.")
        delete(store, [Deleted("plan", each) for each in plan_ids], no_longer_used(store, plan_ids))


def changes_of(store: Store, trace: str) -> list[Deleted]:
    """What is recorded when a trace is deleted."""
    return [
        Deleted("change", each) for each in Changes(store).seen_in(batches_by_trace(store).get(trace, []))
    ]


def delete_trace(store: Store, name: str) -> None:
    """Delete every version of a trace, with its profiles and cache curves."""
    with store.lock():
        if not (edits := dropping(store, name)):
            raise InputError(f"The store has no trace {name!r}. `tracefit list traces` shows them.")
        for kind in ("run", "plan"):
            if users := store.query(f"SELECT {kind}_id FROM {kind}s WHERE trace = ?", [name]).rows():
                raise InputError(
                    f"{len(users)} {kind}s use {name}, such as {users[0][0]}. Delete them first; nothing was "
                    "deleted."
                )
        edits += [Edit(table, about(table, name)) for table in ("profiles", "cache_curves", "cache_reuses")]
        delete(store, changes_of(store, name), edits)
