"""Checking every byte of a store, and going on without what is lost for good."""

import json
import secrets
import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tracefit.analysis.store import appending, catalog, damage, diagnostics
from tracefit.analysis.store.appending import STABLE_ID
from tracefit.analysis.store.changes import about, deleted_name, dropping
from tracefit.analysis.store.damage import DamageError
from tracefit.analysis.store.deletions import Deleted, delete
from tracefit.analysis.store.manifest import Part, is_sound
from tracefit.analysis.store.rewriting import changing
from tracefit.analysis.store.store import LARGE_TABLES, Store, copy_of, install
from tracefit.analysis.store.upkeep import changes_of
from tracefit.analysis.store.versions import History


def examine(store: Store) -> list[str]:
    """Check each part's checksum, and that each trace and run has the rows that it states.

    What has a copy, here or on the remote, is put back. The result says what is left, and how to repair it.
    """
    with store.reading() as generation:
        lost = _lost(store, generation)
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
        problems = [damage.explain(store, part) for part in lost]
        problems += _broken_traces(store, generation).values()
        explained = {owner for part in lost for owner in part.owners}
        return problems + [
            f"Run {run_id} lacks some of its stored requests. {damage.ACCEPT}"
            for run_id in _short_runs(store, lost)
            if run_id not in explained
        ]


def _lost(store: Store, generation: Path) -> list[Part]:
    lost = damage.lost(store, store.parts(), generation, thorough=True)
    return damage.missed(store, damage.unavailable(store, lost, generation))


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
    held: Counter[str] = Counter()
    for part in set(store.parts("requests")) - set(lost):
        held.update({span.owner: span.rows for span in part.spans})
    stated = store.query(
        "SELECT run_id, requests FROM parts.run_ends WHERE run_id NOT IN "
        "(SELECT run_id FROM parts.diagnostics WHERE code = ?) ORDER BY run_id",
        [diagnostics.RUN_ROWS_LOST.code],
    )
    return [run_id for run_id, requests in stated.rows() if held[run_id] != requests]


def accept_loss(store: Store) -> None:
    """Stop missing what is lost. Its runs get a diagnostic, and its traces a version of what is left."""
    with store.lock():
        lost = _lost(store, store.generation())
        runs = {span.owner for part in lost for span in part.spans if not span.trace}
        found = runs.union(_short_runs(store, lost)) & set(store.query("SELECT run_id FROM runs")["run_id"])
        diagnostics.add(store, ((run_id, diagnostics.RUN_ROWS_LOST()) for run_id in sorted(found)))
        edits, gone = [], [Deleted("part", part.name) for part in lost]
        for trace in _broken_traces(store, store.generation()):
            if not _salvage(store, trace):
                name = catalog.literal(deleted_name(trace, secrets.token_hex(4)))
                unlinked = {"trace": name, "trace_version": "NULL"}
                edits += dropping(store, trace)
                edits += [changing(table, about(table, trace), unlinked) for table in ("run_starts", "plans")]
                gone += changes_of(store, trace)
        delete(store, gone, edits, forget=lost)


def _salvage(store: Store, trace: str) -> bool:
    """Store what is left of the last version whose record is, if anything."""
    history = History(store, trace)
    for version in reversed(history.versions):
        with suppress(DamageError), catalog.new_connection() as db:
            rows = history.rows(version, whole=False)
            prompts, outputs, first, last = (
                f"{each} FILTER (outcome IS NULL)"
                for each in ("sum(prompt_tokens)", "sum(output_tokens)", "min(t_us)", "max(t_us)")
            )
            requests, unserved, prompt_tokens, output_tokens, first_us, span_s = db.execute(
                f"SELECT count(*), count(outcome), {prompts}, {outputs}, {first}, "
                f"({last} - {first})::DOUBLE / 1e6 FROM {rows}"
            ).fetchall()[0]
            if requests == unserved:
                return False
            # The latest record may be lost too: then the stored rows tell how many there were.
            later = [
                s for p in history.parts for s in p.spans if s.trace == trace and s.version > version.version
            ]
            stated = max([version.requests, *(span.last_id + 1 for span in later)])
            models = db.execute(
                f"SELECT model, count(*) FROM {rows} WHERE model IS NOT NULL AND outcome IS NULL "
                "GROUP BY 1 ORDER BY 2 DESC, 1"
            ).fetchall()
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
                unserved=unserved,
                models=json.dumps(dict(models)),
                # Runs keep the ids of lost requests, which are therefore never given again.
                first_new_id=history.next_id + sum(span.rows for span in later),
            )
            appending.write_rows(store, left, f"SELECT * REPLACE ({STABLE_ID} AS stable_id) FROM {rows}")
            return True
    return False
