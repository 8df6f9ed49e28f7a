"""Replays a workload on a live server, through the timed client."""

import logging
import secrets
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from tracefit.replay.client.messages import Settings
from tracefit.replay.errors import InputError, RunError
from tracefit.replay.journal_reader import JOURNAL, JournalReader
from tracefit.replay.run import OK, REQUEST_SCHEMA, Run, RunInfo, Tables, conform
from tracefit.replay.schedule import check_processes, write_schedule
from tracefit.replay.server_metrics import GPU_COMMAND, METRIC_NAMES
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import Endpoint
from tracefit.replay.servers.probe import is_healthy, read_facts
from tracefit.replay.servers.text_prompts import one_token_words, template_tokens
from tracefit.replay.servers.verify import effective_config, mismatches, unverified
from tracefit.replay.workload.options import ClientOptions, Load
from tracefit.replay.workload.workload import Workload

log = logging.getLogger(__name__)

WARM_UP_OUTPUT_TOKENS = 16
OTHER_TRAFFIC = "The server had other traffic"
_FOLLOW_EVERY_S = 0.5
_PROGRESS_EVERY_S = 5
_PRIMING_CONCURRENCY = 8
_DYING_S = 20


class LiveServer:
    """A server that has been checked against a config, and on which runs can be made."""

    def __init__(self, endpoint: Endpoint, config: Config, options: ClientOptions) -> None:
        self.endpoint, self.config, self.options = endpoint, config, options
        self.facts = read_facts(endpoint, config)
        if wrong := mismatches(config.flags, self.facts.settings):
            raise RunError(
                f"The server is not running {config.name or 'the config that was asked for'}: "
                f"{'; '.join(wrong)}. "
                "Nothing was measured on it. Restart it with these flags."
            )
        self.max_model_len: int | None = self.facts.settings.get("max_model_len")
        self.warnings: list[str] = []  # for every run on it
        self._settings = self._client_settings()

    def _client_settings(self) -> Settings:
        engine, endpoint, facts = self.config.engine, self.endpoint, self.facts
        base = endpoint.url
        route = "/v1/chat/completions" if engine.api == "chat" else "/v1/completions"
        words = None
        if engine.api == "chat" or not engine.takes_token_ids:
            words = one_token_words(self.config.tokenizer or facts.weights)
        body = {
            "model": facts.model,
            "temperature": 0,
            "stream": True,
            "stream_options": engine.stream_options,
        }
        return Settings(
            url=base + route,
            body=body | engine.force,
            length_fields=list(engine.length_fields),
            chat=engine.api == "chat",
            words=words,
            template_tokens=template_tokens(endpoint, route, facts.model, words) if words else 0,
            processes=self.options.processes,
            stall_timeout_s=self.options.stall_timeout_s,
            connect_ahead=engine.connect_ahead,
            metrics_url=f"{base}/metrics" if facts.has_metrics else None,
            metric_names=METRIC_NAMES,
            gpu_command=[*GPU_COMMAND, *self._gpus_in_use()] if endpoint.samples_gpus else [],
        )

    def _ranks(self) -> int | None:
        """How many GPUs the server says that it uses."""
        ranks = [self.facts.settings.get(f"{kind}_parallel_size") for kind in ("tensor", "pipeline", "data")]
        return int(np.prod([rank or 1 for rank in ranks])) if ranks[0] else None

    def _gpus_in_use(self) -> list[str]:
        """The option that keeps a machine's other GPUs out of the samples."""
        every = (self.endpoint.gpu_uuid or "").split(",")
        visible = self.config.env.get("CUDA_VISIBLE_DEVICES")
        used = (visible.split(",") if visible else every)[: self._ranks()]
        return [f"--id={','.join(used)}"] if len(used) < len(every) else []

    def info(self) -> RunInfo:
        """What a run on this server records of it."""
        facts, config, endpoint = self.facts, self.config, self.endpoint
        effective = effective_config(config.flags, facts.settings)
        blocks, block_size = effective.get("num_gpu_blocks"), effective.get("block_size")
        info = RunInfo(
            source="emulated" if facts.emulated else "measured",
            model=facts.weights,
            model_revision=effective.get("revision"),
            gpu=config.gpu or facts.emulated_gpu or endpoint.gpu,
            gpu_count=config.gpu_count or self._ranks() or endpoint.gpu_count,
            gpu_uuid=endpoint.gpu_uuid,
            endpoint=endpoint.name,
            engine=config.engine.name,
            engine_version=facts.version,
            requested_config=dict(config.flags),
            effective_config=effective,
            unverified=[]
            if facts.emulated and endpoint.name == "emulator"
            else unverified(config.flags, facts.settings),
            kv_tokens=(blocks - 1) * block_size if blocks and block_size else None,  # block 0 is never used
            max_model_len=self.max_model_len,
            warnings=list(self.warnings),
        )
        if info.unverified:
            info.warnings.append(
                f"The server does not report {', '.join(info.unverified)}, so this may be another config. "
                "vLLM reports most flags when started with VLLM_SERVER_DEV_MODE=1."
            )
        if not facts.has_metrics:
            info.warnings.append("The server has no vLLM /metrics, so KV use and preemptions are not known.")
        return info

    def prepare(self, workload: Workload, load: Load) -> Workload:
        """The requests that this server will get; or an error, before any load."""
        check_processes(load, self.options.processes)
        workload = workload.prepare(load, self.max_model_len)
        added = self._settings.template_tokens
        if short := workload.requests.filter(pl.col("prompt_tokens") <= added).height:
            raise InputError(
                f"{short:,} prompts are no longer than the {added} tokens that the server adds to "
                "every text. "
                "Choose requests with longer prompts, or the completions API."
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
        salt, info = secrets.token_hex(8), self.info()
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
        self._settings.salt = salt
        write_schedule(folder / "schedule", workload, load, self._settings)
        reader, ended = JournalReader(folder / JOURNAL), []
        client = self.endpoint.start_client(folder / "schedule", folder / JOURNAL, self.endpoint.api_key)
        progress = _Progress(workload.measured.height)
        try:
            over = False
            while not over:
                over = client.wait(_FOLLOW_EVERY_S)
                for batch in reader.batches():
                    ended.append(batch.requests["request_id"])
                    progress.add(batch.requests)
                    yield batch
                progress.show()
                self.endpoint.check()
        finally:
            output = client.stop()
        info.clock = reader.clock
        if not reader.endings:
            raise RunError(f"The load generator stopped before the end. {output[-1500:] or 'It was killed.'}")
        unsent = workload.measured.filter(~pl.col("request_id").is_in(pl.concat(ended).implode()))
        if unsent.height and not any(ending.gave_up for ending in reader.endings):
            raise RunError(f"The load generator lost {unsent.height:,} requests. {output[-1500:]}")
        yield Tables(
            conform(
                unsent.select("request_id", "prompt_tokens", status=pl.lit("not_sent"), output_tokens=0),
                REQUEST_SCHEMA,
            )
        )
        info.warnings += _journal_doubts(
            reader, progress.tokens if not workload.requests["lead_in"].any() else None
        )
        if progress.failed and not is_healthy(
            self.endpoint.url, self.endpoint.api_key, self.endpoint.transport
        ):
            self._report_death()

    def _report_death(self) -> None:
        """A dying server fails its requests first, and exits a little later, with the cause in its log."""
        for _ in range(0 if self.endpoint.name == self.endpoint.url else _DYING_S * 5):
            self.endpoint.check()
            time.sleep(0.2)
        raise RunError(
            f"The server ({self.endpoint.name}) went down during the run. See its log, and run again."
        )


def _journal_doubts(reader: JournalReader, our_tokens: int | None) -> Iterator[str]:
    for status, detail in reader.first_errors.items():
        yield f"The first {status}: {detail}"
    if any(ending.gave_up for ending in reader.endings):
        yield "The server stopped taking connections, so the remaining requests were not sent."
    if any(ending.clock_steps for ending in reader.endings):
        yield (
            "The wall clock stepped during the run. Reads around the step were timed on the monotonic clock."
        )
    if reader.uncounted:
        yield (
            f"{reader.uncounted:,} replies had no usage, so their tokens were counted by events and their "
            "prompts not at all."
        )
    if reader.restarted:
        yield (
            "The server's counters went down: it restarted, or the URL spreads requests over several servers."
        )
    generated = reader.counters.get("generated_total", 0)
    if our_tokens and generated > 1.05 * our_tokens + 50:
        yield (
            f"{OTHER_TRAFFIC}: it generated {generated:,.0f} tokens, and {our_tokens:,} were ours. Measure "
            "on an idle server."
        )


class _Progress:
    def __init__(self, planned: int) -> None:
        self.planned, self.done, self.failed, self.tokens = planned, 0, 0, 0
        self._started = self._shown = time.monotonic()

    def add(self, requests: pl.DataFrame) -> None:
        self.done += requests.height
        self.failed += int((requests["status"] != OK).sum())
        self.tokens += int(requests["output_tokens"].sum())

    def show(self) -> None:
        now = time.monotonic()
        # The longer the run, the fewer the lines: a night's log stays readable.
        if now - self._shown >= max(_PROGRESS_EVERY_S, (now - self._started) / 20):
            self._shown = now
            log.info(
                f"  {self.done:,} of {self.planned:,} requests, {self.failed:,} failed, "
                f"{now - self._started:.0f} s"
            )
