"""The `replay` and `check` jobs: one run on a server that is already up."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from tracefit.analysis.document.model import Document, Table
from tracefit.analysis.document.result import Result
from tracefit.analysis.experiments.check import Check, run_check
from tracefit.analysis.experiments.ledger import lock_file
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.jobs.requests import CheckRequest, LiveRequest, LiveServerOptions, ReplayRequest
from tracefit.analysis.metrics.attainment import under_slo
from tracefit.analysis.runs.result import RunResult
from tracefit.analysis.store import Store, open_store
from tracefit.analysis.store.loading import load_workload
from tracefit.analysis.store.runs import Label, recording
from tracefit.analysis.store.traces import resolve_version
from tracefit.replay.backends.backend import Server, Session
from tracefit.replay.deployment.harmless import harmless_model
from tracefit.replay.servers.config import ENGINES, Config
from tracefit.replay.servers.endpoint import Endpoint, checked_key, server_at
from tracefit.replay.servers.launch import MachineFault
from tracefit.replay.servers.live import LiveServer
from tracefit.replay.servers.locks import server_lock, server_of
from tracefit.replay.servers.probe import read_facts
from tracefit.replay.workload.options import ClientOptions, Load, Selection
from tracefit.replay.workload.workload import Served, Workload

T = TypeVar("T")


@dataclass(frozen=True)
class Target:
    server: Server

    def prepare(self, workload: Workload, load: Load) -> Workload:
        return self.server.prepare(workload, load)

    def warm_up(self, workload: Workload, load: Load, count: int) -> None:
        self.server.warm_up(workload, load, count)

    def measure(self, store: Store, workload: Workload, load: Load, label: Label) -> str:
        """Make and store one run of a prepared workload, and return its id."""
        server = self.server
        price = server.price_per_hour or label.price_per_hour
        label = replace(label, price_per_hour=price, machine=server.machine, cache=server.cache)
        with recording(store) as this:
            run = server.run(under_slo(workload, label.slo), load, this.folder)
            return this.save(run, replace(label, setup_s=0) if run.info.source == "simulated" else label)


def retry_on_new_host(session: Session, config: Config, work: Callable[[Target], T]) -> T:
    """Start `config` and do `work`; from the beginning again, if the machine fails and can be replaced."""
    while True:
        try:
            with session.start(config) as server:
                return work(Target(server))
        except MachineFault as fault:
            if not session.replace_machine(fault):
                raise MachineFault(
                    f"{fault}\nThat is no fault of {config.name}. Go on with --resume."
                ) from None


@contextmanager
def url_target(store: Store, endpoint: Endpoint, config: Config, options: ClientOptions) -> Iterator[Target]:
    """A running server, checked, and with no other load of ours on it while the block lasts."""
    with server_lock(partial(lock_file, store), server_of(endpoint.url)):
        yield Target(LiveServer(endpoint, config, options))


def served_at(endpoint: Endpoint, config: Config) -> Served:
    """What a running server calls the model that `config` asks for."""
    facts = read_facts(endpoint, config)
    return Served([harmless_model(facts.weights)], facts.aliases)


def url_workload(
    store: Store,
    trace: str,
    selection: Selection,
    endpoint: Endpoint,
    config: Config,
    now: datetime | None = None,
) -> Workload:
    """The chosen requests for a running server. It is asked for its model only if the log has several."""
    load = partial(load_workload, store, *resolve_version(store, trace), selection, now=now)
    workload = load()
    return load(served=served_at(endpoint, config)) if workload.undecided_models else workload


_VERDICTS = {
    "ok": "No regression.",
    "regression": "REGRESSION. If the change was meant, run the check once with --reset.",
    "doubtful": "Not judged: the client fell behind or the server had other traffic. Run it again.",
    "reset": "The history starts again at this run.",
    "learning": "Not judged yet: a check needs three earlier runs of these requests on this server.",
}
_FINDINGS = ("metric", "value", "usual", "change_pct", "limit_pct", "history", "verdict")


@dataclass(frozen=True)
class CheckResult(Result):
    check: Check
    share: bool  # whether it must name no URL, host, trace or tenant

    @property
    def warnings(self) -> list[str]:
        return [] if self.share else list(self.check.run["warnings"])

    @property
    def exit_status(self) -> int:
        return int(self.check.verdict in ("regression", "doubtful"))

    def as_json(self) -> dict[str, Any]:
        return self.check.as_json(share=self.share)

    def document(self) -> Document:
        run = self.check.run
        engine = " ".join(filter(None, (run["engine"], run["engine_version"])))
        return Document(
            "Check" if self.share else f"Run {run['run_id']} of {run['trace']} ({run['workload']})",
            _VERDICTS[self.check.verdict],
            run["source"],
            evidence=[f"{run['requests']:,} requests at {run['load']} on {engine}."],
            table=Table(
                _FINDINGS, [[getattr(each, name) for name in _FINDINGS] for each in self.check.findings]
            ),
            warnings=self.warnings,
        )


@job(ReplayRequest)
def replay(store: StoreOrPath, request: ReplayRequest) -> RunResult:
    """Replay a trace once on a live server, and store every token's time."""
    with _connected(store := open_store(store), request) as (target, workload, label):
        workload = target.prepare(workload, request.load)
        target.warm_up(workload, request.load, request.warmup)
        run_id = target.measure(store, workload, request.load, label)
    return RunResult.of(store, run_id)


@job(CheckRequest)
def check(store: StoreOrPath, request: CheckRequest) -> CheckResult:
    """Replay a trace, and judge it against earlier runs of it on this server."""
    with _connected(store := open_store(store), request) as (target, workload, label):
        return CheckResult(
            run_check(store, target, workload, request.load, label, reset=request.reset), request.share
        )


def connection_of(server: LiveServerOptions) -> tuple[Endpoint, Config]:
    """How to reach the server, with its secrets read from the environment, and what to ask it for."""

    def read(name: str) -> str:  # the name is not repeated, since it may be the key itself
        option = "--api-key-env" if name in (server.api_key_env, "VLLM_API_KEY") else "--header-env"
        return checked_key(os.environ.get(name), f"named by {option}")

    engine = replace(ENGINES[server.engine], api=server.api or ENGINES[server.engine].api)
    config = Config(
        model=server.model, engine=engine, tokenizer=server.tokenizer, gpu=server.gpu, prompts=server.prompts
    )
    return server_at(
        server.url, server.api_key_env, server.header, server.header_env, server.metrics_url, read
    ), config


@contextmanager
def _connected(store: Store, request: LiveRequest) -> Iterator[tuple[Target, Workload, Label]]:
    """The server, checked and free of our other runs; the requests for its model; and the run's label."""
    endpoint, config = connection_of(request.server)
    workload = url_workload(store, request.trace, request.selection, endpoint, config)
    label = Label(price_per_hour=request.judging.price, slo=request.judging.slo)
    with url_target(store, endpoint, config, request.server) as target:
        yield target, workload, label
