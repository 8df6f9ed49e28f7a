"""Looking after a store: compacting, deleting, checking every byte, and accepting a loss."""

import json
import secrets
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from tracefit.analysis.store import catalog, damage, diagnostics
from tracefit.analysis.store.damage import DamageError
from tracefit.analysis.store.deletions import (
    EXECUTION_ID,
    Changes,
    Deleted,
    batches_by_trace,
    delete,
    deleted_name,
    drop_trace,
    drop_unused_traces,
    of_trace,
)
from tracefit.analysis.store.manifest import Part, is_sound, rows_by_owner
from tracefit.analysis.store.remote import Edit
from tracefit.analysis.store.rewriting import rewrite, update_edit
from tracefit.analysis.store.store import LARGE_TABLES, Store, copy_of, install
from tracefit.analysis.store.versions import STABLE_ID, History, write_rows
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.sql import among, literal
from tracefit.replay.traces.staging import served_models, served_sums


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
                edits.append(update_edit("requests", among("run_id", owners), gaps, owners))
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
        delete(
            store, [*(Deleted("run", each) for each in run_ids), *also], drop_unused_traces(store, run_ids)
        )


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
        delete(store, [Deleted("plan", each) for each in plan_ids], drop_unused_traces(store, plan_ids))


def changes_of(store: Store, trace: str) -> list[Deleted]:
    """What is recorded when a trace is deleted."""
    return [
        Deleted("change", each) for each in Changes(store).seen_in(batches_by_trace(store).get(trace, []))
    ]


def delete_trace(store: Store, name: str) -> None:
    """Delete every version of a trace, with its profiles and cache curves."""
    with store.lock():
        if not (edits := drop_trace(store, name)):
            raise InputError(f"The store has no trace {name!r}. `tracefit list traces` shows them.")
        for kind in ("run", "plan"):
            if users := store.query(f"SELECT {kind}_id FROM {kind}s WHERE trace = ?", [name]).rows():
                raise InputError(
                    f"{len(users)} {kind}s use {name}, such as {users[0][0]}. Delete them first; nothing was "
                    "deleted."
                )
        edits += [
            Edit(table, of_trace(table, name))
            for table in ("profiles", "cache_curves", "cache_reuses", "nights")
        ]
        delete(store, changes_of(store, name), edits)


def examine(store: Store) -> list[str]:
    """Check each part's checksum, and that each trace and run has the rows that it states.

    What has a copy, here or on the remote, is put back. The result says what is left, and how to repair it.
    """
    with store.reading() as generation:
        lost = _lost_parts(store, generation)
        with suppress(OSError), store.lock(), store.scratch() as scratch:  # the disk may be full or read-only
            for part in store.parts():
                file = generation / part.name
                if (
                    part.table not in LARGE_TABLES
                    and file.exists()
                    and not is_sound(copy_of(generation, part), part, thorough=True)
                ):
                    install(Path(shutil.copyfile(file, scratch / "part")), generation, part)
            for file in generation.glob("*/*0?schema.parquet"):
                file.touch()  # they have no checksum, so they are written again
            damage.write_schema_parts(store, generation)
        problems = [damage.describe_loss(store, part) for part in lost]
        problems += _broken_traces(store, generation).values()
        explained = {owner for part in lost for owner in part.owners}
        return problems + [
            f"Run {run_id} lacks some of its stored requests. {damage.ACCEPT}"
            for run_id in _short_runs(store, lost)
            if run_id not in explained
        ]


def _lost_parts(store: Store, generation: Path) -> list[Part]:
    lost = damage.lost(store, store.parts(), generation, thorough=True)
    return damage.lost_in_use(store, damage.unavailable(store, lost, generation))


def _broken_traces(store: Store, generation: Path) -> dict[str, str]:
    """Why each trace's latest version is not whole, for those where it is not."""
    broken = {}
    for trace in sorted({span.trace for part in store.parts("traces") for span in part.spans if span.trace}):
        try:
            history = History(store, trace, generation)
            if version := history.find():
                history.require(version)
        except DamageError as error:
            broken[trace] = str(error)
    return broken


def _short_runs(store: Store, lost: list[Part]) -> list[str]:
    held = rows_by_owner(set(store.parts("requests")) - set(lost))
    stated = store.query(
        "SELECT run_id, requests FROM parts.run_ends WHERE run_id NOT IN "
        "(SELECT run_id FROM parts.diagnostics WHERE code IN (?, ?)) ORDER BY run_id",
        [diagnostics.RUN_ROWS_LOST.code, diagnostics.RUN_ROWS_ERASED.code],
    )
    return [run_id for run_id, requests in stated.rows() if held[run_id] != requests]


def accept_loss(store: Store) -> None:
    """Stop missing what is lost. Its runs get a diagnostic, and its traces a version of what is left."""
    with store.lock():
        lost = _lost_parts(store, store.generation())
        runs = {span.owner for part in lost for span in part.spans if not span.trace}
        found = runs.union(_short_runs(store, lost)) & set(store.query("SELECT run_id FROM runs")["run_id"])
        diagnostics.add(store, ((run_id, diagnostics.RUN_ROWS_LOST()) for run_id in sorted(found)))
        edits, gone = [], [Deleted("part", part.name) for part in lost]
        for trace in _broken_traces(store, store.generation()):
            if not _salvage(store, trace):
                name = literal(deleted_name(trace, secrets.token_hex(4)))
                unlinked = {"trace": name, "trace_version": "NULL"}
                edits += drop_trace(store, trace)
                edits += [
                    update_edit(table, of_trace(table, trace), unlinked) for table in ("run_starts", "plans")
                ]
                gone += changes_of(store, trace)
        delete(store, gone, edits, forget=lost)


def _salvage(store: Store, trace: str) -> bool:
    """Store what is left of the last version whose record is, if anything."""
    history = History(store, trace)
    for version in reversed(history.versions):
        with suppress(DamageError), catalog.cursor() as db:
            rows = history.rows(version, whole=False)
            requests, unserved, prompt_tokens, output_tokens, first_us, span_s = db.execute(
                f"SELECT count(*), count(outcome), {served_sums()} FROM {rows}"
            ).fetchall()[0]
            if requests == unserved:
                return False
            # The latest record may be lost too: then the stored rows tell how many there were.
            later = [
                s for p in history.parts for s in p.spans if s.trace == trace and s.version > version.version
            ]
            stated = max([version.requests, *(span.last_id + 1 for span in later)])
            left = replace(
                version,
                version=history.last_number + 1,
                batch=secrets.randbits(63),
                shared_requests=0,
                digest=f"{secrets.token_hex(8)}/{version.digest.partition('/')[2]}",
                sources=[],
                requests=requests,
                prompt_tokens=prompt_tokens,
                output_tokens=output_tokens,
                first_us=first_us,
                span_s=span_s,
                warnings=[
                    *version.warnings,
                    diagnostics.TRACE_ROWS_LOST(lost=stated - requests, requests=stated),
                ],
                appended=False,
                replaced_us=None,
                unserved=unserved,
                models=json.dumps(served_models(db, rows)),
                # Runs keep the ids of lost requests, which are therefore never given again.
                first_new_id=history.next_id + sum(span.rows for span in later),
            )
            write_rows(store, left, f"SELECT * REPLACE ({STABLE_ID} AS stable_id) FROM {rows}")
            return True
    return False
