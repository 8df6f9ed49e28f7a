"""The options and the first steps that `replay` and `check` share."""

import os
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter
from pydantic import Field

from tracefit.analysis.metrics.slo import Slo, SloOptions
from tracefit.replay.servers.engines import ENGINES, Api, EngineName
from tracefit.replay.workload.options import ClientOptions, Selection

if TYPE_CHECKING:
    from tracefit.analysis.experiments.targets import Target
    from tracefit.analysis.store import Store
    from tracefit.replay.servers.config import Config
    from tracefit.replay.servers.endpoint import Endpoint
    from tracefit.replay.workload.workload import Workload


class ServerOptions(ClientOptions):
    url: str
    """The server's base URL, with or without /v1."""
    model: str | None = None
    """The model to ask for, if the server has several."""
    api_key_env: str | None = None
    """The environment variable that holds the API key. Default: VLLM_API_KEY, if it is set."""
    engine: EngineName = "vllm"
    """The serving engine, which decides how lengths are forced. One that names itself is recognized."""
    api: Api | None = None
    """The route to use. Chat needs the tokenizer extra. Default: chat for transformers, else completions."""
    tokenizer: str | None = None
    """A Hugging Face id or tokenizer.json for text prompts. Default: the model's."""
    gpu: str | None = None
    """The server's kind of GPU, for the record and for calibration."""
    header: tuple[str, ...] = ()
    """One more header, as NAME=VALUE. Repeat it for several."""
    header_env: tuple[str, ...] = ()
    """A secret header, as NAME=VARIABLE, where the environment variable holds its value."""
    metrics_url: tuple[str, ...] = ()
    """The /metrics of an engine behind the router. Give it once for each replica."""
    prompts: Path | None = None
    """A text or JSON Lines file to cut the prompts from, instead of random tokens. It is never stored."""

    def endpoint(self) -> "Endpoint":
        from tracefit.replay.backends.kinds.url import UrlSettings
        from tracefit.replay.servers.endpoint import checked_key

        def read(name: str) -> str:  # the name is not repeated, since it may be the key itself
            option = "--api-key-env" if name in (self.api_key_env, "VLLM_API_KEY") else "--header-env"
            return checked_key(os.environ.get(name), f"named by {option}")

        return UrlSettings(**self.model_dump(include=set(UrlSettings.model_fields))).endpoint(
            self.api_key_env, read
        )

    def config(self) -> "Config":
        from tracefit.replay.servers.config import Config

        engine = replace(ENGINES[self.engine], api=self.api or ENGINES[self.engine].api)
        return Config(
            model=self.model, engine=engine, tokenizer=self.tokenizer, gpu=self.gpu, prompts=self.prompts
        )

    def workload(self, store: "Store", trace: str, selection: Selection) -> "Workload":
        """The chosen requests. Of a log with several models, they are those for the server's."""
        from tracefit.analysis.experiments.targets import url_workload

        return url_workload(store, trace, selection, self.endpoint(), self.config())

    def target(self, store: "Store") -> AbstractContextManager["Target"]:
        """Wait until the server is free of our other runs, and check it, with one small request."""
        from tracefit.analysis.experiments.targets import url_target

        return url_target(store, self.endpoint(), self.config(), self)


class Judging(SloOptions):
    price: float | None = Field(None, gt=0, le=1e6)
    """$ an hour for the whole server."""

    @property
    def slo(self) -> Slo | None:
        return self.read_slo()


ServerParameters = Annotated[ServerOptions, Parameter(name="*", group="The server")]
JudgingParameters = Annotated[Judging, Parameter(name="*", group="Price and SLO")]
UNJUDGED = Judging()
