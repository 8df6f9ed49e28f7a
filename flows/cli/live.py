"""The options and the first steps that `replay` and `check` share."""

import os
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter
from pydantic import Field

from tracefit.analysis.slo import Slo
from tracefit.replay.servers.engines import ENGINES, Api, EngineName
from tracefit.replay.workload.options import ClientOptions, Options

if TYPE_CHECKING:
    from tracefit.analysis.experiments.targets import LiveTarget
    from tracefit.analysis.store import Store


class ServerOptions(ClientOptions):
    url: str
    """The server's base URL, with or without /v1."""
    model: str | None = None
    """The model to ask for, if the server has several."""
    api_key_env: str | None = None
    """The environment variable that holds the API key. Default: VLLM_API_KEY, if it is set."""
    engine: EngineName = "vllm"
    """The serving engine, which decides how lengths are forced."""
    api: Api | None = None
    """The route to use. Chat needs the tokenizer extra. Default: chat for transformers, else completions."""
    tokenizer: str | None = None
    """A Hugging Face id or tokenizer.json for text prompts. Default: the model's."""
    gpu: str | None = None
    """The server's kind of GPU, for the record and for calibration."""

    def target(self, store: "Store") -> AbstractContextManager["LiveTarget"]:
        """Wait until the server is free of our other runs, and check it, with no load."""
        from tracefit.analysis.experiments.targets import url_target
        from tracefit.replay.servers.config import Config
        from tracefit.replay.servers.endpoint import checked_key

        name = self.api_key_env or "VLLM_API_KEY"
        key = (
            checked_key(os.environ.get(name), "named by --api-key-env")
            if self.api_key_env or os.environ.get(name)
            else None
        )
        engine = replace(ENGINES[self.engine], api=self.api or ENGINES[self.engine].api)
        config = Config(model=self.model, engine=engine, tokenizer=self.tokenizer, gpu=self.gpu)
        return url_target(store, self.url, key, config, self)


class Judging(Options):
    price: float | None = Field(None, gt=0)
    """$ an hour for the whole server."""
    ttft_ms: float | None = Field(None, gt=0)
    """The SLO's limit on the time to the first token."""
    tpot_ms: float | None = Field(None, gt=0)
    """The SLO's limit on the mean time between a reply's tokens."""

    @property
    def slo(self) -> Slo | None:
        return Slo(ttft_ms=self.ttft_ms, tpot_ms=self.tpot_ms) if self.ttft_ms or self.tpot_ms else None


ServerParameters = Annotated[ServerOptions, Parameter(name="*", group="The server")]
JudgingParameters = Annotated[Judging, Parameter(name="*", group="Price and SLO")]
UNJUDGED = Judging()
