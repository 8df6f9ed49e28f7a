"""The engines that tracefit knows, a config of one, and the command line that starts it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.options import Options
from tracefit.replay.deployment.flags import Flags, ParallelConfig
from tracefit.replay.deployment.harmless import key_like, withheld
from tracefit.replay.deployment.serve_line import ServeLine, to_words

EngineName = Literal["vllm", "transformers", "llama.cpp", "sglang", "tensorrt-llm"]
Api = Literal["completions", "chat"]
_DASHED_IN_TENSORRT = ("generation_config", "grpc_protocol", "telemetry", "no_telemetry", "openengine_")


@dataclass(frozen=True)
class Engine:
    name: EngineName
    command: tuple[str, ...]  # the model follows it
    force: dict[str, Any]  # request fields that stop the model from ending early
    length_fields: tuple[str, ...] = ("max_tokens",)
    stream_options: dict[str, bool] = field(default_factory=lambda: {"include_usage": True})
    model_flag: tuple[str, ...] = ()
    api: Api = "completions"
    takes_token_ids: bool = True
    connect_ahead: bool = True
    owner: str | None = None  # the owned_by of its /v1/models
    takes_revision: bool = True

    def words(self, flags: Mapping[str, Any]) -> list[str]:
        """Flags as this engine's command takes them."""
        words: list[str] = []
        for name, value in flags.items():
            own = to_words({name: value})
            underscored = self.name == "tensorrt-llm" and not name.startswith(_DASHED_IN_TENSORRT)
            if value is False and (underscored or self.name == "sglang"):  # these have no --no- form
                continue
            if underscored:
                own = [word.replace(f"--{name.replace('_', '-')}", f"--{name}", 1) for word in own]
            words += own
        return words


ENGINES: dict[str, Engine] = {
    "vllm": Engine(
        "vllm",
        ("vllm", "serve"),
        force={"ignore_eos": True},
        # With min_tokens, a request that is too long is refused where it would be shortened in silence.
        length_fields=("max_tokens", "min_tokens"),
        stream_options={"include_usage": True, "continuous_usage_stats": True},
        owner="vllm",
    ),
    "transformers": Engine(
        "transformers",
        ("transformers", "serve"),
        force={"generation_config": '{"eos_token_id":-1}'},  # it refuses ignore_eos and min_tokens
        api="chat",
        takes_token_ids=False,
        takes_revision=False,
    ),
    "llama.cpp": Engine(
        "llama.cpp",
        ("llama-server",),
        force={"ignore_eos": True},
        model_flag=("--model",),
        connect_ahead=False,  # an idle connection holds one of its few threads
        owner="llamacpp",
        takes_revision=False,
    ),
    "sglang": Engine(
        "sglang",
        ("python3", "-m", "sglang.launch_server"),
        force={"ignore_eos": True},
        stream_options={"include_usage": True, "continuous_usage_stats": True},
        model_flag=("--model-path",),
        owner="sglang",
    ),
    "tensorrt-llm": Engine(
        "tensorrt-llm",
        ("trtllm-serve",),
        force={"ignore_eos": True},
        length_fields=("max_tokens", "min_tokens"),
        stream_options={"include_usage": True, "continuous_usage_stats": True},
        owner="tensorrt_llm",
    ),
}


@dataclass(frozen=True)
class Config:
    """What to serve, and how. `flags` has the engine's names in snake case, as in max_num_seqs."""

    name: str | None = None
    model: str | None = None
    flags: Flags = field(default_factory=dict)
    engine: Engine = field(default_factory=lambda: ENGINES["vllm"])
    env: Mapping[str, str] = field(default_factory=dict)
    tokenizer: str | None = None  # for exact text prompts; by default the model's
    gpu: str | None = None
    gpu_count: int | None = None
    price_per_hour: float | None = None
    url: str | None = None
    host: str | None = None
    image: str | None = None
    prompts: Path | None = None  # the corpus that prompts are cut from
    backend_keys: Options = field(default_factory=Options)

    @property
    def hardware(self) -> object:
        """A value that is equal for configs that share a machine."""
        return self.gpu, self.gpu_count, self.host

    @property
    def line(self) -> ServeLine:
        """The config without its secrets, as it may be stored and printed."""
        return ServeLine(self.model, self.flags, self.env).harmless()

    @property
    def secrets(self) -> list[str]:
        """The values that are not in `line`, which the server may repeat in its log."""
        line = self.line
        return [
            *withheld(self.model, line.model),
            *withheld(self.flags, line.flags),
            *withheld(self.env, line.env),
            *key_like(word for word in self.engine.command if not word.startswith(("/", "~", "."))),
        ]

    @property
    def parallel(self) -> ParallelConfig:
        return ParallelConfig.of(self.flags)

    def without_prefix_cache(self) -> "Config":
        """This config with prefix caching off, by its engine's own switch."""
        engine = self.engine
        flags = {name: value for name, value in self.flags.items() if name != "enable_prefix_caching"}
        if engine.name == "vllm":
            flags = {**self.flags, "enable_prefix_caching": False}
        elif engine.name == "sglang":
            flags["disable_radix_cache"] = True
        elif engine.name == "llama.cpp":
            engine = replace(engine, force=engine.force | {"cache_prompt": False})
        elif engine.name == "tensorrt-llm" or flags.get("continuous_batching"):
            raise InputError(
                f"tracefit can neither turn off the prefix cache of {engine.name} nor see that it is off. "
                "Use the cache setting cold, and turn it off in the engine's own config."
            )
        return replace(self, flags=flags, engine=engine)

    def command(self, port: int) -> list[str]:
        """The words that start this config on 127.0.0.1."""
        address = ["--host", "127.0.0.1", "--port", str(port)]
        return [
            *self.engine.command,
            *self.engine.model_flag,
            str(self.model),
            *address,
            *self.engine.words(self.flags),
        ]

    def environment(self) -> dict[str, str]:
        """What to add to the server's environment."""
        # Dev mode opens /server_info, from which the effective config is read. The server is on loopback.
        ours = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
        # vLLM's own limit on its start, 600 s, would end a slow load before ours does.
        return ours | {"VLLM_ENGINE_READY_TIMEOUT_S": "86400", **self.env}
