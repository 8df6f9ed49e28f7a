"""Langfuse takes each detail out of its parent, so a whole count is the sum of the keys that name it."""

import re

from tracefit.replay.traces.formats.base import Fields
from tracefit.replay.traces.record import NULL, Record, first_of, plus

_DETAILS = ("usage_details", "usageDetails")


def adjust(record: Record, fields: Fields) -> None:
    """Take the counts from the details, unless the user named others."""
    keys = [path for path in record.paths if re.match(r"usage_?details\.", path, re.IGNORECASE)]

    def bucket(pattern: str) -> str:
        if (details := record.raw(*_DETAILS)) == NULL or any(
            (key,) in record.sampled for key in keys
        ):  # a table with a column for each key
            return f"nullif({plus('0', *(record.count(key) for key in keys if re.search(pattern, key)))}, 0)"
        entries = f"map_entries(try_cast(try_cast({details} AS JSON) AS MAP(VARCHAR, BIGINT)))"
        return f"list_sum([e.value FOR e IN {entries} IF regexp_matches(e.key, '{pattern}')])"

    prompt, output, total = (
        record.count(*(f"{parent}.{key}" for parent in (*_DETAILS, "usage")))
        for key in ("input", "output", "total")
    )
    inside = f"{prompt}::BIGINT + {output} = {total}"  # then the details were never taken out
    for field, pattern, sql in (
        ("prompt_tokens", "input", f"if({inside}, {prompt}, {first_of(bucket('input'), prompt)})"),
        ("output_tokens", "output", f"if({inside}, {output}, {first_of(bucket('output'), output)})"),
        ("cached_tokens", "cached|cache_read", bucket("cached|cache_read")),
    ):
        if field not in fields.columns:
            setattr(fields, field, sql)
            fields.columns[field] = (
                "+".join(key for key in keys if re.search(pattern, key)) or f"usage.{pattern}"
            )
    fields.stated_total = total
