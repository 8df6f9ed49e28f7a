"""One config of a server, and the command line that starts it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tracefit.replay.errors import InputError
from tracefit.replay.servers.engines import ENGINES, Engine

_FLAG_NAME = re.compile(r"[A-Za-z][\w.]*")
_NOT_FLAGS = {
    "host": "tracefit chooses the address",
    "port": "tracefit chooses the address",
    "api_key": "secrets are named under [server], never written in the file",
    "hf_token": "secrets are named under [server], never written in the file",
}


@dataclass(frozen=True)
class Config:
    """What to serve, and how. `flags` has the engine's names in snake case, as in max_num_seqs."""

    name: str | None = None
    model: str | None = None
    flags: Mapping[str, Any] = field(default_factory=dict)
    engine: Engine = field(default_factory=lambda: ENGINES["vllm"])
    env: Mapping[str, str] = field(default_factory=dict)
    tokenizer: str | None = None  # for exact text prompts; by default the model's
    gpu: str | None = None
    gpu_count: int | None = None
    price_per_hour: float | None = None
    url: str | None = None
    switch_command: str | list[str] | None = None
    host: str | None = None
    image: str | None = None
    gpu_fallbacks: Sequence[str] = ()

    def command(self, port: int) -> list[str]:
        """The words that start this config on 127.0.0.1."""
        address = ["--host", "127.0.0.1", "--port", str(port)]
        return [
            *self.engine.command,
            *self.engine.model_flag,
            str(self.model),
            *address,
            *flag_words(self.flags),
        ]

    def environment(self) -> dict[str, str]:
        """What to add to the server's environment."""
        # Dev mode opens /server_info, from which the effective config is read. The server is on loopback.
        return {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", **self.env}


def normal_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Flags under one spelling: `--max-num-seqs` as max_num_seqs, and `no_x = true` as `x = false`."""
    normal = {}
    for written, value in flags.items():
        name = written.removeprefix("--").replace("-", "_")
        if name.startswith("no_enable_") or name == "no_async_scheduling":
            name, value = name.removeprefix("no_"), not value
        if not _FLAG_NAME.fullmatch(name):
            raise InputError(f"{written!r} is not the name of a flag. Write it as in max_num_seqs = 8.")
        if name in _NOT_FLAGS:
            raise InputError(f"Remove the flag {name}: {_NOT_FLAGS[name]}.")
        normal[name] = value
    return normal


def flag_words(flags: Mapping[str, Any]) -> list[str]:
    """Flags as a command line. A name and its value are two words, because vLLM ignores `--config=FILE`."""
    words = []
    for name, value in flags.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            values = value if isinstance(value, list) else [value]
            words += [f"--{flag}", *(json.dumps(v) if isinstance(v, dict) else str(v) for v in values)]
    return words
