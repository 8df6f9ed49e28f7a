"""Loading a stored trace: all of it, a period of it, or only the requests that a selection chooses."""

import json
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from difflib import get_close_matches
from pathlib import Path

import polars as pl

from tracefit.analysis.store import catalog
from tracefit.analysis.store.damage import DamageError
from tracefit.analysis.store.opening import open_store
from tracefit.analysis.store.remote import SyncState
from tracefit.analysis.store.store import Store
from tracefit.analysis.store.versions import STABLE_ID, History, TraceVersion, overlapping
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.progress import tracking
from tracefit.replay.core.sql import interruptibly
from tracefit.replay.traces.reading import DATES
from tracefit.replay.traces.trace import TRACE_SCHEMA, Trace
from tracefit.replay.workload import select
from tracefit.replay.workload.offered import LIKENESS
from tracefit.replay.workload.options import Selection, parse_duration, parse_period
from tracefit.replay.workload.workload import Served, Workload

TIMES_AND_LENGTHS = ("request_id", "arrival_s", "arrived_at", "prompt_tokens", "output_tokens")
_EPOCH = datetime.fromtimestamp(0, UTC)
_CHEAP_ROWS = 500_000  # up to here, a limit still reads every arrival, to say how the chosen ones compare


@dataclass(frozen=True)
class _Stored:
    history: History
    version: TraceVersion

    def read(
        self,
        columns: Collection[str],
        times_us: tuple[float, float] = (-math.inf, math.inf),
        positions: tuple[float, float] = (0, math.inf),
    ) -> Trace:
        """The requests from the first of each pair up to the second. Other columns are null.

        `columns` may name `position`, the place of a request in the version.
        """
        version, in_time = self.version, overlapping(*times_us)
        rows = self.history.rows(
            version, lambda s: in_time(s) and positions[0] <= s.last_id and s.first_id < positions[1]
        )
        bounds = zip(
            ("t_us >=", "t_us <", "request_id >=", "request_id <"), (*times_us, *positions), strict=True
        )
        within = " AND ".join(f"{test} {int(bound)}" for test, bound in bounds if math.isfinite(bound))
        derived = {
            "request_id": STABLE_ID,
            "position": "request_id",
            "arrival_s": f"(t_us - {version.first_us or 0})::DOUBLE / 1e6",
            "arrived_at": "make_timestamptz(t_us)" if version.clock == DATES else "NULL",
        }
        kinds = dict(TRACE_SCHEMA) | {"position": pl.Int64()}
        if "log_id" not in columns:  # then only which requests share a session counts, not its name
            derived["session"], kinds["session"] = "if(session IS NULL, NULL, hash(session))", pl.UInt64()
        with catalog.cursor() as db:
            source, values = (
                f"FROM (FROM {rows} WHERE {within})",
                {name: derived.get(name, name) for name in (*columns, "position", "outcome")},
            )
            counts = f"SELECT {', '.join(f'count({value})' for value in values.values())} {source}"
            # A column of nulls costs nothing as a constant, and as much as any other when it is read.
            filled = [name for name, n in zip(values, db.sql(counts).fetchall()[0], strict=True) if n]
            query = f"SELECT {', '.join(f'{values[name]} AS {name}' for name in filled or values)} {source}"
            frame = interruptibly(db, lambda: pl.DataFrame(db.sql(query).to_arrow_table(100_000)))
        requests = frame.select(
            pl.col(name).cast(kind) if name in frame.columns else pl.lit(None, kind).alias(name)
            for name, kind in kinds.items()
        )
        if not requests["position"].is_sorted():
            requests = requests.sort("position")
        requests, unserved = requests if "position" in columns else requests.drop("position"), None
        if requests["outcome"].count():
            requests, unserved = requests.filter(pl.col("outcome").is_null()), requests.drop_nulls("outcome")
        stored = version.hash_block_size, version.version, tuple(version.warnings), version.digest
        return Trace(version.trace, requests, *stored, unserved)

    @property
    def may_have_several_models(self) -> bool:
        """A version's list lacks the models that only unserved requests name, and old ones have none."""
        version = self.version
        return version.models is None or len(json.loads(version.models)) + bool(version.unserved) > 1

    def period_us(self, selection: Selection, now: datetime) -> tuple[float, float]:
        """The times between which a selection chooses."""
        if (selection.since or selection.until) and self.version.clock != DATES:
            raise select.no_dates(self.version.trace)

        since, until = parse_period(selection.since, selection.until, now)
        one_us = timedelta(microseconds=1)
        return (
            (since - _EPOCH) // one_us if since else -math.inf,
            (until - _EPOCH) // one_us if until else math.inf,
        )

    @property
    def coverage(self) -> str:
        version = self.version
        first_at = _EPOCH + timedelta(microseconds=version.first_us or 0) if version.clock == DATES else None
        return select.coverage_text(version.trace, version.served, version.span_s, first_at)


@contextmanager
def _opened(store: Store, name: str, number: int | None) -> Iterator[_Stored]:
    with store.reading() as generation:
        history = History(store, name, generation)
        if not (version := history.find(number)):
            raise unknown_trace(store, name if number is None else f"{name} in version {number}")
        yield _Stored(history, version)


def load_trace(store: Store | str | Path | None, name: str, version: int | None = None) -> Trace:
    """A stored trace: its latest version, unless one is named."""
    return load_period(open_store(store, create=False), name, version)


def load_period(
    store: Store,
    name: str,
    version: int | None,
    since: str | None = None,
    until: str | None = None,
    *,
    now: datetime | None = None,
    columns: Collection[str] = tuple(TRACE_SCHEMA),
    may_be_empty: bool = False,
) -> Trace:
    """A stored trace between two times. With only some `columns`, sessions are numbers."""
    selection = Selection(since=since, until=until)
    with _opened(store, name, version) as stored:
        columns = {*columns, *(LIKENESS if stored.version.unserved else ())}
        trace = stored.read(columns, stored.period_us(selection, now or datetime.now(UTC)))
        if trace.requests.is_empty() and not may_be_empty:
            raise select.nothing_matches(selection, stored.coverage)
        return replace(trace, warnings=select.warnings_for(trace, trace.requests))


@tracking("Loading the trace")
def load_workload(
    store: Store,
    name: str,
    version: int | None,
    selection: Selection,
    *,
    now: datetime | None = None,
    served: Served | None = None,
) -> Workload:
    """Select from a stored trace: choose by times and lengths, then read only the chosen requests."""
    now = now or datetime.now(UTC)
    with _opened(store, name, version) as stored:
        totals, (since_us, until_us) = stored.version, stored.period_us(selection, now)
        lead_in_us = 1e6 * parse_duration(selection.lead_in, "lead_in") + 1 if selection.lead_in else 0
        columns, period_us = [*TIMES_AND_LENGTHS], (since_us - lead_in_us, until_us)
        if stored.may_have_several_models or selection.log_model is not None:
            columns.append("model")
        if selection.tenant is not None:
            columns.append("tenant")
        if selection.fraction is not None:  # a request's draw depends on its session, and on all before it
            columns += ["session", "hash_ids"]
            period_us = -math.inf, math.inf if totals.hash_block_size else until_us
        if selection.grows or selection == Selection():  # all is needed: added users come in any window
            if (trace := stored.read(TRACE_SCHEMA, period_us)).requests.is_empty():
                raise select.nothing_matches(selection, stored.coverage)
            return select.select(trace, selection, now=now, served=served)
        only_limit = len(columns) == len(TIMES_AND_LENGTHS) and not (
            selection.since or selection.until or selection.window
        )
        first = selection.limit if only_limit and totals.requests > _CHEAP_ROWS else None
        columns += LIKENESS if totals.unserved else ()
        outline = stored.read({*columns, "position"}, period_us, (0, first or math.inf))
        if outline.requests.is_empty():
            raise select.nothing_matches(selection, stored.coverage)
        choice = select.choose(outline, selection, now, served, stored.coverage)
        if first and first < totals.requests and totals.span_s:
            sums = totals.prompt_tokens, totals.output_tokens, totals.span_s
            choice = replace(
                choice, warnings=(*choice.warnings, *select.compare_with_mean(choice.requests, *sums))
            )
        # Choosing has spread the times and filled in lengths, so these columns are not read again.
        chosen = choice.requests.select(*{*columns, "position", "lead_in"} - {"session", "hash_ids"})
        del outline
        low, high = chosen.select(low=pl.min("position"), high=pl.max("position")).row(0)
        trace = stored.read(TRACE_SCHEMA, positions=(low, high + 1))
        rest = trace.requests
        if trace.unserved is not None:  # a drawn prompt is not the text that the hashes stand for
            known = pl.when(pl.col("prompt_tokens").is_not_null()).then("hash_ids")
            rest = pl.concat([rest, trace.unserved.with_columns(hash_ids=known)])
        rest = rest.select("request_id", pl.exclude(chosen.columns))
        requests = chosen.join(rest, on="request_id", maintain_order="left").select(*TRACE_SCHEMA, "lead_in")
        return select.as_workload(trace, replace(choice, requests=requests))


def why_incomplete(store: Store, name: str, version: int) -> str | None:
    """The reason why SQL would see only some of a version's requests, or None if it sees all."""
    try:
        with _opened(store, name, version) as stored:
            stored.history.require(stored.version)
            unfetched = SyncState.read(stored.history.generation).unfetched
    except (DamageError, InputError) as error:
        return str(error)
    if any(part.name in unfetched for part in stored.history.parts):
        return f"This worker has fetched only a part of {name}. Write the report from a synced store."
    return None


def unknown_trace(store: Store, name: str) -> InputError:
    names = store.query("SELECT trace FROM traces ORDER BY trace")["trace"].to_list()
    shown = get_close_matches(name, names, 3) or names[:10]
    hint = f"The store has: {', '.join(shown)}." if shown else "The store has no trace yet: ingest a log."
    return InputError(f"{name} is neither a stored trace nor a log file. {hint}")
