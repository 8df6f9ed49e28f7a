"""Backends whose servers run on another machine, the user's or a rented one. One is held at a time."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from pydantic import Field

from tracefit.replay.backends.backend import Booking, S
from tracefit.replay.backends.live import Launcher, LiveBackend
from tracefit.replay.backends.settings import WEEK_S, Settings
from tracefit.replay.core.checks import NotKnown
from tracefit.replay.core.errors import InputError
from tracefit.replay.rental.leases import session_of
from tracefit.replay.rental.provider import Need, Provider
from tracefit.replay.rental.renting import MOST_BAD_MACHINES, Rented, Renter
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import Endpoint
from tracefit.replay.servers.remote.host import Host
from tracefit.replay.servers.remote.link import Link, linked
from tracefit.replay.servers.remote.server import RemoteServer
from tracefit.replay.servers.remote.transport import Transport
from tracefit.replay.servers.startup import MachineFault, NotReady
from tracefit.replay.workload.options import ClientOptions

log = logging.getLogger(__name__)


class HostSettings(Settings):
    image: str | None = Field(None, pattern=r"^\w[\w./:@-]*$")
    """A container image. With ssh and exec, the engine then runs in Docker. Default on runpod: vLLM's own,
    0.35.0, for the GPU's vendor."""
    python: str = "python3"
    """For ssh, exec and runpod: the Python 3.10 or later on the machine that runs the load generator."""


class RentalSettings(HostSettings):
    boot_timeout: float = Field(900, gt=0, le=WEEK_S)
    """For runpod and provision: seconds after which a machine that has not come up is deleted."""


class HostBackend(LiveBackend[S]):
    """A backend on other hosts: `connect` reaches the user's own, and `provider` rents them."""

    uses_docker = True  # for a config that names an image

    def connect(self, config: Config, booking: Booking, stack: ExitStack) -> tuple[Link, str]:
        """A link to the config's host, and the name that its runs have for it."""
        raise NotImplementedError

    def provider(self, booking: Booking) -> Provider:
        raise NotImplementedError

    def gpu_choices(self, config: Config) -> list[str]:
        return [config.gpu or ""]

    @property
    def boot_s(self) -> float:
        return 300.0 * self.rents  # most of it to pull the image

    def configure(self, config: Config) -> Config:
        config = super().configure(config)
        needed = config.parallel.gpus if self.rents and config.engine.name == "vllm" else None
        return replace(config, gpu_count=config.gpu_count or needed)

    def check(self, configs: Sequence[Config], client: ClientOptions, max_usd: float | None) -> None:
        super().check(configs, client, max_usd)
        if not self.rents and len({(c.gpu, c.host) for c in configs}) > len({c.host for c in configs}):
            raise InputError("The configs name different GPUs on one host. Give each a host of its own.")

    def afford(self, booking: Booking) -> str:
        if not self.rents:
            return super().afford(booking)
        if booking.resumed:
            raise NotKnown("A resumed run may go on with its machine, so stock and price are asked then.")
        offer, cost = next(iter(self.renter(booking).offers_for([*self.needs_of(booking).values()]).items()))
        driver = f", with CUDA {offer.min_cuda_version} or later" if offer.min_cuda_version else ""
        return (
            f"{offer.gpu_count} × {offer.name} at ${offer.price_per_hour:,.2f} an hour{driver}: about "
            f"${cost:,.2f}, of ${booking.max_usd:,.2f}."
        )

    def renter(self, booking: Booking) -> Renter:
        assert booking.max_usd
        return Renter(
            booking.ledger, self.provider(booking), booking.experiment, booking.execution, booking.max_usd
        )

    def needs_of(self, booking: Booking) -> dict[object, Need]:
        """The machines for the starts, in order. Once a fallback has been measured on, only it will do."""
        settled = {c.hardware: gpu for c in booking.configs if (gpu := booking.measured_on.get(str(c.name)))}
        needs: dict[object, Need] = {}
        for config, seconds in booking.starts:
            gpus = [settled[config.hardware]] if config.hardware in settled else self.gpu_choices(config)
            first = Need(gpus, config.gpu_count or 1, config.image, self.boot_s, config.price_per_hour)
            need = needs.get(config.hardware, first)
            needs[config.hardware] = replace(need, seconds=need.seconds + seconds)
        return needs

    def link(self, transport: Transport, booking: Booking, stack: ExitStack) -> Link:
        session = session_of(str(booking.ledger.lock_file(booking.experiment)))
        return stack.enter_context(linked(transport, session, lambda: None, tidy=True))

    @contextmanager
    def launcher(self, booking: Booking) -> Iterator[Launcher]:
        with ExitStack() as stack:
            machines = _Machines(self, booking, stack)
            yield Launcher(machines.serve, machines.replace_machine)


class _Machines:
    def __init__(self, backend: HostBackend[S], booking: Booking, stack: ExitStack) -> None:
        self._backend, self._booking, self._secrets = backend, booking, backend.secret_env(booking)
        self._stack = stack.enter_context(ExitStack())
        self._renter = backend.renter(booking) if backend.rents else None
        self._needs = backend.needs_of(booking) if backend.rents else {}
        self._kind: object = next(iter(self._needs), None)
        self._rented = self._renter.settle(self._needs.get(self._kind), self._stack) if self._renter else None
        self._server = self._on_rented(self._rented) if self._rented else None
        self._proven = False  # a config has come up on this machine

    @contextmanager
    def serve(self, config: Config) -> Iterator[Endpoint]:
        server = self._server if self._server and self._kind == config.hardware else self._open(config)
        try:
            with server.serve(config) as endpoint:
                self._proven = True
                if (
                    self._rented
                ):  # any machine that replaces it has the same GPU, and only the work that is left
                    self._needs[self._kind] = replace(self._needs[self._kind], gpus=[self._rented.offer.gpu])
                yield endpoint
        except NotReady as error:
            if self._rented and not self._proven:
                raise MachineFault(str(error)) from None
            raise
        if need := self._needs.get(self._kind):
            done_s = next(seconds for each, seconds in self._booking.starts if each.name == config.name)
            self._needs[self._kind] = replace(need, seconds=need.seconds - done_s)

    def replace_machine(self, fault: MachineFault) -> bool:
        if not (self._renter and self._rented):
            return False
        self._renter.bad_machines += 1
        if self._renter.bad_machines >= MOST_BAD_MACHINES:
            return False
        log.warning("%s%s", fault, self._renter.provider.last_lines(self._rented.machine_id))
        log.warning("That is the machine's fault, so the position runs again on another.")
        self._server = self._rented = None
        self._stack.__exit__(type(fault), fault, None)
        return not self._renter.unended()

    def _open(self, config: Config) -> RemoteServer:
        self._server, self._rented, self._kind, self._proven = None, None, config.hardware, False
        self._stack.close()
        if self._renter:
            to_come = list(self._needs.values())[list(self._needs).index(self._kind) :]
            self._rented = self._renter.rent(to_come, self._stack)
            self._server = self._on_rented(self._rented)
        else:
            link, name = self._backend.connect(config, self._booking, self._stack)
            self._server = self._on(Host(link, lambda: None), name)
        return self._server

    def _on_rented(self, rented: Rented) -> RemoteServer:
        name = f"{self._backend.kind}:{rented.offer.gpu_count}x{rented.offer.name}"
        return self._on(rented.host, name, rented.price_per_hour)

    def _on(self, host: Host, name: str, price_per_hour: float | None = None) -> RemoteServer:
        timeout_s, docker = self._backend.keys.startup_timeout, self._backend.uses_docker
        return RemoteServer(host, name, timeout_s, self._secrets, docker, price_per_hour)
