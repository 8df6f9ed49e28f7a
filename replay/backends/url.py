"""A server that the user runs. A command of theirs, or the operator, switches it from config to config."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Annotated

from pydantic import BeforeValidator

from tracefit.replay.backends.backend import (
    BackendKeys,
    Booking,
    CommandKey,
    LiveBackend,
    OneOrMore,
    Session,
)
from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment import shell
from tracefit.replay.deployment.verify import mismatches
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import (
    SECRET_NAME,
    Endpoint,
    ReadSecret,
    base_url,
    read_variable,
    server_at,
)
from tracefit.replay.servers.launch import CannotStart
from tracefit.replay.servers.probe import is_healthy, read_facts
from tracefit.replay.servers.process import filled, server_lock, server_of
from tracefit.replay.workload.options import ClientOptions

_LINGERING_S = 10  # after a switch, the old server may go on answering for a moment

Headers = Annotated[
    list[str],
    OneOrMore,
    BeforeValidator(
        lambda value: [f"{k}={v}" for k, v in value.items()] if isinstance(value, dict) else value
    ),
]


class UrlKeys(BackendKeys):
    per_config = ("url", "switch_command", "metrics_url", "header", "header_env")
    exclusive = ("metrics_url", "header", "header_env")

    url: str | None = None
    """For url: the base URL of the server, or of the router or gateway in front of it."""
    switch_command: CommandKey | None = None
    """For url: brings up a config and returns. {config} and {flags} are filled in."""
    metrics_url: Annotated[list[str], OneOrMore] = []
    """For url: the /metrics of each replica behind a router."""
    header: Headers = []
    """For url: more headers, each as "NAME=VALUE", or as a table."""
    header_env: Headers = []
    """For url: secret headers, each as "NAME=VARIABLE". The variable is written like api_key."""

    def endpoint(self, api_key_name: str | None, read_secret: ReadSecret) -> Endpoint:
        return server_at(
            self.url or "", api_key_name, self.header, self.header_env, self.metrics_url, read_secret
        )


class UrlBackend(LiveBackend[UrlKeys]):
    Keys = UrlKeys
    needs = ("url",)
    fills_gpus = loads_weights = False

    def start_s(self, configs: Sequence[Config]) -> float:
        switches = any(self.keys_of(c).switch_command or self._needs_operator(c, configs) for c in configs)
        return 60.0 if switches else 0.0

    def running(self, config: Config) -> Endpoint | None:
        own = self.keys_of(config)
        return None if own.switch_command else own.endpoint(self.server.api_key, read_variable)

    def secret_names(self) -> list[str]:
        return [
            *super().secret_names(),
            *(text.partition("=")[2].strip() for text in self.keys.header_env),
        ]

    def check(self, configs: Sequence[Config], client: ClientOptions, max_usd: float | None) -> None:
        for own in map(self.keys_of, configs):
            own.endpoint(None, str)
            if not all(SECRET_NAME.fullmatch(text.partition("=")[2].strip()) for text in own.header_env):
                raise InputError(
                    'In header_env, write the name of the secret, never its value: "NAME=VARIABLE".'
                )
        super().check(configs, client, max_usd)

    def check_this_machine(self, configs: Sequence[Config]) -> None:
        if any(self._needs_operator(config, configs) for config in configs) and not sys.stdin.isatty():
            raise InputError(
                "The configs share one URL, and there is neither a switch_command under [server] nor a "
                "terminal on which to ask for each. Add a switch_command, or give each config a url of its "
                "own."
            )

    def _needs_operator(self, config: Config, configs: Sequence[Config]) -> bool:
        return (
            not self.keys_of(config).switch_command and sum(other.url == config.url for other in configs) > 1
        )

    @contextmanager
    def acquire(self, booking: Booking) -> Iterator[Session]:
        servers = {server_of(base_url(config.url or "")) for config in booking.configs}
        with server_lock(booking.ledger.lock_file, *servers):
            yield Session(self.starter(booking, partial(self._serve, booking)))

    @contextmanager
    def _serve(self, booking: Booking, config: Config) -> Iterator[Endpoint]:
        endpoint = self.keys_of(config).endpoint(self.server.api_key, booking.read_secret)
        if command := self.keys_of(config).switch_command:
            self._switch(config, command)
            self._wait_for(endpoint, config)
        elif self._needs_operator(config, booking.configs):
            flags = shell.join(config.engine.words(config.line.flags)) or "no further flags"
            asking = f"Bring up {config.name} at {endpoint.name} with {flags}, then press Enter: "
            print(asking, end="", file=sys.stderr, flush=True)
            if not sys.stdin.readline():
                raise InputError("The terminal closed. Go on with --resume, or add a switch_command.")
            self._wait_for(endpoint, config)
        yield endpoint

    def _switch(self, config: Config, command: str | list[str]) -> None:
        words, env = filled(command, {"config": str(config.name)}, config.engine.words(config.flags))
        env["TRACEFIT_FLAGS_JSON"] = json.dumps(dict(config.flags), default=str)
        try:
            # Its output goes to our stderr, and not to a pipe that a server which it starts would keep open.
            subprocess.run(
                words,
                stdin=subprocess.DEVNULL,
                stdout=2,
                env=os.environ | env,
                timeout=self.server.startup_timeout,
                check=True,
            )
        except subprocess.CalledProcessError as error:
            raise CannotStart(
                f"switch_command exited with status {error.returncode} for {config.name}."
            ) from None
        except subprocess.TimeoutExpired:
            raise CannotStart(
                f"switch_command for {config.name} ran past startup_timeout. It must start the server in "
                "the background and return."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot run switch_command ({words[0]}): {error.strerror}.") from None

    def _wait_for(self, endpoint: Endpoint, config: Config) -> None:
        """Wait for the config. If another one stays up, return, and the caller refuses to measure it."""
        timeout_s = self.server.startup_timeout
        started = wrong_since = time.monotonic()
        while time.monotonic() - started < timeout_s:
            replicas = (
                replace(endpoint, url=url.removesuffix("/metrics"), headers={})
                for url in endpoint.metrics_urls
            )
            if not all(map(is_healthy, (endpoint, *replicas))):
                wrong_since = time.monotonic()
            elif time.monotonic() - wrong_since > min(_LINGERING_S, timeout_s / 2) or not any(
                mismatches(config.flags, replica.settings)
                for replica in read_facts(endpoint, config).replicas
            ):
                return
            time.sleep(0.25)
        raise CannotStart(
            f"{endpoint.name} was not ready with {config.name} within startup_timeout ({timeout_s:g} s)."
        )
