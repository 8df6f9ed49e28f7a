"""The serving engines that tracefit can start, and how each is made to give an exact number of tokens."""

from dataclasses import dataclass, field
from typing import Any, Literal

EngineName = Literal["vllm", "transformers", "llama.cpp"]
Api = Literal["completions", "chat"]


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


ENGINES: dict[str, Engine] = {
    "vllm": Engine(
        "vllm",
        ("vllm", "serve"),
        force={"ignore_eos": True},
        # With min_tokens, a request that is too long is refused where it would be shortened in silence.
        length_fields=("max_tokens", "min_tokens"),
        stream_options={"include_usage": True, "continuous_usage_stats": True},
    ),
    "transformers": Engine(
        "transformers",
        ("transformers", "serve"),
        force={"generation_config": '{"eos_token_id":-1}'},  # it refuses ignore_eos and min_tokens
        api="chat",
        takes_token_ids=False,
    ),
    "llama.cpp": Engine(
        "llama.cpp",
        ("llama-server",),
        force={"ignore_eos": True},
        model_flag=("--model",),
        connect_ahead=False,  # an idle connection holds one of its few threads
    ),
}
