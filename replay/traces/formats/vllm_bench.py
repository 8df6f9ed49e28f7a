"""The result file of `vllm bench serve --save-detailed`: one object of parallel arrays."""

from typing import Any

from tracefit.replay.errors import InputError
from tracefit.replay.traces.formats.base import FAILED, Fields, Format
from tracefit.replay.traces.record import Record

_ARRAYS = ("input_lens", "output_lens", "start_times", "ttfts", "latencies", "errors", "itls")


def _unpack(document: dict[str, Any]) -> list[dict[str, Any]] | None:
    if "input_lens" not in document:
        if {"num_prompts", "total_input_tokens"} <= document.keys():
            raise InputError("This vllm bench result has only totals. Run it again with --save-detailed.")
        return None
    arrays = {key: document[key] for key in _ARRAYS if document.get(key)}
    records = [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]
    for record in records:
        gaps = record.pop("itls", None)
        if gaps is not None and "ttfts" in record:
            record.setdefault("latencies", record["ttfts"] + sum(gaps))
        record.update(model_id=document.get("model_id"), errors=bool(record.get("errors")))
    return records


def _fields(record: Record) -> Fields:
    output = record.count("output_lens")
    return Fields(
        arrival=record.time("start_times", unit="s") if record.has("start_times") else None,
        prompt_tokens=record.count("input_lens"),
        output_tokens=output,
        model=record.text("model_id"),
        logged_ttft_ms=f"{record.number('ttfts')} * 1e3",
        logged_e2e_ms=f"{record.number('latencies')} * 1e3",
        skip={FAILED: f"{record.word('errors')} = 'true' OR {output} = 0"},
    )


FORMAT = Format("vllm-bench", lambda record: record.has("input_lens", "output_lens"), _fields, _unpack)
