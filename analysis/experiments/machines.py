"""The machines of an `ssh` or a rented experiment. One is held at a time, for as long as its configs last."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import TracebackType

from tracefit.analysis.experiments.estimate import BOOT_S, position_seconds
from tracefit.analysis.experiments.schedule import Experiment, hardware_of
from tracefit.analysis.rental.renting import Need, Rented, Renter, Terms
from tracefit.analysis.store import Store
from tracefit.replay.errors import RunError
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.providers import PROVIDERS
from tracefit.replay.servers.remote.host import Host
from tracefit.replay.servers.remote.link import Address, Unreachable, linked
from tracefit.replay.servers.remote.server import RemoteServer

log = logging.getLogger(__name__)

DEFAULT_IMAGE = "vllm/vllm-openai:v0.35.0"

_USED_GPUS = """
SELECT DISTINCT r.config, l.gpu
FROM counted_runs AS r JOIN parts.run_starts AS s USING (run_id) JOIN leases AS l ON l.lease = s.machine
WHERE r.experiment = ? AND r.execution = ?
"""


def ssh_config_of(experiment: Experiment) -> Path | None:
    name = experiment.file.server.ssh_config
    return experiment.folder / Path(name).expanduser() if name else None


def renter_of(store: Store, experiment: Experiment, execution: int, key: str) -> Renter:
    file, section = experiment.file, experiment.file.server
    assert file.budget
    terms = Terms(
        file.name,
        execution,
        file.budget.max_usd,
        section.disk_gb,
        section.boot_timeout,
        section.min_cuda_version,
        section.share_provider_key,
        ssh_config_of(experiment),
        section.python,
    )
    return Renter(store, PROVIDERS[section.kind](key), terms)


def needs_of(
    store: Store, experiment: Experiment, execution: int, starts: Sequence[Config]
) -> dict[object, Need]:
    """The machines for these starts, in order. Once a fallback has been measured on, only it will do."""
    used = dict(store.query(_USED_GPUS, [experiment.file.name, execution]).iter_rows())
    settled = {hardware_of(config): used[config.name] for config in experiment.configs if config.name in used}
    needs: dict[object, Need] = {}
    for config in starts:
        kind = hardware_of(config)
        gpus = [settled[kind]] if kind in settled else [str(config.gpu), *config.gpu_fallbacks]
        need = needs.get(kind) or Need(gpus, config.gpu_count or 1, config.image or DEFAULT_IMAGE, BOOT_S)
        needs[kind] = replace(need, seconds=need.seconds + position_seconds(experiment, config))
    return needs


class Machines:
    """A context that lets go of whatever it holds. `starts` are the configs that it will be asked for."""

    def __init__(
        self,
        store: Store,
        experiment: Experiment,
        execution: int,
        starts: Sequence[Config],
        secrets: Mapping[str, str],
        provider_key: str | None,
    ) -> None:
        self._experiment, self._secrets = experiment, secrets
        self._renter = renter_of(store, experiment, execution, provider_key) if provider_key else None
        self._needs = needs_of(store, experiment, execution, starts) if provider_key else {}
        self._session = hashlib.sha256(f"{store.root} {experiment.file.name}".encode()).hexdigest()[:8]
        self._stack = ExitStack()
        self._held: dict[object, RemoteServer] = {}

    def __enter__(self) -> "Machines":
        with ExitStack() as stack:
            kind = next(iter(self._needs), None)
            if self._renter and (rented := self._renter.settle(self._needs.get(kind), stack)):
                self._held = {kind: self._on_rented(rented)}
            self._stack = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._stack.__exit__(kind, error, trace)

    def server_for(self, config: Config) -> RemoteServer:
        kind = hardware_of(config)
        if kind not in self._held:
            self._held = {}
            self._stack.close()
            if self._renter:
                to_come = list(self._needs.values())[list(self._needs).index(kind) :]
                self._held = {kind: self._on_rented(self._renter.rent(to_come, self._stack))}
            else:
                self._held = {kind: self._on_host(str(config.host))}
        return self._held[kind]

    def _on_rented(self, rented: Rented) -> RemoteServer:
        timeout_s = self._experiment.file.server.startup_timeout
        return RemoteServer(rented.host, rented.name, timeout_s, self._secrets, False, rented.price_per_hour)

    def _on_host(self, destination: str) -> RemoteServer:
        section, config = self._experiment.file.server, ssh_config_of(self._experiment)
        address = Address(destination, ["-F", str(config)] if config else [], section.python)
        try:
            link = self._stack.enter_context(linked(address, self._session, lambda: None, tidy=True))
        except Unreachable as error:
            raise RunError(
                f"Cannot run {section.python} on {destination}. `ssh {destination}` must work with no "
                f"question asked: log in once, to check and accept its host key. {error}"
            ) from None
        if not address.checks_host_key():
            log.warning("Your ssh config turns off the check of %s's host key.", destination)
        name = f"ssh:{destination.removeprefix('ssh://')}"
        return RemoteServer(Host(link, lambda: None), name, section.startup_timeout, self._secrets)
