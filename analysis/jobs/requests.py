"""The options of each job. The command line, its help and the Python API are all made from these models.

A plan's are in planning/question.py. Nothing here may import a heavy library, since `--help` reads it.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, field_validator

from tracefit.analysis.jobs.job import Request
from tracefit.analysis.metrics.slo import Slo, SloOptions
from tracefit.replay.core.options import Options
from tracefit.replay.deployment.flags import normal_flags
from tracefit.replay.deployment.serve_line import read_line
from tracefit.replay.servers.config import Api, EngineName
from tracefit.replay.workload.options import MAX_SEED, ClientOptions, Load, Selection

if TYPE_CHECKING:
    from tracefit.replay.simulator.fleet import Fleet

HEADROOM = 0.1  # the share of further traffic that a sized fleet carries, unless the user chooses another


class ServerDescription(Options):
    """The model and the GPU"""

    model: str | None = None
    """A built-in name such as llama-3.1-8b, a Hugging Face id, or a config.json."""
    serve: str | None = None
    """Your own "vllm serve MODEL ..." line, for the model and the flags. A flag beside it overrides it."""
    gpu: str | None = None
    """A built-in name such as H100-SXM, or an entry of the GPU file."""
    gpu_file: Path | None = None
    """A TOML file with your own GPUs and prices."""
    calibration: Path | None = None
    """A file from `tracefit calibrate`."""
    flags: dict[str, Any] = {}
    """vLLM's flags and the fleet's options, named as in an experiment file."""

    _one_spelling = field_validator("flags")(normal_flags)

    @property
    def is_given(self) -> bool:
        return any(value for _, value in self)

    def fleet(
        self,
        model: str | None = None,
        gpu: str | None = None,
        recorded: Mapping[str, Any] | None = None,
        *,
        check: bool = True,
    ) -> "Fleet":
        """What is described. The arguments are what a stored run records, which the description overrides."""
        from tracefit.replay.simulator.fleet import Deployment

        line = read_line(self.serve or "")
        return Deployment.from_flags(
            self.model or (None if line.model else model),
            self.gpu or gpu,
            {**(recorded or {}), **line.flags, **self.flags},
            calibration=self.calibration,
            gpu_file=self.gpu_file,
            check=check,
            serve=line,
        )


class LiveServerOptions(ClientOptions):
    """The server"""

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


class PriceAndSlo(SloOptions):
    """Price and SLO"""

    price: float | None = Field(None, gt=0, le=1e6)
    """$ an hour for the whole server."""

    @property
    def slo(self) -> Slo | None:
        return self.read_slo()


class FitRequest(Request):
    trace: str
    """A stored trace or a log file."""
    out: Path | None = None
    """Also write the profile to this file. It holds no name, id, date or logged row, so it can be shared."""
    since: str | None = None
    """Fit only requests from this time on: a date and time, or an age such as 1d."""
    until: str | None = None
    """Fit only requests before this time."""
    log_model: str | None = None
    """Fit only the requests that the log has under this model's name, or under several: a,b or '*'."""
    tables_only: bool = False
    """Keep only tables of lengths, and no sample of sessions. Copies then lose the prefix tree."""
    server: ServerDescription = ServerDescription()


class SynthRequest(Request):
    SUBJECT = "profiles"

    profiles: tuple[str, ...] = ()
    """Profile files or fitted traces. To mix them, give each a weight: chat.json:3 agents.json:1."""
    name: str
    """The new trace's name."""
    requests: int | None = None
    """How many requests to make. Any two of requests, duration and rate fix the third."""
    duration: str | None = None
    """How long the trace lasts, such as 2h. Default: as long as the profile."""
    rate: float | None = None
    """Mean requests a second. Default: the profile's. A shape with no rate has no times."""
    growth: float = 1.0
    """Multiply the rate by this."""
    shape: str | None = None
    """In place of a profile: PROMPT/OUTPUT tokens, or chat, reasoning or summarization. Commas mix them."""
    spread: float = 0.0
    """A shape's lengths are uniform within this share of it, such as 0.2."""
    arrivals: str | None = None
    """A shape's arrivals: poisson (the default), constant, or gamma:CV such as gamma:2."""
    seed: int = Field(0, ge=0, le=MAX_SEED)
    """Seed for every draw."""
    replace: bool = False
    """Make this the next version of a trace that exists."""


class SimulateRequest(Request):
    trace: str
    """A stored trace or a log file."""
    acceptance_from: str | None = None
    """A stored run with speculative decoding, whose acceptance rate is taken."""
    server: ServerDescription = ServerDescription()
    judging: PriceAndSlo = PriceAndSlo()
    selection: Selection = Selection()
    load: Load = Load()


class KvRequest(Request):
    trace: str | None = None
    """A stored trace or a log file, whose demand on the cache is simulated."""
    shape: str | None = None
    """Prompt and output tokens of one request, such as 8000/1000."""
    server: ServerDescription = ServerDescription()
    selection: Selection = Selection()
    load: Load = Load()


class RemedyOptions(Options):
    """The changes to try"""

    offload_gib: float | None = Field(None, gt=0, le=2048)
    """The host memory, for each GPU, with which CPU offload is tried. Default: the GPU's host_memory_gib."""
    lower_precision: bool = False
    """Also try an fp8 KV cache. Its effect on answers is not tested."""
    headroom: float = Field(HEADROOM, ge=0, le=10)
    """A sized fleet also meets the SLO when the traffic comes this share faster."""


class SavingOptions(SloOptions, RemedyOptions):
    """The SLO, for savings"""

    too_long: Literal["refuse", "skip", "clip"] = "refuse"
    """What to do with requests that exceed max_model_len."""


class CacheRequest(Request):
    trace: str
    """A stored trace or a log file."""
    cache_tokens: tuple[Annotated[int, Field(ge=0, le=10**15)], ...] = ()
    """Show the hit rate at this size. Repeat it for several. Default: the whole curve."""
    reuse_from: Literal["hashes", "sessions", "cached_tokens"] | None = None
    """What tells which prompts repeat. Default: hashes, else cached tokens, else sessions."""
    server: ServerDescription = ServerDescription()
    saving: SavingOptions = SavingOptions()
    selection: Selection = Selection()


class ExplainRequest(Request):
    SUBJECT = "subject"

    subject: str
    """A run's id; or a stored trace or a log file, with the deployment that served it and an SLO."""
    at: str | None = None
    """Only the incident at this time: 14:00 or 2026-03-02T14:00 (UTC unless it has a zone), or 25m from the
    start."""
    out: Path | None = None
    """Also write the incidents as an offline page, or as Markdown if the name ends in .md."""
    judging: PriceAndSlo = PriceAndSlo()
    server: ServerDescription = ServerDescription()
    trying: RemedyOptions = RemedyOptions()
    selection: Selection = Selection()


class CalibrateRequest(Request):
    SUBJECT = "sources"

    sources: tuple[str, ...] = ()
    """Run ids, experiments, logs or stored traces that have latencies, or folders of per-request records."""
    out: Path
    """The calibration file to write, for --calibration of simulate, emulate, kv and plan."""
    points: Path | None = None
    """A CSV file of summary points."""
    server: ServerDescription = ServerDescription()
    selection: Selection = Selection()

    @field_validator("sources", mode="before")
    @classmethod
    def _one_or_several(cls, sources: object) -> object:
        return [sources] if isinstance(sources, str) else sources


class LiveRequest(Request):
    trace: str
    """A stored trace or a log file."""
    server: LiveServerOptions
    judging: PriceAndSlo = PriceAndSlo()
    selection: Selection = Selection()
    load: Load = Load()


class ReplayRequest(LiveRequest):
    warmup: int = Field(0, ge=0, le=10_000)
    """Unmeasured requests to send first."""


class CheckRequest(LiveRequest):
    share: bool = False
    """Print a summary that names no URL, host, trace, tenant or key."""
    reset: bool = False
    """Start a new history at this run, after a change that was meant."""


class RunRequest(Request):
    SUBJECT = "file"

    file: Path
    """The experiment file, in TOML."""
    resume: bool = False
    """Keep the finished positions of this experiment's latest execution, and run the rest."""
    dry_run: bool = False
    """Print the order, the expected time and spend, and what the rounds can detect, and check all that can be
    known for free. Nothing is started or rented."""


class ReapRequest(Request):
    provider: str = "runpod"
    """Where the machines are rented. Those of a provision command are always reaped too."""
    provider_key: str | None = None
    """The name of the account's key: an environment variable, or prefect:BLOCK. Default: RUNPOD_API_KEY."""
    owner: str | None = None
    """Whose machines. Default: $TRACEFIT_OWNER, else your user name."""
    dry_run: bool = False
    """Only list them."""
    forget: str | None = None
    """End this lease without deleting anything, once you have made sure that its machine is gone."""


class CompareRequest(Request):
    SUBJECT = "subjects"

    subjects: tuple[str, ...] = Field(min_length=1, max_length=2)
    """An experiment's name; two run ids, the baseline first; or a CSV file with the columns config and
    output_tok_s, a row for each position, in order."""
    price: float | None = Field(None, gt=0, le=1e6)
    """$ an hour for the whole server, in place of the stored price."""
    execution: int | None = None
    """Which execution of the experiment. Default: the latest."""

    @field_validator("subjects", mode="before")
    @classmethod
    def _one_or_several(cls, subjects: object) -> object:
        return [subjects] if isinstance(subjects, str) else subjects


class ReportRequest(Request):
    SUBJECT = "name"

    name: str | None = None
    """An experiment, a plan, a run or a trace. Default: the newest experiment or plan."""
    out: Path | None = None
    """The file to write; one that ends in .md gets the summary. Default: under reports/ in the store."""
    markdown: bool = False
    """Print the summary as Markdown, for a pull request or a chat. No file is written without --out."""
    kind: Literal["experiment", "plan", "run", "trace"] | None = None
    """Which is meant, where several have the name."""
    execution: int | None = None
    """Which execution of an experiment. Default: the latest."""


class ManifestsRequest(Request):
    SUBJECT = "plan"

    plan: str | None = None
    """The id of a plan, of one model or of a cluster. Default: the newest."""
    out: Path
    """The folder to write. Files that an earlier run wrote there are replaced or removed."""
    namespace: str = Field("default", pattern=r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$")
    """The Kubernetes namespace of every object."""
    prometheus_url: str = Field("http://prometheus-operated.monitoring:9090", pattern=r"^https?://[^@?\s]+$")
    """Where the autoscaler reads vLLM's metrics. It takes no credentials."""
    gpu_file: Path | None = None
    """The GPU file of the plan, for GPUs of your own and for their node_label."""


class ExportRequest(Request):
    trace: str | None = None
    """Write this trace as Mooncake JSON Lines, and not the store."""
    out: str
    """A .duckdb file, which may be s3://BUCKET/KEY; a folder for Parquet or CSV; a .jsonl for a trace."""
    format: Literal["duckdb", "parquet", "csv", "mooncake"] | None = None
    """Default: duckdb for the store, and mooncake for a trace."""
    no_tokens: bool = False
    """Leave out the `tokens` view, which is nearly all of the size."""

    @field_validator("out", mode="before")
    @classmethod
    def _a_path_or_a_url(cls, out: object) -> object:
        return str(out) if isinstance(out, Path) else out


class SyncRequest(Request):
    SUBJECT = "url"

    url: str | None = None
    """s3://, gs:// or az://BUCKET/PREFIX, or a shared folder. Default: the last one."""
    pull: bool = False
    """Only fetch. It needs no right to write there."""
