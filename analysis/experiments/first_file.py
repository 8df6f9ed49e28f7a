"""A first experiment file for a log: it runs as it is, on the simulator, and its comments lead on."""

import os
from pathlib import Path

import tomli_w

from tracefit.analysis.store import Store
from tracefit.analysis.store.traces import resolve_version
from tracefit.replay.core.errors import InputError
from tracefit.replay.simulator.fleet import Deployment, Fleet
from tracefit.replay.simulator.replica import TENSOR_PARALLEL_SIZES
from tracefit.replay.workload.workload import matching_models, served_model

_WINDOWS_S = {"10m": 600, "1h": 3600, "24h": 86_400}
_ENOUGH_REQUESTS, _SHORTEST_CONTEXT = 100, 1024
_ROWS = """
FROM trace_version_requests
WHERE trace = $1 AND version = coalesce($2, (SELECT version FROM traces WHERE trace = $1))
"""
_FACTS = f"""
SELECT count(*), max(arrival_s) - min(arrival_s), max(prompt_tokens::BIGINT + output_tokens),
    count(hash_ids) + count(cached_tokens) + count(session) > 0
{_ROWS} AND ($3::VARCHAR[] IS NULL OR list_contains($3, model))
"""
_MODELS = f"SELECT model, count(*) AS n {_ROWS} AND model IS NOT NULL GROUP BY model ORDER BY n DESC, model"
_FILE = """\
# `tracefit run FILE` runs this, and with --dry-run only checks it. The manual's keys.md has every key.
{name}

[workload]
# The log has {requests:,} requests to serve. The longest has {longest:,} tokens, with its reply.
{workload}

[server]
# The simulator needs no GPU, and its figures are estimates. To measure, choose another kind:
#   "local"   starts vLLM on this machine
#   "ssh"     starts it on host = "NAME"
#   "runpod"  rents the GPU, and needs max_usd under [budget]
#   "url"     uses the server at url = "http://...", and switch_command changes its config
kind = "simulator"
{server}

# Any of vLLM's flags. The first config is the baseline, so make it what you run today.
[configs.baseline]
[configs.short-steps]
max_num_batched_tokens = 1024  # prefills stall other replies less, and take more steps

[protocol]
rounds = 3  # how often each config runs, in an order that cancels drift
{protocol}
# Put your own limits here. [[slo.class]] tables add limits by tenant and by prompt length.
[slo]
ttft_ms = 2000
tpot_ms = 50
attainment = 0.95  # the share of requests that must meet both
"""


def _line(key: str, value: str | float, comment: str = "") -> str:
    return tomli_w.dumps({key: value}).rstrip() + (f"  # {comment}" if comment else "")


def _smallest_that_runs(fleet: Fleet) -> Fleet:
    sizes = [fleet.with_flags(tensor_parallel_size=size) for size in TENSOR_PARALLEL_SIZES]
    if found := next((each for each in sizes if not each.refusal()), None):
        return found
    raise InputError(f"{sizes[-1].refusal()} Choose another --gpu, or let `tracefit plan` find a layout.")


def logged_models(store: Store, log: str) -> dict[str, int]:
    """The requests of each model that the log names, the most first."""
    return dict(store.query(_MODELS, [*resolve_version(store, log)]).rows())


def write_first_file(
    store: Store, log: str, model: str, gpu: str, out: Path | None, log_model: str | None = None
) -> Path:
    """`log` is a file or a stored trace. By default the file is named after it, in the working folder."""
    fleet = Deployment.from_flags(model, gpu, {}, check=False)
    trace, version = resolve_version(store, log)
    out = out or Path(f"{Path(trace).name}.toml")
    if out.exists():
        raise InputError(f"{out} exists, and is left as it is. Name another file with --out.")
    models = logged_models(store, trace)
    if log_model is None and len(models) > 1:
        log_model = served_model(trace, models, fleet.replica.log_names)
    names = None if log_model in (None, "*") else matching_models(trace, models, log_model or "")
    requests, span_s, longest, knows_reuse = store.query(_FACTS, [trace, version, names]).row(0)

    def beside(name: str) -> str:
        return os.path.relpath(name, out.parent) if Path(name).exists() else name

    workload = [_line("trace", beside(log), "a log, relative to this file, or a stored trace")]
    if log_model is not None:
        others = sum(count for name, count in models.items() if names and name not in names)
        workload += [_line("log_model", log_model, f"{others:,} requests for other models are left out")]
    if not span_s:
        workload += [_line("concurrency", 32, "the log has no times, so this many are kept in flight")]
        workload += [_line("limit", 1000, "only the first requests")] if requests > 1000 else []
    elif full := [n for n, s in _WINDOWS_S.items() if _ENOUGH_REQUESTS <= requests * s / span_s < requests]:
        workload += [_line("window", f"busiest:{full[0]}", "the period with the most work")]
    if not knows_reuse:
        workload += [_line("prefix_reuse", 0, "the log does not say what share of prompt tokens repeat")]
    context = min(max(1 << (longest - 1).bit_length(), _SHORTEST_CONTEXT), fleet.replica.model.max_len)
    if longest > context:
        workload += [_line("too_long", "skip", "some requests exceed the model's context")]

    fleet = _smallest_that_runs(fleet.with_flags(max_model_len=context))
    assert fleet.replica.gpu
    server = [
        _line("model", beside(model), "to measure, give its Hugging Face id"),
        _line("gpu", fleet.replica.gpu.name),
        _line("gpu_count", fleet.replica.parallel.tensor),
    ]
    if price := fleet.price_per_hour:
        server += [_line("price_per_hour", round(price, 2), "an example: put in what the server costs you")]
    server += [f"flags = {{ max_model_len = {context} }}  # for every config"]
    search = _line("capacity", True, "find the highest load that keeps the SLO; false keeps the logged pace")
    text = _FILE.format(
        name=_line("name", out.stem),
        requests=requests,
        longest=longest,
        workload="\n".join(workload),
        server="\n".join(server),
        protocol=f"{search}\n" if span_s and requests >= _ENOUGH_REQUESTS else "",
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(text, encoding="utf-8")
    return out
