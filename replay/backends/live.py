"""What the backends with a real HTTP server share: secrets, the budget, and the checked server."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar

from tracefit.replay.backends.backend import Backend, Booking, S, Server, Session
from tracefit.replay.core.checks import Check, attempt
from tracefit.replay.core.prices import usd
from tracefit.replay.deployment.gpus import built_in_name
from tracefit.replay.rental.budget import Allowance, over_budget
from tracefit.replay.runs import diagnostics
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import Endpoint
from tracefit.replay.servers.startup import MachineFault


@dataclass(frozen=True)
class Launcher:
    """Brings configs up, one at a time."""

    serve: Callable[[Config], AbstractContextManager[Endpoint]]
    replace_machine: Callable[[MachineFault], bool] = lambda _: False


class LiveBackend(Backend[S]):
    loads_weights: ClassVar[bool] = True  # it starts a real engine

    @abstractmethod
    def launcher(self, booking: Booking) -> AbstractContextManager[Launcher]: ...

    @property
    def new_disk_gb(self) -> int | None:
        """The disk of a machine that has nothing on it but the image."""
        return None

    def secret_names(self) -> list[str]:
        return [name for name in (self.keys.api_key, self.keys.hf_token) if name]

    def secret_env(self, booking: Booking) -> dict[str, str]:
        names = {"VLLM_API_KEY": self.keys.api_key, "HF_TOKEN": self.keys.hf_token}
        return {variable: booking.read_secret(name) for variable, name in names.items() if name}

    def preflight(self, booking: Booking, *, thorough: bool) -> Iterator[Check]:
        from tracefit.replay.backends.preflight import check_configs

        def secret(name: str) -> str:
            booking.read_secret(name)
            return f"{name} is set."

        def token() -> str | None:
            return booking.read_secret(self.keys.hf_token) if self.keys.hf_token else None

        yield from (attempt("secret", partial(secret, name)) for name in self.secret_names())
        if thorough and self.loads_weights:
            yield from check_configs(
                [*{c.name: c for c, _ in booking.starts}.values()], token, self.new_disk_gb
            )
        if booking.max_usd and booking.starts and self.source == "measured":
            yield attempt("budget", partial(self.afford, booking))

    def afford(self, booking: Booking) -> str:
        """Refuse the starts if they are likely to cost too much."""
        assert booking.max_usd
        planned = sum(usd(config.price_per_hour or 0, seconds) for config, seconds in booking.starts)
        if booking.spent_usd + planned > booking.max_usd:
            raise over_budget(planned, booking.spent_usd, booking.max_usd)
        return f"About ${planned:,.2f}, of ${booking.max_usd - booking.spent_usd:,.2f}."

    @contextmanager
    def acquire(self, booking: Booking) -> Iterator[Session]:
        with self.launcher(booking) as launcher:
            # A lease has a meter of its own. Any other machine's time is priced while the experiment uses it.
            metered = self.source == "measured" and not self.rents
            allowance = Allowance(booking.max_usd, booking.spent_usd) if metered and booking.max_usd else None
            yield Session(partial(self._start, launcher, booking, allowance), launcher.replace_machine)

    @contextmanager
    def _start(
        self, launcher: Launcher, booking: Booking, allowance: Allowance | None, config: Config
    ) -> Iterator[Server]:
        from tracefit.replay.servers.live import LiveServer

        if allowance:
            allowance.switch(config.price_per_hour or 0)
            allowance.check()
        with launcher.serve(config) as endpoint:

            def check() -> None:
                endpoint.check()
                if allowance:
                    allowance.check()

            # On another machine the driver's word counts: it may be a fallback, or not what the file says.
            found = endpoint.gpu if endpoint.transport else None
            seen = replace(
                config, model=config.model if self.source == "measured" else None, gpu=found or config.gpu
            )
            server = LiveServer(replace(endpoint, check=check), seen, booking.client)
            facts, warnings = server.checked.facts, server.checked.warnings
            if found and len({built_in_name(found), built_in_name(config.gpu)} - {None}) > 1:
                warnings.append(diagnostics.OTHER_GPU(found=found, wanted=config.gpu))
            revision = str(config.flags.get("revision") or facts.settings.get("revision"))
            if not (
                facts.emulated
                or Path(facts.weights).is_absolute()
                or re.fullmatch(r"[0-9a-f]{7,64}", revision)
            ):
                warnings.append(diagnostics.REVISION_UNPINNED())
            yield server
