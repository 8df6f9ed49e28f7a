"""Traces in the store: ingesting, appending, and loading a version."""

import glob
import json
import logging
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import UTC, datetime
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

import polars as pl

from tracefit.analysis.store.store import Store
from tracefit.analysis.store.trace_parts import write_parts
from tracefit.replay.errors import InputError
from tracefit.replay.traces.options import ReadOptions
from tracefit.replay.traces.reading import DATES, NO_CLOCK, OWN_CLOCK, BadLine, Reading, read_logs
from tracefit.replay.traces.sources import STDIN, default_name
from tracefit.replay.traces.staging import COLUMNS, Staging
from tracefit.replay.traces.table import literal
from tracefit.replay.traces.trace import TRACE_SCHEMA, Trace

IfExists = Literal["refuse", "append", "replace", "rename"]

_DEFAULTS = ReadOptions()
_MAX_NAME = 200
_LOGGED_BAD_LINES = 20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ingested:
    """The stored version's totals, and an account of the logs that were just read."""

    trace: str
    version: int
    format: str
    requests: int
    prompt_tokens: int
    output_tokens: int
    span_s: float | None
    added: int  # 0 if the store had it all already
    skipped: dict[str, int] = field(default_factory=dict)
    bad_lines: list[BadLine] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was guessed or assumed in reading
    warnings: list[str] = field(default_factory=list)  # doubts about the traffic, which its runs repeat


def ingest(
    store: Store,
    logs: Sequence[str | Path],
    name: str | None = None,
    options: ReadOptions = _DEFAULTS,
    *,
    if_exists: IfExists = "refuse",
) -> Ingested:
    """Read logs into a trace, named by default after the first.

    `if_exists` decides when the name already has other content: `append` and `replace` make its next
    version, and `rename` stores the logs under the name plus their digest.
    """
    name = _checked(default_name(logs[0]) if name is None and logs else name or "")
    with _staging(store, options, exclusive=if_exists == "append") as (staging, scratch):
        reading = Reading()
        earlier = _versions(store, name)[-1:] if if_exists == "append" else []
        for version in earlier:
            reading = Reading(version["clock"], version["hash_block_size"], warnings=version["warnings"])
            _stage_stored(store, staging, version)
        read_logs(logs, staging, scratch, reading)
        result = _commit(store, staging, scratch, reading, name, if_exists)
    for line in result.bad_lines[:_LOGGED_BAD_LINES]:
        log.warning("%s", line)
    if (unlisted := len(result.bad_lines) - _LOGGED_BAD_LINES) > 0:
        log.warning("ingest --json lists %s more bad lines.", f"{unlisted:,}")
    for note in result.notes:
        log.info("%s", note)
    return result


def save_trace(store: Store, trace: Trace, *, if_exists: Literal["refuse", "replace"] = "refuse") -> Ingested:
    """Store a trace that was made in memory, such as a synthetic one."""
    dated = trace.timed and not trace.requests["arrived_at"].null_count()
    times = (
        pl.col("arrived_at").dt.epoch("us") if dated else (pl.col("arrival_s") * 1e6).round().cast(pl.Int64)
    )
    rows = trace.requests.with_columns(t_us=times, jitter_us=pl.lit(None, pl.Int64)).select(*COLUMNS)
    clock = DATES if dated else OWN_CLOCK if trace.timed else NO_CLOCK
    reading = Reading(clock, trace.hash_block_size, warnings=list(trace.warnings))
    with _staging(store, _DEFAULTS, exclusive=False) as (staging, scratch):
        staging.db.register("made", rows.to_arrow())
        staging.add_rows("FROM made", file=0)
        return _commit(store, staging, scratch, reading, _checked(trace.name), if_exists)


def load_trace(store: Store, name: str, version: int | None = None) -> Trace:
    """A stored trace: its latest version, unless one is named."""
    versions = [row for row in _versions(store, name) if version in (None, row["version"])]
    if not versions:
        raise _unknown(store, name if version is None else f"{name} in version {version}")
    stored = versions[-1]
    requests = store.query(
        f"SELECT {', '.join(TRACE_SCHEMA)} FROM trace_version_requests "
        "WHERE trace = ? AND version = ? ORDER BY request_id",
        [name, stored["version"]],
    ).cast(TRACE_SCHEMA)
    return Trace(name, requests, stored["hash_block_size"], stored["version"], tuple(stored["warnings"]))


def resolve_trace(store: Store, name_or_path: str | Path) -> Trace:
    """A stored trace's latest version, or a log, which is ingested under its stem.

    A `Path` that exists is always a log. Text is a stored name first, and otherwise a location.
    """
    text = str(name_or_path)
    on_disk = _exists(text)
    if not (on_disk and isinstance(name_or_path, Path)) and _versions(store, text):
        if on_disk and Path(text).is_file():
            log.warning("Using the stored trace %s. For the file of that name, write ./%s.", text, text)
        return load_trace(store, text)
    if not (on_disk or text == STDIN or text.startswith("s3://") or glob.has_magic(text)):
        raise _unknown(store, text)
    stored = ingest(store, [text], if_exists="rename")
    if stored.skipped:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in stored.skipped.items())
        log.info("%s has %s requests; skipped: %s.", text, f"{stored.requests:,}", counts)
    return load_trace(store, stored.trace, stored.version)


def _exists(path: str) -> bool:
    try:
        return bool(path) and Path(path).expanduser().exists()
    except (OSError, RuntimeError):
        return False


def _unknown(store: Store, name: str) -> InputError:
    names = store.query("SELECT trace FROM traces ORDER BY trace")["trace"].to_list()
    shown = get_close_matches(name, names, 3) or names[:10]
    hint = f"The store has: {', '.join(shown)}." if shown else "The store has no trace yet: ingest a log."
    return InputError(f"{name} is neither a stored trace nor a log file. {hint}")


def _checked(name: str) -> str:
    if not name.strip() or len(name) > _MAX_NAME or not name.isprintable():
        raise InputError(f"A trace's name is 1 to {_MAX_NAME} printable characters. Choose one with --name.")
    return name


def _versions(store: Store, name: str) -> list[dict[str, Any]]:
    return store.query("SELECT * FROM parts.traces WHERE trace = ? ORDER BY version", [name]).to_dicts()


@contextmanager
def _staging(store: Store, options: ReadOptions, *, exclusive: bool) -> Iterator[tuple[Staging, Path]]:
    """An append holds the lock throughout, so that two of them cannot start from the same version."""
    with store.lock() if exclusive else nullcontext(), store.scratch() as scratch:
        staging = Staging(scratch, options)
        with staging.db:
            yield staging, scratch


def _stage_stored(store: Store, staging: Staging, version: dict[str, Any]) -> None:
    batches = store.query(
        "SELECT batch, until_id FROM trace_batches() WHERE trace = ? AND version = ?",
        [version["trace"], version["version"]],
    )
    staging.db.register("batches", batches.to_arrow())
    files = literal(glob.escape(str(store.generation() / "trace_requests")) + "/*.parquet")
    staging.add_rows(
        f"FROM read_parquet({files}, hive_partitioning = false) JOIN batches USING (batch) "
        f"WHERE trace = {literal(version['trace'])} AND request_id < until_id ORDER BY request_id"
    )


def _commit(
    store: Store, staging: Staging, scratch: Path, reading: Reading, name: str, if_exists: IfExists
) -> Ingested:
    totals = staging.totals()
    digest = f"{totals.digest}/{reading.clock}/{reading.hash_block_size or 0}"
    with store.lock():
        versions = _versions(store, name)
        if if_exists == "rename" and versions and digest not in (old["digest"] for old in versions):
            name, taken = f"{name}-{totals.digest[:8]}", name
            reading.notes.append(f"The store has another trace named {taken}, so this log is {name}.")
            versions = _versions(store, name)
        # A log that is only being run may be any version. One that is being ingested must become the latest.
        candidates = versions if if_exists == "rename" else versions[-1:]
        same = [old["version"] for old in candidates if old["digest"] == digest or not totals.added]
        if versions and not same and if_exists == "refuse":
            raise InputError(
                f"The store already has a trace named {name}, with other requests. Choose another --name, or "
                "make its next version with --replace (or, for logs, --append)."
            )
        result = Ingested(  # of warnings that differ only in their figures, the latest stands
            trace=name,
            version=same[-1] if same else len(versions) + 1,
            format="+".join(reading.formats) or "synthetic",
            requests=totals.requests,
            prompt_tokens=totals.prompt_tokens,
            output_tokens=totals.output_tokens,
            span_s=totals.span_s,
            added=0 if same else totals.added,
            skipped=dict(reading.skipped.most_common()),
            bad_lines=reading.bad_lines,
            notes=reading.notes,
            warnings=list({re.sub(r"[\d,.]", "", text): text for text in reading.warnings}.values()),
        )
        if not same:
            about = {"digest": digest, "first_us": totals.first_us, "sources": reading.files}
            about |= {"clock": reading.clock, "hash_block_size": reading.hash_block_size}
            _write_version(store, staging, scratch, result, about)
    return result


def _write_version(
    store: Store, staging: Staging, scratch: Path, result: Ingested, about: dict[str, Any]
) -> None:
    """The requests go first. No view shows them until the version's row names their batch."""
    batch, shared = secrets.randbits(63), staging.unmoved_rows()
    keys = {"trace": result.trace, "version": result.version, "batch": batch}
    for part in write_parts(staging.requests(), scratch, keys, shared):
        store.adopt("trace_requests", part)
    kept = ("trace", "version", "format", "requests", "prompt_tokens", "output_tokens", "span_s", "warnings")
    row = {name: getattr(result, name) for name in kept} | about
    row |= {"batch": batch, "shared_requests": shared, "skipped": json.dumps(result.skipped)}
    store.append_row("traces", row | {"stored_at": datetime.now(UTC)})
