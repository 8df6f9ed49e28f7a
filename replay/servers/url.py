"""A server that the user runs. A command of theirs, or the operator, switches it from config to config."""

import json
import logging
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from tracefit.replay.errors import InputError
from tracefit.replay.servers.config import Config, flag_words
from tracefit.replay.servers.endpoint import CannotStart, Endpoint, base_url
from tracefit.replay.servers.probe import is_healthy, read_facts
from tracefit.replay.servers.verify import mismatches

log = logging.getLogger(__name__)

_LINGERING_S = 10  # after a switch, the old server may go on answering for a moment


def _needs_operator(config: Config, configs: Sequence[Config]) -> bool:
    return not config.switch_command and sum(other.url == config.url for other in configs) > 1


def check_switchable(configs: Sequence[Config]) -> None:
    """Fail at once if configs share a URL and nobody can switch them."""
    if any(_needs_operator(config, configs) for config in configs) and not sys.stdin.isatty():
        raise InputError(
            "The configs share one URL, and there is neither a switch_command under [server] nor a terminal "
            "on which to ask for each. Add a switch_command, or give each config a url of its own."
        )


@dataclass(frozen=True)
class UrlServer:
    configs: Sequence[Config]
    startup_timeout_s: float = 900
    api_key: str | None = field(default=None, repr=False)

    @contextmanager
    def serve(self, config: Config) -> Iterator[Endpoint]:
        url = base_url(config.url or "")
        endpoint = Endpoint(url, url, self.api_key)
        if config.switch_command:
            self._switch(config, config.switch_command)
            self._wait_for(endpoint, config)
        elif _needs_operator(config, self.configs):
            flags = shlex.join(flag_words(config.flags)) or "no further flags"
            print(
                f"Bring up {config.name} at {url} with {flags}, then press Enter: ",
                end="",
                file=sys.stderr,
                flush=True,
            )
            if not sys.stdin.readline():
                raise InputError("The terminal closed. Go on with --resume, or add a switch_command.")
            self._wait_for(endpoint, config)
        yield endpoint

    def _switch(self, config: Config, command: str | list[str]) -> None:
        """A list runs as it is, and a string in the shell. Names and flags never become shell code."""
        flags = flag_words(config.flags)
        if isinstance(command, str):
            words = [
                "sh",
                "-c",
                command.replace("{config}", '"$TRACEFIT_CONFIG"').replace("{flags}", '"$@"'),
                "sh",
                *flags,
            ]
        else:
            words = [
                w
                for word in command
                for w in (flags if word == "{flags}" else [word.replace("{config}", str(config.name))])
            ]
        env = {
            "TRACEFIT_CONFIG": str(config.name),
            "TRACEFIT_FLAGS": shlex.join(flags),
            "TRACEFIT_FLAGS_JSON": json.dumps(dict(config.flags), default=str),
        }
        try:
            # Its output goes to our stderr, and not to a pipe that a server which it starts would keep open.
            subprocess.run(
                words,
                stdin=subprocess.DEVNULL,
                stdout=2,
                env=os.environ | env,
                timeout=self.startup_timeout_s,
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
        """Until the config is up. If another one stays up, return, and the caller refuses to measure it."""
        started = wrong_since = time.monotonic()
        while time.monotonic() - started < self.startup_timeout_s:
            if not is_healthy(endpoint.url, self.api_key):
                wrong_since = time.monotonic()
            elif time.monotonic() - wrong_since > min(
                _LINGERING_S, self.startup_timeout_s / 2
            ) or not mismatches(config.flags, read_facts(endpoint, config).settings):
                return
            time.sleep(0.25)
        raise CannotStart(
            f"{endpoint.url} was not ready with {config.name} within startup_timeout "
            f"({self.startup_timeout_s:g} s)."
        )
