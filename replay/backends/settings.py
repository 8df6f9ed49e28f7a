"""The keys of `[server]` that every backend has, and the base of a backend's own."""

import os
import re
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.options import Options
from tracefit.replay.servers.endpoint import checked_key
from tracefit.replay.servers.engines import Api, EngineName

SECRET_NAME = re.compile(r"(env:)?[A-Z_][A-Z0-9_]*|env:[A-Za-z_]\w*|prefect:[a-z0-9-]+")
WEEK_S = 7 * 86_400


def _only_a_name(value: str) -> str:
    if not SECRET_NAME.fullmatch(value):
        raise ValueError('write the name of the secret, never its value: "MY_VARIABLE" or "prefect:my-block"')
    return value


SecretName = Annotated[str, AfterValidator(_only_a_name)]
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Command = Annotated[str, Field(min_length=1)] | Annotated[list[str], Field(min_length=1)]


class ConfigKeys(Options):
    """The keys that a config may set for itself. A config's other keys are the engine's flags."""

    serve: str | None = None
    """Your own "vllm serve MODEL ..." line. Keys and flags beside it override it, and a config's line
    replaces that of [server]."""
    model: str | None = None
    """A Hugging Face id or a path. With a URL it may be left out."""
    revision: str | None = None
    """The model's commit. Pin it, or a new upload may change the model between positions."""
    engine: EngineName = "vllm"
    """vllm, transformers, llama.cpp, sglang or tensorrt-llm: it sets the default command and how lengths are
    forced."""
    command: Command | None = None
    """What starts the engine; the model, the address and the flags follow. Default: the engine's own."""
    api: Api | None = None
    """completions or chat. Chat needs the tokenizer extra."""
    force: dict[str, Any] | None = None
    """Request fields that keep the model from ending early, instead of the engine's own."""
    tokenizer: str | None = None
    """A Hugging Face id or tokenizer.json, for prompts of text. Default: the model's."""
    env: dict[str, str] = {}
    """Environment variables for the server. "${NAME}" in a value is read from tracefit's own environment."""
    gpu: str | None = None
    """The kind of GPU, such as H100-SXM."""
    gpu_count: int | None = Field(None, gt=0, le=4096)
    """How many GPUs the server has. Except with url and local, tensor_parallel_size follows it unless a
    parallel size is set."""
    price_per_hour: float | None = Field(None, gt=0, le=1e6)
    """$ an hour for the whole server. A rented machine's real price replaces it."""


class ServerKeys(ConfigKeys):
    kind: str
    """The backend: url, local, ssh, exec, runpod, emulator or simulator."""
    flags: dict[str, Any] = {}
    """Flags for every config."""
    api_key: SecretName | None = None
    """The name of the server's API key: an environment variable, or prefect:BLOCK for a Secret block."""
    hf_token: SecretName | None = None
    """The name of a Hugging Face token for a gated model, written like api_key."""
    startup_timeout: float = Field(900, gt=0, le=WEEK_S)
    """Seconds to wait for a server. They start again whenever its download has grown."""


class Settings(Options):
    """A backend's own keys. A file may hold another backend's too, so that it can be tried on that one."""

    per_config: ClassVar[tuple[str, ...]] = ()  # those that a config may set for itself
    exclusive: ClassVar[tuple[str, ...]] = ()  # those that another real backend refuses, since they mislead


def read_variable(name: str) -> str:
    """The secret of this name, from the environment."""
    if not SECRET_NAME.fullmatch(name):  # it is not repeated, because it may be the secret itself
        raise InputError('Give the name of a secret, never its value: "MY_VARIABLE" or "prefect:my-block".')
    if name.startswith("prefect:"):
        raise InputError(
            f"Only a flow can read {name}. Call experiment_flow, or name an environment variable."
        )
    return checked_key(os.environ.get(name.removeprefix("env:")), name)
