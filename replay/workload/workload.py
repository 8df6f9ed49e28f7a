"""The Workload: requests chosen from a trace, as the client and the simulator both take them.

A workload is for one model, so the second half finds which of a log's models a job serves.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Literal
from unicodedata import normalize

import numpy as np
import polars as pl

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.text import first_few
from tracefit.replay.traces.diagnostics import STRAY_ARRIVAL
from tracefit.replay.traces.trace import REJECTED
from tracefit.replay.workload import diagnostics
from tracefit.replay.workload.options import Load, duration_text

Basis = Literal["hashes", "sessions", "cached_tokens", "prefix_reuse"]
WAS_REJECTED = pl.col("outcome").eq_missing(REJECTED)
_LONGEST_SILENCE_S = 14 * 86_400


@dataclass(frozen=True)
class Workload:
    """The requests of a run, in arrival order, with the columns of a trace and the flag `lead_in`.

    `arrival_s` is 0 at the first measured request, and negative in the lead-in. Prefix sharing of every
    origin is expressed as `hash_ids`: block i of a prompt is a function of its hash alone, a last block
    that is not full is the start of the full one, and tokens past the hashes belong to that request only.
    """

    trace: str
    label: str  # the `workload` column of the store
    requests: pl.DataFrame
    hash_block_size: int | None = None
    trace_version: int | None = None
    seed: int = 0
    warnings: tuple[str, ...] = ()
    skipped: int = 0  # measured requests that were dropped for exceeding max_model_len
    clipped: int = 0  # and those that were shortened to fit it
    reuse_basis: Basis | None = None  # what the sharing comes from; None if it is unknown
    trace_digest: str | None = None
    undecided_models: Mapping[str, int] | None = None  # where the log has several, and none was chosen

    @property
    def measured(self) -> pl.DataFrame:
        """The requests without the lead-in."""
        return self.requests.filter(~pl.col("lead_in"))

    @property
    def accepted(self) -> "Workload":
        """The workload without the requests that the logged fleet turned away."""
        return replace(self, requests=self.requests.filter(~WAS_REJECTED))

    def priority_warnings(self, by_priority: bool) -> list[str]:
        """Warn if only one of the server and the requests has priorities (the column `priority`)."""
        if ("priority" in self.requests.columns) == by_priority:
            return []
        return [diagnostics.NO_PRIORITIES() if by_priority else diagnostics.PRIORITIES_UNUSED()]

    def digest(self) -> str:
        """A digest that is equal for workloads that ask for the same work at the same times."""
        digest = hashlib.sha256()
        for column in ("prompt_tokens", "output_tokens", "arrival_s"):
            digest.update(self.requests[column].fill_null(0).to_numpy().tobytes())
        digest.update(self.requests["hash_ids"].explode().drop_nulls().to_numpy().tobytes())
        return digest.hexdigest()[:16]

    def prepare(self, load: Load, max_model_len: int | None) -> "Workload":
        """Check that `load` can offer these requests, and skip or clip those that the server cannot hold."""
        if not load.concurrency and self.requests["arrival_s"].null_count():
            raise InputError(
                f"{self.trace} has no arrival times. Run it as a closed loop with --concurrency N."
            )
        if self.undecided_models:
            raise undecided_error(self.trace, self.undecided_models)
        if not load.concurrency:
            self._refuse_a_long_silence()
        closed = replace(self, requests=self.measured) if load.concurrency else self
        return closed if max_model_len is None else closed._within(max_model_len, load.too_long)

    def _refuse_a_long_silence(self) -> None:
        """Refuse a long gap, as from stray arrivals, which would set the rates and costs a token."""
        times = self.requests["arrival_s"].to_numpy()
        gap_s = float(np.diff(times).max(initial=0))
        if gap_s > 10 * (times[-1] - times[0] - gap_s) and (
            gap_s > _LONGEST_SILENCE_S or (gap_s > 6 * 3600 and STRAY_ARRIVAL.among(self.warnings))
        ):
            before = int(np.diff(times).argmax()) + 1
            raise InputError(
                f"In {self.trace}, no request arrives for {duration_text(gap_s)}, between the first "
                f"{before:,} and the other {len(times) - before:,}. Some have wrong times, or belong to "
                "another period. Choose one side with --since, --until or --window."
            )

    def _within(self, max_model_len: int, too_long: str) -> "Workload":
        total = pl.col("prompt_tokens").cast(pl.Int64) + pl.col("output_tokens")
        over = self.requests.filter(total > max_model_len)
        if over.is_empty():
            return self
        seen = f"{over.height:,} of {self.requests.height:,} requests exceed max_model_len {max_model_len:,}"
        counts = {"over": over.height, "requests": self.requests.height, "max_model_len": max_model_len}
        count = over.filter(~pl.col("lead_in")).height
        if too_long == "refuse":
            raise InputError(
                f"{seen}; the longest needs {over.select(total.max()).item():,} tokens. Raise max_model_len, "
                "or choose --too-long skip or --too-long clip (too_long under [workload] in an "
                "experiment file)."
            )
        if too_long == "clip":
            # The prompt gives way first, down to half of the context, because output drives most of the time.
            prompt = pl.min_horizontal(
                "prompt_tokens",
                pl.max_horizontal(max_model_len - pl.col("output_tokens"), max_model_len // 2),
            ).cast(pl.Int32)
            output = pl.min_horizontal("output_tokens", max_model_len - prompt).cast(pl.Int32)
            requests = self.requests.with_columns(prompt_tokens=prompt, output_tokens=output)
            return replace(
                self,
                requests=requests,
                clipped=count,
                warnings=(*self.warnings, diagnostics.REQUESTS_CLIPPED(**counts)),
            )
        kept = self.requests.filter(total <= max_model_len)
        if kept["lead_in"].all():
            raise InputError(
                f"{seen}, so skipping leaves none. Raise max_model_len or choose --too-long clip."
            )
        first_s = pl.col("arrival_s").filter(~pl.col("lead_in")).min()
        requests = kept.with_columns(pl.col("arrival_s") - first_s)
        return replace(
            self,
            requests=requests,
            skipped=count,
            warnings=(*self.warnings, diagnostics.REQUESTS_SKIPPED(**counts)),
        )


# Which of a log's models a job serves

_SHOWN = 20
# Words that tell checkpoints of one model apart, and that a gateway's name for it often lacks.
_VARIANT = re.compile(r"^meta-|[-_:.](instruct|it|chat|hf|latest|fp8|bf16|awq|gptq|dynamic)\b")


@dataclass(frozen=True)
class Served:
    """What a job's model is called: its id or built-in name, and its `--served-model-name`s."""

    names: Sequence[str]
    aliases: Sequence[str] = ()

    @classmethod
    def of(cls, *names: str | None, flags: Mapping[str, Any] | None = None) -> "Served":
        aliases = (flags or {}).get("served_model_name") or []
        return cls(
            [*filter(None, names)], aliases.split() if isinstance(aliases, str) else [*map(str, aliases)]
        )


def count_models(requests: pl.DataFrame) -> dict[str, int]:
    """The requests of each logged model, the most first."""
    counts = requests["model"].drop_nulls().value_counts()
    return dict(counts.sort("count", "model", descending=[True, False]).rows())


def served_model(trace: str, models: Mapping[str, int], served: Served) -> str:
    """The `log_model` that selects the served model's requests. The names must show which they are."""
    if found := [name for name in models if any(_ends_with(name, alias) for alias in served.aliases)]:
        return ",".join(found)
    for key in (_last_part, _family):
        found = [name for name in models if key(name) in map(key, served.names)]
        # A gateway may log one model with and without its provider, as in hosted_vllm/Qwen/Qwen3-32B.
        if found and all(_ends_with(max(found, key=len), name) for name in found):
            return ",".join(found)
        if found:
            break
    raise undecided_error(trace, models, next(iter(served.names), None))


def matching_models(trace: str, models: Mapping[str, int], text: str) -> list[str]:
    """The logged names that a `log_model` stands for. Commas part them, and * matches any text."""
    if not models:
        raise InputError(
            f"{trace} names no models here. Drop --log-model, or ingest the log with --map model=COLUMN."
        )
    text, found = normalize("NFC", text), []
    for wanted in [text] if text in models else map(str.strip, text.split(",")):
        if not (names := [wanted] if wanted in models else [n for n in models if fnmatchcase(n, wanted)]):
            raise InputError(
                f"{trace} has no request of the model {wanted!r} here. It has {models_text(models)}."
            )
        found += names
    return [*dict.fromkeys(found)]


def undecided_error(trace: str, models: Mapping[str, int], served: str | None = None) -> InputError:
    """The refusal to serve several models as one."""
    return InputError(
        f"{trace} has requests for {len(models):,} models, and their names do not show which is "
        f"{served or 'the one that is served'}: {models_text(models)}. Choose with --log-model NAME "
        "(log_model under [workload] in an experiment file). To serve several as one, give NAME,NAME or '*'."
    )


def models_text(models: Mapping[str, int]) -> str:
    """The models with their requests, for a message."""
    return first_few([f"{name} ({count:,})" for name, count in models.items()], _SHOWN)


def _ends_with(name: str, ending: str) -> bool:
    return f"/{name}".casefold().endswith(f"/{ending}".casefold())


def _last_part(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2].casefold()


def _family(name: str) -> str:
    return re.sub(r"[\W_]+", "", _VARIANT.sub("", _last_part(name)))
