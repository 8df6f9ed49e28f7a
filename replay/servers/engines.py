"""The serving engines that tracefit knows, and how each is forced to give an exact number of tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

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
        from tracefit.replay.deployment.serve_line import to_words  # every command imports this module

        words: list[str] = []
        for name, value in flags.items():
            own = to_words({name: value})
            if self.name == "tensorrt-llm" and not name.startswith(_DASHED_IN_TENSORRT):
                own = (
                    []
                    if value is False
                    else [w.replace(f"--{name.replace('_', '-')}", f"--{name}", 1) for w in own]
                )
            elif self.name == "sglang" and value is False:  # its switches have no --no- form
                own = []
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
