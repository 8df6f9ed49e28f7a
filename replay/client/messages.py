"""What the client reads and writes.

A schedule is JSON Lines: `Settings`, then one `Request` a line in arrival order. A journal is a series of
records, each a 4-byte length and MessagePack, so a reader can tell where a killed writer stopped.
Times are microseconds on the client's clock, on which the first measured request arrives at 0.
"""

from typing import Any

import msgspec

HEADERS_VARIABLE = "TRACEFIT_CLIENT_HEADERS"  # as JSON; they hold keys, so they are in no file


class Corpus(msgspec.Struct):
    """The user's text, in pieces that can be joined in any order: token ids, or words as in JSON."""

    pieces: list[str]
    starts: list[int]  # the tokens before each piece, and last their total


class Settings(msgspec.Struct, kw_only=True):
    url: str  # of the completions or chat route
    body: dict[str, Any]  # the fields that every request has
    length_fields: list[str]  # those that are set to the output length
    chat: bool = False
    words: list[str] | None = None  # 256 one-token words, for a server that takes only text
    corpus: Corpus | None = None
    template_tokens: int = 0  # what the server adds to such a text
    sends_priority: bool = False  # some versions of vLLM refuse one unless they schedule by it
    seed: int = 0
    salt: str = ""  # changes the start of every prompt, so that no earlier run is in the prefix cache
    hash_block_size: int = 0
    first_us: int = 0  # the first arrival: negative with a lead-in
    slots: list[int] = []  # a closed loop's requests in flight, for each process
    processes: int = 1
    max_in_flight: int | None = None
    gate: int | None = None
    gate_timeout_us: int = 0
    stall_timeout_s: float = 300.0
    connect_ahead: bool = True
    kernel_stamps: bool = True
    metrics_urls: list[str] = []  # one for each replica
    metric_names: list[str] = []
    sample_every_s: float = 1.0  # the GPUs; and /metrics, which is read more often if it answers quickly
    gpu_command: list[str] = []  # prints a sample of the GPUs


class Request(msgspec.Struct):
    request_id: int
    prompt_tokens: int
    output_tokens: int
    arrival_us: int = 0
    lead_in: bool = False
    hash_ids: list[int] | None = None
    think_us: int = 0
    priority: int = 0
    turns: "list[Request] | None" = None  # each arrives `think_us` after the reply before it
    process: int = 0


class Started(msgspec.Struct, tag=True, array_like=True):
    clock: str


class Result(msgspec.Struct, tag=True, array_like=True):
    request_id: int
    status: str
    prompt_tokens: int
    cached_tokens: int | None
    arrival_us: int
    sent_us: int
    late_us: int
    late_tokens: int
    token_us: bytes  # 64-bit integers
    counted: bool  # whether the server gave its own token counts
    detail: str
    buffered: bool = False  # its events came in bursts
    ended_us: int | None = None  # of a failure


class Metrics(msgspec.Struct, tag=True, array_like=True):
    t_us: int
    text: str
    replica: int = 0


class GpuSample(msgspec.Struct, tag=True, array_like=True):
    t_us: int
    text: str


class Ended(msgspec.Struct, tag=True, array_like=True):
    clock_steps: int
    gave_up: bool  # the server could not be reached any more
    # The most that the lead-in's requests can have added to the server's counters after time 0.
    lead_in_prompt_tokens: int = 0
    lead_in_output_tokens: int = 0


Record = Started | Result | Metrics | GpuSample | Ended


def framed(record: Record) -> bytes:
    """A record as the journal holds it."""
    data = msgspec.msgpack.encode(record)
    return len(data).to_bytes(4, "little") + data
