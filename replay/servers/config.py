"""One config of a server, and the command line that starts it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.options import Options
from tracefit.replay.deployment.flags import Flags, ParallelConfig
from tracefit.replay.deployment.harmless import key_like, withheld
from tracefit.replay.deployment.serve_line import ServeLine
from tracefit.replay.servers.engines import ENGINES, Engine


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
    settings: Options = field(default_factory=Options)  # its backend's own

    @property
    def hardware(self) -> object:
        """Equal for configs that share a machine."""
        return self.gpu, self.gpu_count, self.host

    @property
    def line(self) -> ServeLine:
        """What may be stored and printed of it."""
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
        """The same, with its engine's own switch for that."""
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
