"""A server that is up, with the store that its runs go to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import TypeVar

from tracefit.analysis.experiments.locks import lock_file
from tracefit.analysis.metrics.attainment import under_slo
from tracefit.analysis.store import Store
from tracefit.analysis.store.loading import load_workload
from tracefit.analysis.store.runs import Label, recording
from tracefit.analysis.store.traces import resolve_version
from tracefit.replay.backends.backend import Server, Session
from tracefit.replay.deployment.harmless import harmless_model
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import Endpoint
from tracefit.replay.servers.live import LiveServer
from tracefit.replay.servers.locks import server_lock, server_of
from tracefit.replay.servers.probe import read_facts
from tracefit.replay.servers.startup import MachineFault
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
