"""A running server, checked against its config before any load: what to send it, and what to record of it."""

from dataclasses import replace
from functools import cached_property

import msgspec

from tracefit.replay.client.messages import Settings
from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.deployment.flags import ParallelConfig
from tracefit.replay.deployment.harmless import harmless_model
from tracefit.replay.deployment.verify import effective_config, mismatches, stated_kv_tokens, unverified
from tracefit.replay.runs import diagnostics
from tracefit.replay.runs.run import RunInfo
from tracefit.replay.runs.server_metrics import GPU_COMMAND, METRIC_NAMES
from tracefit.replay.servers import trial
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import Endpoint
from tracefit.replay.servers.engines import Engine
from tracefit.replay.servers.probe import read_facts
from tracefit.replay.servers.prompt_text import corpus_of, one_token_words
from tracefit.replay.workload.options import ClientOptions

_SPECULATIVE = ("speculative_config", "spec_method", "spec_model", "speculative_algorithm")
_LOADING_S = 600  # transformers loads the model at its first request


class CheckedServer:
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
        """The first use sends the trial request."""
        return self._client_settings(self._negotiated())

    def _negotiated(self) -> Engine:
        engine = self.facts.engine
        if engine.name != self._config.engine.name and self._config.engine.api == "chat":
            engine = replace(engine, api="chat")
        if self._endpoint.ours and not self.speculates:
            return engine
        timeout_s = self._options.stall_timeout_s if engine.takes_token_ids else _LOADING_S
        taken, answer = trial.negotiate(self._endpoint, engine, self.facts.model, timeout_s)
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
            trial.settings_for(endpoint, engine, self.facts.model),
            words=words if as_text else None,
            corpus=corpus_of(prompts, self._tokenizer, as_text=as_text) if prompts else None,
            template_tokens=self._added_tokens(engine, words) if as_text else 0,
            sends_priority=self._by_priority,
            processes=self._options.processes,
            stall_timeout_s=self._options.stall_timeout_s,
            metrics_urls=[replica.metrics_url for replica in self.facts.replicas if replica.metrics_url],
            metric_names=METRIC_NAMES,
            gpu_command=[*GPU_COMMAND, *self._gpus_in_use()] if endpoint.samples_gpus else [],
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
        text = "".join(words[: trial.PROMPT_TOKENS])
        answer = trial.send(self._endpoint, engine, self.facts.model, text, _LOADING_S)
        if answer.prompt_tokens is None or answer.prompt_tokens < trial.PROMPT_TOKENS:
            raise RunError(
                f"The server did not count the tokens of a trial prompt ({answer}), so prompts cannot be "
                "exact. Check the engine, api and tokenizer settings, and that a gateway passes usage on."
            )
        return answer.prompt_tokens - trial.PROMPT_TOKENS

    def _parallel(self) -> ParallelConfig | None:
        """Where the server states it."""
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
