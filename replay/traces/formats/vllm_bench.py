"""The result file of `vllm bench serve --save-detailed`: one object of parallel arrays."""

from typing import Any

from tracefit.replay.core.errors import InputError

_ARRAYS = ("input_lens", "output_lens", "start_times", "ttfts", "latencies", "errors", "itls")


def unpack(document: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The requests of a saved result."""
    if not isinstance(document.get("input_lens"), list):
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
