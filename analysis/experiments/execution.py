"""One execution of an experiment in the store: its record, and its positions as they are done."""

import datetime
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import polars as pl

from tracefit.analysis.document.model import cell_words
from tracefit.analysis.experiments.configs import varied
from tracefit.analysis.experiments.ledger import StoreLedger
from tracefit.analysis.experiments.replay import measure, retry_on_new_host
from tracefit.analysis.experiments.schedule import (
    Cell,
    Experiment,
    Position,
    Resumed,
    blocks_of,
    position_seconds,
    shape_shares,
)
from tracefit.analysis.metrics.summary import Summary
from tracefit.analysis.store import Store
from tracefit.analysis.store.runs import Label, save_run, stored_summary
from tracefit.analysis.whatif.capacity import find_capacity
from tracefit.replay.backends.backend import Booking, Server, Session
from tracefit.replay.core.errors import InputError
from tracefit.replay.core.prices import usd
from tracefit.replay.runs import diagnostics
from tracefit.replay.runs.run import Run, RunInfo
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import ReadSecret
from tracefit.replay.servers.launch import CannotStart
from tracefit.replay.workload.options import parse_period

# An interrupted run's end was recorded when it was found, which may have been days later.
_USED = """
SELECT r.price_per_hour, r.setup_s + CASE WHEN r.status = 'interrupted'
    THEN coalesce(e.duration_s, 0) ELSE coalesce(epoch(r.ended_at) - epoch(r.started_at), 0) END
FROM runs AS r LEFT JOIN parts.run_ends AS e USING (run_id)
WHERE r.experiment = ? AND r.execution = ?
"""
_RENTED_GPUS = """
SELECT DISTINCT r.config, l.gpu
FROM execution_runs AS r JOIN parts.run_starts AS s USING (run_id) JOIN leases AS l ON l.lease = s.machine
WHERE r.experiment = ? AND r.execution = ?
"""


log = logging.getLogger(__name__)

_SLOWEST_SHARE = 1 / 8  # of the starting speed: a slower probe would take longer than the rest together
_OURS = "WHERE experiment = ? AND execution = ?"


def next_number(store: Store, name: str) -> int:
    """The next execution's number. It skips those of a deleted experiment's leases, which stay."""
    taken = "SELECT execution FROM parts.{} WHERE experiment = ?"
    query = f"{taken.format('experiments')} UNION {taken.format('leases')}"
    return int(max(store.query(query, [name, name])["execution"], default=0)) + 1


def to_resume(store: Store, name: str, resume: bool, flow_run_id: str | None = None) -> Resumed | None:
    """The execution to go on with: a rescheduled run's own, or with `resume` the latest."""
    earlier = store.query(
        f"SELECT {', '.join(Resumed._fields)} FROM parts.experiments "
        "WHERE experiment = ? AND (flow_run_id = ? OR ?) "
        "ORDER BY coalesce(flow_run_id = ?, false), execution, started_at",
        [name, flow_run_id, resume, flow_run_id],
    )
    return Resumed(*earlier.row(-1)) if earlier.height else None


@dataclass(frozen=True)
class Execution:
    store: Store
    experiment: Experiment
    number: int
    _cannot_start: set[str | None] = field(default_factory=set)

    @classmethod
    def begin(
        cls, store: Store, experiment: Experiment, *, resume: bool = False, flow_run_id: str | None = None
    ) -> "Execution":
        """Start the next execution of this name, or go on with the one that `to_resume` finds."""
        name, traffic = experiment.file.name, experiment.traffic
        with store.lock():
            resumed = to_resume(store, name, resume, flow_run_id)
            if resumed and resumed.digest != experiment.digest():
                raise InputError(
                    f"The requests, configs or protocol of {name} have changed since it ran, so its "
                    "positions cannot be mixed with new ones. Restore them, or run it without --resume."
                )
            number = resumed.execution if resumed else next_number(store, name)
            if not resumed:
                store.append(
                    "shapes", shape_shares(experiment).with_columns(experiment=pl.lit(name), execution=number)
                )
            section = experiment.file.workload
            since, until = parse_period(section.since, section.until, experiment.as_of)
            record = {
                "experiment": name,
                "execution": number,
                "started_at": datetime.datetime.now(datetime.UTC),
                "digest": experiment.digest(),
                "flow_run_id": flow_run_id,
                "configs": [config.name for config in experiment.configs],
                "as_of": experiment.as_of.astimezone(datetime.UTC),
                "trace_source": experiment.file.workload.trace,
                "trace": traffic and traffic.trace,
                "trace_version": traffic and traffic.trace_version,
                "metric": experiment.file.protocol.metric,
                "positions": len(experiment.positions()),
                "varied": varied(experiment.configs),
                "period_since": since if traffic else None,
                "period_until": until if traffic else None,
            }
            store.append_row("experiments", record)
        return cls(store, experiment, number)

    @property
    def key(self) -> list[str | int]:
        return [self.experiment.file.name, self.number]

    def remaining(self) -> list[Position]:
        """The positions that have not been seen through. One whose config could not start is among them."""
        done = self.store.query(f"SELECT position FROM parts.positions {_OURS} AND started", self.key)[
            "position"
        ]
        return [position for position in self.experiment.positions() if position.number not in done]

    def booking(self, starts: Sequence[Config], read_secret: ReadSecret, *, resumed: bool = False) -> Booking:
        """What this execution asks of its backend. `starts` are the configs that it will start, in order."""
        store, experiment, file = self.store, self.experiment, self.experiment.file
        used = store.query(_USED, self.key).iter_rows() if file.budget else ()
        rented = store.query(_RENTED_GPUS, self.key).iter_rows() if experiment.backend.rents else ()
        return Booking(
            file.name,
            self.number,
            experiment.configs,
            [(config, position_seconds(experiment, config)) for config in starts],
            file.protocol,
            file.budget.max_usd if file.budget else None,
            StoreLedger(store),
            read_secret,
            spent_usd=sum(usd(price or 0, seconds or 0) for price, seconds in used),
            measured_on=dict(rented),
            resumed=resumed,
        )

    def run_position(self, session: Session, position: Position) -> list[str]:
        """Start the config, warm it up, run every cell, and return the runs' ids."""
        config, clock = position.config, _SetUpClock()
        run_ids: list[str] = []
        if started := config.name not in self._cannot_start:  # it is tried again only by a resume
            try:
                run_ids = retry_on_new_host(
                    session, config, lambda server: self._run_cells(server, position, clock)
                )
            except CannotStart as error:
                history = f"SELECT 1 FROM parts.positions {_OURS} AND config = ? AND started"
                if self.store.query(history, [*self.key, config.name]).height:  # so the fault is not its own
                    raise
                log.warning("%s", error)
                self._cannot_start.add(config.name)
                started, run_ids = False, [self._save_failed_start(position, str(error), clock)]
        record = {"position": position.number, "config": config.name, "started": started, "run_ids": run_ids}
        self.store.append_row("positions", {"experiment": self.key[0], "execution": self.number, **record})
        return run_ids

    def _label(self, position: Position) -> Label:
        file, config = self.experiment.file, position.config
        return Label(
            experiment=file.name,
            execution=self.number,
            config=config.name,
            position=position.number,
            block=1,
            price_per_hour=config.price_per_hour,
            slo=file.slo,
            cache=file.protocol.cache,
        )

    def _run_cells(self, server: Server, position: Position, clock: "_SetUpClock") -> list[str]:
        protocol, label = self.experiment.file.protocol, self._label(position)
        # Every cell is checked against the server before the first request.
        cells = [Cell(server.prepare(c.workload, c.load), c.load) for c in self.experiment.cells_at(position)]
        server.warm_up(cells[0].workload, cells[0].load, protocol.warmup)
        run_ids = []
        for cell in cells:
            if self.experiment.at_capacity:
                run_ids += self._search(server, cell, label, clock)
                continue
            for block, workload in enumerate(blocks_of(cell.workload, protocol.blocks), 1):
                run_ids.append(
                    self._measure(server, Cell(workload, cell.load), replace(label, block=block), clock)[0]
                )
        return run_ids

    def _measure(self, server: Server, cell: Cell, label: Label, clock: "_SetUpClock") -> tuple[str, Summary]:
        run_id = measure(
            self.store, server, cell.workload, cell.load, replace(label, setup_s=clock.elapsed_s())
        )
        clock.restart()
        summary = stored_summary(self.store, run_id)
        figures = [f"{summary.output_tok_s or 0:,.0f} tok/s", f"p95 TTFT {summary.ttft_p95_ms or 0:,.0f} ms"]
        figures += [f"attainment {summary.slo_attainment:.1%}"] if summary.slo_attainment is not None else []
        figures += [f"{summary.failed} failed"] if summary.failed else []
        log.info("  %s: %s", cell_words(cell.workload.label, cell.load.label), ", ".join(figures))
        return run_id, summary

    def _search(self, server: Server, cell: Cell, label: Label, clock: "_SetUpClock") -> list[str]:
        file, probes = self.experiment.file, {}
        assert file.slo

        def probe(speed: float) -> Summary:
            load = cell.load.model_copy(update={"speed": speed})
            probes[speed], summary = self._measure(
                server, Cell(cell.workload, load), replace(label, role="search"), clock
            )
            return summary

        # A later round starts from the last answer, in small steps.
        earlier = self.store.query(
            f"SELECT speed FROM parts.capacities {_OURS} AND config = ? AND workload = ? AND speed > 0 "
            "ORDER BY position",
            [*self.key, label.config, cell.workload.label],
        )["speed"]
        tolerance = file.protocol.capacity_tolerance
        found = find_capacity(
            probe,
            file.slo,
            start=earlier[-1] if len(earlier) else cell.load.speed,
            first_step=1 + 0.99 * tolerance if len(earlier) else 2.0,
            tolerance=tolerance,
            slowest=cell.load.speed * _SLOWEST_SHARE,
        )
        if found.note:
            log.warning("%s: %s", label.config, found.note)
        where = {
            "experiment": label.experiment,
            "execution": self.number,
            "config": label.config,
            "position": label.position,
        }
        runs = {"run_id": probes.get(found.speed or 0), "failed_run_id": probes[found.failed_speed or 0]}
        self.store.append_row("capacities", {**where, **runs, **vars(found), "workload": cell.workload.label})
        return list(probes.values())

    def _save_failed_start(self, position: Position, problem: str, clock: "_SetUpClock") -> str:
        config, cell = position.config, self.experiment.cells[0]
        info = RunInfo(
            source=self.experiment.backend.source,
            model=config.model,
            gpu=config.gpu,
            engine=config.engine.name,
            requested_config=dict(config.line.flags),
            warnings=[diagnostics.CANNOT_START(error=problem)],
        )
        label = replace(self._label(position), setup_s=clock.elapsed_s())
        return save_run(self.store, Run(info, cell.workload, cell.load, []), label)


class _SetUpClock:
    """The time since the position began or its last run ended, which is billed and not measured."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._since = time.monotonic()

    def elapsed_s(self) -> float:
        return time.monotonic() - self._since
