"""The emulator's routes, and serving them on 127.0.0.1."""

import asyncio
import hmac
import signal
import time
import uuid
from collections.abc import Callable
from typing import Any

from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.flags import flag
from tracefit.replay.simulator.emulator.completions import CompletionRequest, ReplyWriter
from tracefit.replay.simulator.emulator.connection import Connection, HttpError, HttpRequest
from tracefit.replay.simulator.emulator.engine import Generation, LiveEngine, Snapshot
from tracefit.replay.simulator.fleet import Fleet

OWNER = "tracefit-emulator"  # in /v1/models, so that a client can label its runs
_SECTIONS = {
    "model_config": ("max_model_len", "quantization", "revision", "dtype", "enforce_eager"),
    "cache_config": (
        "block_size", "num_gpu_blocks", "num_gpu_blocks_override", "kv_cache_memory_bytes",
        "enable_prefix_caching", "gpu_memory_utilization", "mamba_ssm_cache_dtype",
    ),
    "parallel_config": (
        "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "enable_expert_parallel",
    ),
    "scheduler_config": (
        "max_num_seqs", "max_num_batched_tokens", "enable_chunked_prefill", "async_scheduling",
        "long_prefill_token_threshold", "scheduler_reserve_full_isl", "watermark", "stream_interval",
        "disable_hybrid_kv_cache_manager",
    ),
}  # fmt: skip


class Emulator:
    """Answers as `vllm serve` would for `deployment`, under the model name `name`."""

    def __init__(self, fleet: Fleet, name: str, api_key: str | None = None) -> None:
        if fleet.replicas > 1:
            raise InputError(
                "The emulator is one server. Drop --replicas, or use `tracefit simulate` for a fleet."
            )
        self._fleet, self._name, self._api_key = fleet, name, api_key
        self._engine = LiveEngine(fleet)
        self._started = int(time.time())
        effective = fleet.effective_config
        self._config: dict[str, Any] = {
            part: {key: effective.get(key, flag(key).default) for key in keys}
            for part, keys in _SECTIONS.items()
        }
        self._config["speculative_config"] = fleet.replica.flags.speculative_config
        if any(group.kind == "state" for group in fleet.replica.layout.groups):
            self._config["cache_config"]["mamba_block_size"] = fleet.replica.block_size
        self._config["cache_config"]["cache_dtype"] = effective["kv_cache_dtype"]
        self._config["cache_config"]["kv_cache_size_tokens"] = fleet.replica.kv_tokens
        self._config["model_config"] |= {"model": name, "served_model_name": name}

    def handle(self, connection: Connection, request: HttpRequest) -> None:
        path = request.url.partition(b"?")[0].decode("latin-1")
        if self._api_key and path.startswith("/v1"):
            given = request.headers.get(b"authorization", b"")
            if not hmac.compare_digest(given, f"Bearer {self._api_key}".encode()):
                connection.respond_json({"error": "Unauthorized"}, 401)
                return
        match request.method, path:
            case "POST", "/v1/completions" | "/v1/chat/completions":
                self._generate(connection, request, chat="chat" in path)
            case "POST", "/reset_prefix_cache":
                connection.respond_json({"success": self._engine.reset_prefix_cache()})
            case "GET", "/health":
                connection.respond(200)
            case "GET", "/metrics":
                connection.respond(200, self._snapshot().text(), "text/plain; version=0.0.4; charset=utf-8")
            case "GET", "/version":
                connection.respond_json({"version": self._fleet.replica.vllm_version})
            case "GET", "/v1/models":
                connection.respond_json({"object": "list", "data": [self._card()]})
            case "GET", "/server_info":
                gpu = self._fleet.replica.gpu.name if self._fleet.replica.gpu else None
                connection.respond_json({"vllm_config": self._config, "tracefit_emulator": {"gpu": gpu}})
            case _:
                raise HttpError(404, "The emulator has no such route.")

    def _generate(self, connection: Connection, request: HttpRequest, *, chat: bool) -> None:
        completion = CompletionRequest.parse(request.body)
        if completion.model and completion.model != self._name:
            raise HttpError(
                404, f"The model `{completion.model}` does not exist. Valid aliases: {self._name}."
            )
        prompt = completion.token_ids(chat, self._fleet.replica.model.vocab)
        output_tokens = completion.output_tokens(chat, len(prompt), self._engine.config)
        request_id = request.headers.get(b"x-request-id", b"").decode("latin-1") or uuid.uuid4().hex[:16]
        reply = ReplyWriter(connection, completion, chat=chat, model=self._name, request_id=request_id)
        generation = Generation(
            prompt, output_tokens, completion.cache_salt or "", reply.on_token, completion.priority
        )
        connection.on_hang_up = lambda: self._engine.abort(generation)
        self._engine.submit(generation)

    def _card(self) -> dict[str, Any]:
        return {
            "id": self._name,
            "object": "model",
            "created": self._started,
            "owned_by": OWNER,
            "root": self._fleet.replica.model.name,
            "max_model_len": self._engine.config.max_model_len,
        }

    def _snapshot(self) -> Snapshot:
        engines = self._engine.engines
        return Snapshot(
            model=self._name,
            totals=self._engine.totals,
            running=int(engines["num_running"].sum()),
            waiting=self._engine.waiting,
            kv_usage=float((1 - engines["free_blocks"] / engines["usable_blocks"]).max()),
            speculates=self._fleet.replica.speculation is not None,
            cache_config=self._config["cache_config"],
        )


async def serve(emulator: Emulator, port: int, on_ready: Callable[[str], None]) -> None:
    """Serve until SIGINT or SIGTERM. Port 0 takes a free one; `on_ready` gets the URL."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    try:
        server = await loop.create_server(
            lambda: Connection(emulator.handle), "127.0.0.1", port, backlog=4096
        )
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on port {port}: {error}. Choose another --port.") from None
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    on_ready(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
    await stop.wait()
    server.close()
