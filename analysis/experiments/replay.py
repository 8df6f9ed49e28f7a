"""Measuring on a server that is up, and the `replay` job, which does that once on a server of the user's."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TypeVar

from tracefit.analysis.experiments.ledger import lock_file
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.jobs.requests import LiveRequest, LiveServerOptions, ReplayRequest
from tracefit.analysis.metrics.attainment import under_slo
from tracefit.analysis.runs.result import RunResult
from tracefit.analysis.store import Store, open_store
from tracefit.analysis.store.loading import load_workload
from tracefit.analysis.store.runs import Label, recording
from tracefit.analysis.store.traces import resolve_version
from tracefit.replay.backends.backend import Server, Session
from tracefit.replay.deployment.harmless import harmless_model
from tracefit.replay.servers.config import ENGINES, Config
from tracefit.replay.servers.endpoint import Endpoint, ReadSecret, checked_key, server_at
from tracefit.replay.servers.launch import MachineFault
from tracefit.replay.servers.live import LiveServer
from tracefit.replay.servers.probe import read_facts
from tracefit.replay.servers.process import server_lock, server_of
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.workload import Served, Workload

T = TypeVar("T")


def measure(store: Store, server: Server, workload: Workload, load: Load, label: Label) -> str:
    """Make and store one run of a prepared workload, and return its id."""
    price = server.price_per_hour or label.price_per_hour
    label = replace(label, price_per_hour=price, machine=server.machine, cache=server.cache)
    with recording(store) as this:
        run = server.run(under_slo(workload, label.slo), load, this.folder)
        return this.save(run, replace(label, setup_s=0) if run.info.source == "simulated" else label)


def retry_on_new_host(session: Session, config: Config, work: Callable[[Server], T]) -> T:
    """Start `config` and do `work`; from the beginning again, if the machine fails and can be replaced."""
    while True:
        try:
            with session.start(config) as server:
                return work(server)
        except MachineFault as fault:
            if not session.replace_machine(fault):
                raise MachineFault(
                    f"{fault}\nThat is no fault of {config.name}. Go on with --resume."
                ) from None


def served_at(endpoint: Endpoint, config: Config) -> Served:
    """What a running server calls the model that `config` asks for."""
    facts = read_facts(endpoint, config)
    return Served([harmless_model(facts.weights)], facts.aliases)


@job(ReplayRequest)
def replay(store: StoreOrPath, request: ReplayRequest) -> RunResult:
    """Replay a trace once on a live server, and store every token's time."""
    label = Label(price_per_hour=request.judging.price, slo=request.judging.slo)
    with connected(store := open_store(store), request) as (server, workload):
        workload = server.prepare(workload, request.load)
        server.warm_up(workload, request.load, request.warmup)
        run_id = measure(store, server, workload, request.load, label)
    return RunResult.of(store, run_id)


def connection_of(
    server: LiveServerOptions, read_secret: ReadSecret | None = None
) -> tuple[Endpoint, Config]:
    """How to reach the server, and what to ask it for. By default its secrets come from the environment."""

    def read(name: str) -> str:  # the name is not repeated, since it may be the key itself
        option = "--api-key-env" if name in (server.api_key_env, "VLLM_API_KEY") else "--header-env"
        return checked_key(os.environ.get(name), f"named by {option}")

    engine = replace(ENGINES[server.engine], api=server.api or ENGINES[server.engine].api)
    config = Config(
        model=server.model, engine=engine, tokenizer=server.tokenizer, gpu=server.gpu, prompts=server.prompts
    )
    front = (server.header, server.header_env, server.metrics_url)
    return server_at(server.url, server.api_key_env, *front, read_secret or read), config


@contextmanager
def connected(
    store: Store, request: LiveRequest, read_secret: ReadSecret | None = None, now: datetime | None = None
) -> Iterator[tuple[Server, Workload]]:
    """The server, checked and free of our other runs while the block lasts; and the requests for it."""
    endpoint, config = connection_of(request.server, read_secret)
    load = partial(load_workload, store, *resolve_version(store, request.trace), request.selection, now=now)
    if (workload := load()).undecided_models:  # only a log of several models needs the server's name for it
        workload = load(served=served_at(endpoint, config))
    with server_lock(partial(lock_file, store), server_of(endpoint.url)):
        yield LiveServer(endpoint, config, request.server), workload
