"""Replays a workload on a live server, through the timed client."""

import logging
import secrets
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import polars as pl

from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.core.progress import tracking
from tracefit.replay.runs import diagnostics
from tracefit.replay.runs.journal_reader import JOURNAL, JournalReader
from tracefit.replay.runs.run import OK, REQUEST_SCHEMA, Run, RunInfo, Tables, conform
from tracefit.replay.runs.schedule import check_processes, write_schedule
from tracefit.replay.servers.checked import CheckedServer
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import Endpoint
from tracefit.replay.servers.probe import is_healthy
from tracefit.replay.workload.options import ClientOptions, Load
from tracefit.replay.workload.workload import Workload

log = logging.getLogger(__name__)

WARM_UP_OUTPUT_TOKENS = 16
_FOLLOW_EVERY_S = 0.5
_PROGRESS_EVERY_S = 5
_PRIMING_CONCURRENCY = 8
_DYING_S = 20
# Other traffic below this share of ours, plus a probe or two, moves no figure that people compare.
_OTHERS_SHARE, _PROBE_OUTPUT_TOKENS, _PROBE_PROMPT_TOKENS = 0.05, 50, 500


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
        # The schedule may hold the user's text, so it stays out of `folder`, which is in the store.
        schedule = Path((private := tempfile.TemporaryDirectory(prefix="tracefit-")).name, "schedule")
        write_schedule(schedule, workload, load, self.checked.settings)
        client = self.endpoint.start_client(schedule, folder / JOURNAL, self.endpoint.headers)
        progress = _Progress(workload.measured.height)
        try:
            over = False
            with tracking("Replaying", progress.planned) as task:
                while not over:
                    over = client.wait(_FOLLOW_EVERY_S)
                    for batch in reader.batches():
                        ended.append(batch.requests.select("request_id", came="output_tokens"))
                        progress.add(batch.requests)
                        task.done = progress.done
                        yield batch
                    progress.show()
                    self.endpoint.check()
        finally:
            output = client.stop()
            private.cleanup()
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
        for _ in range(_DYING_S * 5 * self.endpoint.ours):
            self.endpoint.check()
            time.sleep(0.2)
        raise RunError(
            f"The server ({self.endpoint.name}) went down during the run. See its log, and run again."
        )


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
    for did, counter, ours, spare in (
        (
            "generated {:,.0f} tokens",
            "generated_total",
            output,
            _PROBE_OUTPUT_TOKENS + (sent.height if twice else 0),
        ),
        (
            "took {:,.0f} prompt tokens",
            "prompted_total",
            prompt,
            _PROBE_PROMPT_TOKENS + (prompt if twice else 0),
        ),
    ):
        if (counted := reader.total(counter)) > (1 + _OTHERS_SHARE) * ours + spare:
            yield diagnostics.OTHER_TRAFFIC(counted=did.format(counted), ours=ours)
            return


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
