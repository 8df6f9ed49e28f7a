"""What a run is made on. A live server and the simulator look the same from here."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol

from tracefit.analysis.locks import server_of, sole_load
from tracefit.analysis.store import Store
from tracefit.analysis.store.runs import Label, recording, save_run
from tracefit.replay.live import LiveServer
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import Endpoint, base_url
from tracefit.replay.workload.options import ClientOptions, Load
from tracefit.replay.workload.workload import Workload

if TYPE_CHECKING:
    from tracefit.replay.simulator.deployment import Deployment


class Target(Protocol):
    def prepare(self, workload: Workload, load: Load) -> Workload:
        """The requests that it will get; or an error, before any load."""

    def warm_up(self, workload: Workload, load: Load, count: int) -> None:
        """Send unmeasured requests, where that makes a difference."""

    def measure(self, store: Store, workload: Workload, load: Load, label: Label) -> str:
        """Make and store one run of a prepared workload, and return its id."""


class LiveTarget(LiveServer):
    def measure(self, store: Store, workload: Workload, load: Load, label: Label) -> str:
        price = self.endpoint.price_per_hour or label.price_per_hour
        label = replace(label, price_per_hour=price, machine=self.endpoint.machine, cache=self.options.cache)
        with recording(store) as this:
            return this.save(self.run(workload, load, this.folder), label)


@contextmanager
def url_target(
    store: Store, url: str, api_key: str | None, config: Config, options: ClientOptions
) -> Iterator[LiveTarget]:
    """A running server, checked, and with no other load of ours on it while the block lasts."""
    url = base_url(url)
    if options.cache == "disabled":
        config = replace(config, flags={**config.flags, "enable_prefix_caching": False})
    with sole_load(store, server_of(url)):
        yield LiveTarget(Endpoint(url, url, api_key), config, options)


@dataclass(frozen=True)
class SimulatedTarget:
    deployment: "Deployment"

    def prepare(self, workload: Workload, load: Load) -> Workload:
        return workload.prepare(load, self.deployment.scheduler.max_model_len)

    def warm_up(self, workload: Workload, load: Load, count: int) -> None:
        """A simulation has nothing to warm."""

    def measure(self, store: Store, workload: Workload, load: Load, label: Label) -> str:
        from tracefit.replay.simulator.simulate import simulate

        run = simulate(workload, load, self.deployment)
        if label.price_per_hour is None and self.deployment.gpu and self.deployment.price_per_hour:
            label = replace(label, price_per_hour=self.deployment.price_per_hour)
            run.info.warnings.append(
                f"Costs use ${label.price_per_hour:.2f} an hour ({self.deployment.gpu.price_source}). Set "
                "price_per_hour to yours."
            )
        return save_run(store, run, replace(label, setup_s=0))
