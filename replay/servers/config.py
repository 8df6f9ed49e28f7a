"""One config of a server, and the command line that starts it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tracefit.replay.config.flags import Flags
from tracefit.replay.config.serve_line import ServeLine, to_words
from tracefit.replay.config.topology import ParallelConfig
from tracefit.replay.servers.engines import ENGINES, Engine
from tracefit.replay.workload.options import Options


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
        return ServeLine(self.model, self.flags, self.env)

    @property
    def parallel(self) -> ParallelConfig:
        return ParallelConfig.of(self.flags)

    def command(self, port: int) -> list[str]:
        """The words that start this config on 127.0.0.1."""
        address = ["--host", "127.0.0.1", "--port", str(port)]
        return [
            *self.engine.command,
            *self.engine.model_flag,
            str(self.model),
            *address,
            *to_words(self.flags),
        ]

    def environment(self) -> dict[str, str]:
        """What to add to the server's environment."""
        # Dev mode opens /server_info, from which the effective config is read. The server is on loopback.
        ours = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
        # vLLM's own limit on its start, 600 s, would end a slow load before ours does.
        return ours | {"VLLM_ENGINE_READY_TIMEOUT_S": "86400", **self.env}
