"""A live server: it is checked against its config, and then replays workloads through the timed client."""

import json
import logging
import re
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from itertools import accumulate
from pathlib import Path

import msgspec
import polars as pl

from tracefit.replay.client.messages import HEADERS_VARIABLE, Corpus, Settings
from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.core.progress import tracking
from tracefit.replay.core.text import MIB, read_text
from tracefit.replay.deployment.flags import ParallelConfig
from tracefit.replay.deployment.harmless import harmless_model
from tracefit.replay.deployment.verify import effective_config, mismatches, stated_kv_tokens, unverified
from tracefit.replay.runs import diagnostics
from tracefit.replay.runs.journal import JOURNAL, JournalReader, check_processes, write_schedule
from tracefit.replay.runs.run import OK, REQUEST_SCHEMA, Run, RunInfo, Tables, conform
from tracefit.replay.runs.server_metrics import GPU_COMMAND, METRIC_NAMES
from tracefit.replay.servers.config import Config, Engine
from tracefit.replay.servers.endpoint import Endpoint, Process
from tracefit.replay.servers.probe import (
    TRIAL_PROMPT_TOKENS,
    is_healthy,
    negotiate,
    read_facts,
    send_trial,
    settings_for,
)
from tracefit.replay.servers.process import guarded, poll
from tracefit.replay.traces.tokenizer import load_tokenizer
from tracefit.replay.workload.options import ClientOptions, Load
from tracefit.replay.workload.workload import Workload

_USED_CHARACTERS, _FEWEST_TOKENS = 4_000_000, 64
_TEXT_KEYS = ("prompt", "text", "content", "value", "input", "instruction", "question")
_WORDS = 256  # the client picks one with each random byte

log = logging.getLogger(__name__)

_SPECULATIVE = ("speculative_config", "spec_method", "spec_model", "speculative_algorithm")
_LOADING_S = 600  # transformers loads the model at its first request
WARM_UP_OUTPUT_TOKENS = 16
_FOLLOW_EVERY_S = 0.5
_PROGRESS_EVERY_S = 5
_PRIMING_CONCURRENCY = 8
_DYING_S = 20
# Other traffic below this share of ours, plus a probe or two, moves no figure that people compare.
_OTHERS_SHARE, _PROBE_OUTPUT_TOKENS, _PROBE_PROMPT_TOKENS = 0.05, 50, 500


@cache
def one_token_words(tokenizer_name: str) -> list[str]:
    """Words, each with its leading space, of which any n make exactly n tokens."""
    tokenizer = load_tokenizer(tokenizer_name)
    words: list[str] = []
    for token, _ in sorted(tokenizer.get_vocab().items(), key=lambda item: item[1]):
        if match := re.fullmatch(r"[Ġ▁ ]([a-z]{3,10})", token):
            # A chat template may strip the first space, so the bare word must be one token as well.
            texts = (f"{match[1]} {match[1]}", f"a {match[1]}")
            if all(len(tokenizer.encode(text, add_special_tokens=False)) == 2 for text in texts):
                words.append(f" {match[1]}")
        if len(words) == _WORDS:
            return words
    raise InputError(
        f"{tokenizer_name} has fewer than {_WORDS} one-token words. Name another with `tokenizer`."
    )


@lru_cache(2)
def corpus_of(path: Path, tokenizer_name: str, *, as_text: bool) -> Corpus:
    """Token ids; or words, since tokenizers split at spaces and so a word has its own count anywhere."""
    text = read_text(path, 64 * MIB, "a text or JSON Lines file for --prompts; a few MB are enough")
    text = "\n\n".join(_prose(text, path.suffix.lower()))[:_USED_CHARACTERS]
    tokenizer = load_tokenizer(tokenizer_name)
    if as_text:
        words = text.split()
        distinct = list(set(words))
        encoded = tokenizer.encode_batch_fast([f"a {word}" for word in distinct], add_special_tokens=False)
        sizes = {word: len(each) - 1 for word, each in zip(distinct, encoded, strict=True)}
        words = [word for word in words if sizes[word] > 0]
        corpus = Corpus(
            [json.dumps(f" {w}")[1:-1] for w in words], [0, *accumulate(map(sizes.__getitem__, words))]
        )
    else:
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        corpus = Corpus([f",{each}" for each in ids], list(range(len(ids) + 1)))
    if corpus.starts[-1] < _FEWEST_TOKENS:
        raise InputError(f"{path} has under {_FEWEST_TOKENS} tokens of text. Give --prompts a longer file.")
    return corpus


def _prose(text: str, suffix: str) -> list[str]:
    """A file's text, or in JSON that of its prompts and messages."""
    records = text.splitlines() if suffix in (".jsonl", ".ndjson") else [text] if suffix == ".json" else None
    return [text] if records is None else [piece for record in records for piece in _texts(record)]


def _texts(record: str) -> list[str]:
    found: list[str] = []

    def collect(fields: dict[str, object]) -> None:
        found.extend(text for key in _TEXT_KEYS if isinstance(text := fields.get(key), str))

    try:
        value = json.loads(record, object_hook=collect)
    except (ValueError, RecursionError):
        return [record]
    return found or [
        each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)
    ]


class CheckedServer:
    """What to send to a running server, and what to record of it. A wrong config is refused."""

    def __init__(self, endpoint: Endpoint, config: Config, options: ClientOptions) -> None:
        self.facts = read_facts(endpoint, config)
        if options.cache == "disabled":  # only now is it known which engine answers
            found = replace(config, engine=self.facts.engine).without_prefix_cache()
            self.facts, config = replace(self.facts, engine=found.engine), replace(config, flags=found.flags)
        self._endpoint, self._config, self._options = endpoint, config, options
        wrong = [
            each for replica in self.facts.replicas for each in mismatches(config.flags, replica.settings)
        ]
        if wrong:
            raise RunError(
                f"The server is not running {config.name or 'the config that was asked for'}: "
                f"{'; '.join(dict.fromkeys(wrong))}. Nothing was measured on it. Restart it with these flags."
            )
        limits = (replica.settings.get("max_model_len") for replica in self.facts.replicas)
        self.max_model_len: int | None = min(filter(None, limits), default=None)
        stated = {**config.flags, **self.facts.settings}
        self.speculates = any(stated.get(name) for name in _SPECULATIVE)
        self._by_priority = stated.get("scheduling_policy") == "priority"
        self.warnings: list[str] = []  # for every run on it

    @cached_property
    def settings(self) -> Settings:
        """The client's settings for this server. The first use sends the trial request."""
        return self._client_settings(self._negotiated())

    def _negotiated(self) -> Engine:
        engine = self.facts.engine
        if engine.name != self._config.engine.name and self._config.engine.api == "chat":
            engine = replace(engine, api="chat")
        if self._endpoint.ours and not self.speculates:
            return engine
        timeout_s = self._options.stall_timeout_s if engine.takes_token_ids else _LOADING_S
        taken, answer = negotiate(self._endpoint, engine, self.facts.model, timeout_s)
        if not answer.served:
            self.warnings.append(diagnostics.TRIAL_FAILED(answer=str(answer)))
        elif engine.takes_token_ids and not taken.takes_token_ids:
            self.warnings.append(diagnostics.TEXT_PROMPTS(route=taken.api))
        return taken

    def _client_settings(self, engine: Engine) -> Settings:
        endpoint, prompts = self._endpoint, self._config.prompts
        as_text = engine.api == "chat" or not engine.takes_token_ids
        words = self._words() if as_text or prompts else []
        return msgspec.structs.replace(
            settings_for(endpoint, engine, self.facts.model),
            words=words if as_text else None,
            corpus=corpus_of(prompts, self._tokenizer, as_text=as_text) if prompts else None,
            template_tokens=self._added_tokens(engine, words) if as_text else 0,
            sends_priority=self._by_priority,
            processes=self._options.processes,
            stall_timeout_s=self._options.stall_timeout_s,
            metrics_urls=[replica.metrics_url for replica in self.facts.replicas if replica.metrics_url],
            metric_names=METRIC_NAMES,
            gpu_command=[*GPU_COMMAND, *self._gpus_in_use()] if endpoint.gpu else [],
        )

    @property
    def _tokenizer(self) -> str:
        return self._config.tokenizer or self.facts.weights

    def _words(self) -> list[str]:
        try:
            return one_token_words(self._tokenizer)
        except InputError as error:
            raise InputError(
                f"Prompts must be cut from text here, which needs the model's tokenizer. {error} Name it "
                "with --tokenizer, or tokenizer under [server]."
            ) from None

    def _added_tokens(self, engine: Engine, words: list[str]) -> int:
        """What the server adds to every text, found by sending one."""
        text = "".join(words[:TRIAL_PROMPT_TOKENS])
        answer = send_trial(self._endpoint, engine, self.facts.model, text, _LOADING_S)
        if answer.prompt_tokens is None or answer.prompt_tokens < TRIAL_PROMPT_TOKENS:
            raise RunError(
                f"The server did not count the tokens of a trial prompt ({answer}), so prompts cannot be "
                "exact. Check the engine, api and tokenizer settings, and that a gateway passes usage on."
            )
        return answer.prompt_tokens - TRIAL_PROMPT_TOKENS

    def _parallel(self) -> ParallelConfig | None:
        """The parallel sizes, if the server reports them."""
        stated = self.facts.settings
        return ParallelConfig.of(stated) if stated.get("tensor_parallel_size") else None

    def _gpus_in_use(self) -> list[str]:
        """The option that keeps a machine's other GPUs out of the samples."""
        every, visible = (self._endpoint.gpu_uuid or "").split(","), self._endpoint.visible_gpus
        parallel = self._parallel()
        used = (visible.split(",") if visible else every)[: parallel.gpus if parallel else None]
        return [f"--id={','.join(used)}"] if len(used) < len(every) else []

    def info(self) -> RunInfo:
        """What a run on this server records of it."""
        metrics_urls = self.settings.metrics_urls  # first, since the trial may add a warning
        facts, config, endpoint, parallel = self.facts, self._config, self._endpoint, self._parallel()
        first, *others = (effective_config(config.flags, replica.settings) for replica in facts.replicas)
        info = RunInfo(
            source="emulated" if facts.emulated else "measured",
            model=harmless_model(facts.weights),
            model_revision=first.get("revision"),
            gpu=config.gpu or facts.replicas[0].emulated_gpu or endpoint.gpu,
            gpu_count=config.gpu_count or (parallel.gpus * len(facts.replicas) if parallel else None),
            gpu_uuid=endpoint.gpu_uuid,
            replicas=len(facts.replicas),
            endpoint=endpoint.name,
            engine=facts.engine.name,
            engine_version=facts.replicas[0].version,
            requested_config=dict(config.line.flags),
            effective_config=first,
            unverified=[] if facts.emulated and endpoint.ours else unverified(config.flags, facts.settings),
            kv_tokens=stated_kv_tokens(facts.settings),
            max_model_len=self.max_model_len,
            warnings=list(self.warnings),
            prompts="corpus" if config.prompts else "random",
        )
        differing = {name for other in others for name in first if other.get(name) != first[name]}
        if differing := differing - {"num_gpu_blocks"}:  # it is measured at each start
            info.warnings.append(diagnostics.REPLICAS_DIFFER(settings=", ".join(sorted(differing))))
        if info.unverified:
            info.warnings.append(diagnostics.FLAGS_UNVERIFIED(flags=", ".join(info.unverified)))
        if not metrics_urls:
            info.warnings.append(diagnostics.ENGINES_HIDDEN() if facts.hidden else diagnostics.NO_METRICS())
        return info


class LiveServer:
    """A server that has been checked against a config, and that runs workloads."""

    def __init__(self, endpoint: Endpoint, config: Config, options: ClientOptions) -> None:
        self.endpoint, self.options = endpoint, options
        self.machine, self.cache = endpoint.machine, options.cache
        self.price_per_hour = endpoint.price_per_hour or config.price_per_hour
        self.checked = CheckedServer(endpoint, config, options)

    def prepare(self, workload: Workload, load: Load) -> Workload:
        """The requests that this server will get; or an error, before any load."""
        check_processes(load, self.options.processes)
        workload = workload.prepare(load, self.checked.max_model_len)
        added = self.checked.settings.template_tokens
        if short := workload.requests.filter(pl.col("prompt_tokens") <= added).height:
            raise InputError(
                f"{short:,} prompts are no longer than the {added} tokens that the server adds to "
                "every text. Choose requests with longer prompts, or the completions API."
            )
        return workload

    def warm_up(self, workload: Workload, load: Load, count: int) -> None:
        """Send `count` unmeasured requests of a typical size, whose prompts no measured one shares."""
        if count:
            typical = workload.requests.sort("prompt_tokens")[workload.requests.height // 2]
            rows = typical[[0] * count].with_columns(
                request_id=-1 - pl.int_range(count),
                output_tokens=pl.col("output_tokens").clip(1, WARM_UP_OUTPUT_TOKENS),
                hash_ids=pl.lit(None, pl.List(pl.Int64)),
            )
            self._unmeasured(
                "Warm-up", replace(workload, requests=rows), load.concurrency or count, secrets.token_hex(8)
            )

    def run(self, workload: Workload, load: Load, folder: Path) -> Run:
        """A run of a prepared workload. It starts when its batches are read, and keeps its journal in
        `folder`.
        """
        salt, info = secrets.token_hex(8), self.checked.info()
        info.warnings += workload.priority_warnings(self.checked.settings.sends_priority)
        corpus, longest = self.checked.settings.corpus, max(workload.requests["prompt_tokens"])
        if corpus and corpus.starts[-1] < longest:
            info.warnings.append(diagnostics.SHORT_CORPUS(tokens=corpus.starts[-1], longest=longest))
        if self.options.cache == "warm":
            prompts = replace(
                workload, requests=workload.requests.with_columns(output_tokens=pl.lit(1, pl.Int32))
            )
            self._unmeasured("Priming", prompts, _PRIMING_CONCURRENCY, salt)
        return Run(info, workload, load, self._batches(workload, load, folder, salt, info))

    def _unmeasured(self, purpose: str, workload: Workload, concurrency: int, salt: str) -> None:
        workload = replace(workload, requests=workload.requests.with_columns(lead_in=False))
        notes = RunInfo("measured")
        with tempfile.TemporaryDirectory() as folder:
            batches = self._batches(workload, Load(concurrency=concurrency), Path(folder), salt, notes)
            statuses = Tables.concat(batches).requests["status"]
        # A wrong length shows that the server works; the measured requests will put it on record.
        if not statuses.is_in([OK, "short_output", "long_output"]).any():
            raise RunError(
                f"{purpose} failed ({statuses[0]}), so nothing was measured. {' '.join(notes.warnings)}"
            )

    def _batches(
        self, workload: Workload, load: Load, folder: Path, salt: str, info: RunInfo
    ) -> Iterator[Tables]:
        self.checked.settings.salt = salt
        reader, ended = JournalReader(folder / JOURNAL), []
        progress, status = _Progress(workload.measured.height), None
        run_client = self.endpoint.run_client or _run_client_here
        env = {HEADERS_VARIABLE: json.dumps(dict(self.endpoint.headers))}
        # The schedule may hold the user's text, so it stays out of `folder`, which is in the store.
        with tempfile.TemporaryDirectory(prefix="tracefit-") as private:
            write_schedule(schedule := Path(private, "schedule"), workload, load, self.checked.settings)
            with (
                run_client(schedule, folder / JOURNAL, env) as client,
                tracking("Replaying", progress.planned) as task,
            ):
                while status is None:
                    status = client.wait(_FOLLOW_EVERY_S)
                    for batch in reader.batches():
                        ended.append(batch.requests.select("request_id", came="output_tokens"))
                        progress.add(batch.requests)
                        task.done = progress.done
                        yield batch
                    progress.show()
                    self.endpoint.check()
                output = client.output() if status else ""
        info.clock = reader.clock
        if not reader.endings:
            raise RunError(f"The load generator stopped before the end. {output[-1500:] or 'It was killed.'}")
        sent = pl.concat(ended)
        unsent = workload.measured.join(sent, on="request_id", how="anti", maintain_order="left")
        if unsent.height and not any(ending.gave_up for ending in reader.endings):
            raise RunError(f"The load generator lost {unsent.height:,} requests. {output[-1500:]}")
        yield Tables(
            conform(
                unsent.select(
                    "request_id",
                    "prompt_tokens",
                    status=pl.lit("not_sent"),
                    output_tokens=0,
                    arrival_us=None if load.concurrency else (pl.col("arrival_s") * 1e6 / load.speed).round(),
                ),
                REQUEST_SCHEMA,
            )
        )
        info.warnings += _diagnose(reader, progress)
        replicas = len(self.checked.settings.metrics_urls)
        info.warnings += _other_traffic(reader, workload.measured.join(sent, on="request_id"), replicas)
        speculates = reader.total("draft_tokens_total") or self.checked.speculates
        if speculates and not self.checked.settings.corpus and info.source == "measured":
            info.warnings.append(diagnostics.SPECULATION_ON_RANDOM_TOKENS())
        if progress.failed and not is_healthy(self.endpoint):
            self._report_death()

    def _report_death(self) -> None:
        """A dying server fails its requests first, and exits a little later, with the cause in its log."""
        if self.endpoint.ours:
            poll(self.endpoint.check, _DYING_S)
        raise RunError(
            f"The server ({self.endpoint.name}) went down during the run. See its log, and run again."
        )


def _run_client_here(
    schedule: Path, journal: Path, env: Mapping[str, str]
) -> AbstractContextManager[Process]:
    return guarded([sys.executable, "-P", "-m", "tracefit.replay.client", str(schedule), str(journal)], env)


def _diagnose(reader: JournalReader, progress: "_Progress") -> Iterator[str]:
    for status, detail in reader.first_errors.items():
        yield diagnostics.FIRST_FAILURE(status=status, detail=detail)
    if any(ending.gave_up for ending in reader.endings):
        yield diagnostics.GAVE_UP()
    if any(ending.clock_steps for ending in reader.endings):
        yield diagnostics.CLOCK_STEPPED()
    if reader.uncounted:
        yield diagnostics.NO_USAGE(replies=reader.uncounted)
    if reader.buffered > (progress.done - progress.failed) / 2:
        yield diagnostics.STREAM_BUFFERED(replies=reader.buffered)
    if reader.restarted:
        yield diagnostics.COUNTERS_FELL()


def _other_traffic(reader: JournalReader, sent: pl.DataFrame, replicas: int) -> Iterator[str]:
    """The server's counters, against the most that our requests can have added to them.

    A request that failed here may have run to its end there, so each counts in full.
    """
    if reader.restarted:  # the counters are those of several servers in turn
        return
    prompt, output = sent.select(
        pl.col("prompt_tokens").cast(pl.Int64).sum(),
        pl.max_horizontal("output_tokens", "came").cast(pl.Int64).sum(),
    ).row(0)
    prompt += sum(ending.lead_in_prompt_tokens for ending in reader.endings)
    output += sum(ending.lead_in_output_tokens for ending in reader.endings)
    # A prefill replica counts each prompt too, and one output token for it.
    twice = replicas > 1
    generated, prompted = reader.total("generated_total"), reader.total("prompted_total")
    if generated > (1 + _OTHERS_SHARE) * output + _PROBE_OUTPUT_TOKENS + (sent.height if twice else 0):
        yield diagnostics.OTHER_TRAFFIC(counted=f"generated {generated:,.0f} tokens", ours=output)
    elif prompted > (1 + _OTHERS_SHARE) * prompt + _PROBE_PROMPT_TOKENS + (prompt if twice else 0):
        yield diagnostics.OTHER_TRAFFIC(counted=f"took {prompted:,.0f} prompt tokens", ours=prompt)


class _Progress:
    def __init__(self, planned: int) -> None:
        self.planned, self.done, self.failed = planned, 0, 0
        self._started = self._shown = time.monotonic()

    def add(self, requests: pl.DataFrame) -> None:
        self.done += requests.height
        self.failed += int((requests["status"] != OK).sum())

    def show(self) -> None:
        now = time.monotonic()
        # The longer the run, the fewer the lines: a night's log stays readable.
        if now - self._shown >= max(_PROGRESS_EVERY_S, (now - self._started) / 20):
            self._shown = now
            log.info(
                f"  {self.done:,} of {self.planned:,} requests, {self.failed:,} failed, "
                f"{now - self._started:.0f} s"
            )
