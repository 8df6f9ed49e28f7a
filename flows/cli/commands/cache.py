"""`tracefit cache`."""

from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter, validators
from pydantic import Field

from tracefit.analysis.metrics.slo import SloOptions
from tracefit.flows.cli.app import COMMON, EVERY_REQUEST, TRAFFIC, Common, SelectionOptions, app
from tracefit.flows.cli.engine import NO_HARDWARE, VLLM_DEFAULTS, EngineOptions, Hardware
from tracefit.flows.cli.output import log_diagnostics, print_json, print_table, say
from tracefit.replay.core.errors import InputError
from tracefit.replay.workload.options import Load
from tracefit.replay.workload.spans import duration_text

if TYPE_CHECKING:
    from tracefit.analysis.caching.curves import Figures
    from tracefit.analysis.caching.savings import Savings
    from tracefit.replay.workload.curve import CacheCurve

_BAR, _TENANTS_SHOWN, _SIZES_BY_TENANT = 30, 20, 4
_BASES = {
    "hashes": "the log's prefix hashes",
    "sessions": "the log's sessions",
    "cached_tokens": "the log's cached tokens",
    "prefix_reuse": "--prefix-reuse",
}


class SavingOptions(SloOptions):
    offload_gib: float = Field(200, gt=0, le=2048)
    """The host memory, for each GPU, with which CPU offload is tried. Nodes of 8 GPUs often have 2 TB."""
    too_long: Literal["refuse", "skip", "clip"] = Load.model_fields["too_long"]  # type: ignore[assignment]


@app.command(group=TRAFFIC)
def cache(
    trace: str,
    /,
    *,
    cache_tokens: Annotated[tuple[int, ...], Parameter(validator=validators.Number(gte=0, lte=10**15))] = (),
    reuse_from: Literal["hashes", "sessions", "cached_tokens"] | None = None,
    hardware: Hardware = NO_HARDWARE,
    saving: Annotated[SavingOptions | None, Parameter(name="*", group="The SLO, for savings")] = None,
    engine: EngineOptions = VLLM_DEFAULTS,
    selection: SelectionOptions = EVERY_REQUEST,
    common: Common = COMMON,
) -> None:
    """Show what a prefix cache is worth on a trace: its hit rate at every size.

    With a model and a GPU, also what an fp8 cache, CPU offload or another router would save.

    Example: `tracefit cache prod.csv --model llama-3.1-8b --gpu H200 --replicas 8 --ttft-ms 3000`

    Parameters
    ----------
    trace
        A stored trace or a log file.
    cache_tokens
        Show the hit rate at this size. Repeat it for several. Default: the whole curve.
    reuse_from
        What tells which prompts repeat. Default: hashes, else cached tokens, else sessions.
    """
    from tracefit.analysis.caching.curves import figures, save_curve
    from tracefit.analysis.store.loading import load_workload
    from tracefit.analysis.store.traces import resolve_version
    from tracefit.replay.workload.curve import cache_curve, rebuilt_from

    if reuse_from and selection.prefix_reuse is not None:
        raise InputError("Give --reuse-from or --prefix-reuse, not both.")
    described = hardware != NO_HARDWARE or engine.given or saving
    deployment = hardware.deployment(engine.given) if described else None
    saving = saving or SavingOptions()
    slo, store = saving.read_slo(), common.open()
    name, version = resolve_version(store, trace)
    workload = load_workload(store, name, version, selection, served=deployment and deployment.log_names)
    workload = rebuilt_from(workload, reuse_from) if reuse_from else workload
    if deployment:
        if workload.requests["arrival_s"].null_count():
            raise InputError(f"{name} has no arrival times to size a fleet by. For the curve, drop --model.")
        fitted = workload.prepare(Load(too_long=saving.too_long), deployment.scheduler.max_model_len)
    curve = cache_curve(workload)
    found = figures(curve, sorted({*curve.sizes(), *cache_tokens}))
    save_curve(store, workload, version, found)
    shown = set(cache_tokens or (curve.sizes() if common.json else curve.sizes(an_octave=1)))
    whole, *tenants = (
        replace(each, curve=[at for at in each.curve if at.cache_tokens in shown]) for each in found
    )
    saved, warnings = None, curve.warnings
    if deployment:
        from tracefit.analysis.caching.savings import savings

        saved = savings(fitted, curve, deployment, slo, saving.offload_gib)
        warnings = tuple(dict.fromkeys((*warnings, *fitted.warnings, *saved.warnings)))
    log_diagnostics(warnings)
    if common.json:
        about = {"trace": name, "workload": workload.label, "basis": curve.basis, "requests": curve.requests}
        print_json(
            about
            | {key: value for key, value in asdict(whole).items() if key != "tenant"}
            | {"logged_hit_rate": curve.logged_hit_rate, "tenants": [*map(asdict, tenants)]}
            | {"slo": saved and saved.slo.words, "today": saved and asdict(saved.today)}
            | {"options": [*map(asdict, saved.options if saved else ())], "warnings": warnings}
        )
    else:
        _show_curve(name, curve, whole)
        _show_reuse(whole, tenants)
        if saved:
            _show_savings(saved)


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:6.1%}"


def _show_curve(name: str, curve: "CacheCurve", whole: "Figures") -> None:
    say(
        f"{name}: {curve.requests:,} requests, {curve.prompt_tokens:,} prompt tokens. Reuse is taken from "
        f"{_BASES[curve.basis]}."
    )
    say(f"An endless cache would serve {curve.ceiling:.1%} of the prompt tokens (the ceiling).")
    if curve.logged_hit_rate is not None:
        say(f"The log itself reports {curve.logged_hit_rate:.1%} as cached.")
    say("\nOne cache that every request goes through, at light load:")
    print_table(
        ("cache tokens", "hit rate", "against the ceiling"),
        (
            (at.cache_tokens, _percent(at.hit_rate), "█" * round(_BAR * at.hit_rate / (curve.ceiling or 1)))
            for at in whole.curve
        ),
    )


def _show_reuse(whole: "Figures", tenants: list["Figures"]) -> None:
    def time(seconds: float | None) -> str:
        return "" if seconds is None else duration_text(seconds)

    if whole.reuse:
        say(
            f"\nTime between reuses: half of the repeated tokens come again within "
            f"{time(whole.reuse_p50_s)}, and 90% within {time(whole.reuse_p90_s)}."
        )
        print_table(
            ("kept for", "hit rate"), ((time(at.within_s), _percent(at.hit_rate)) for at in whole.reuse)
        )
    if tenants:
        more = f" (the largest {_TENANTS_SHOWN}; --json has more)" if len(tenants) > _TENANTS_SHOWN else ""
        say(f"\nBy tenant{more}, in the cache that they share:")
        step = -(-len(whole.curve) // _SIZES_BY_TENANT)
        columns = range(len(whole.curve))[(step - 1) // 2 :: step]
        sizes = (f"at {whole.curve[i].cache_tokens:,}" for i in columns)
        print_table(
            ("tenant", "prompt tokens", *sizes, "ceiling", "median reuse"),
            (
                (
                    each.tenant,
                    each.prompt_tokens,
                    *(_percent(each.curve[i].hit_rate) for i in columns),
                    _percent(each.ceiling),
                    time(each.reuse_p50_s),
                )
                for each in tenants[:_TENANTS_SHOWN]
            ),
        )


def _show_savings(saved: "Savings") -> None:
    today = saved.today
    say(f"\nToday, with {today.replicas:,} replica{'s' * (today.replicas > 1)}:")
    rows = [("one engine's cache, on the curve", today.cache_tokens, _percent(today.hit_rate))]
    if today.fleet_cache_tokens > today.cache_tokens:
        rows.append(
            ("all as one cache, on the curve", today.fleet_cache_tokens, _percent(today.fleet_hit_rate))
        )
    rows.append(
        (f"SIMULATED, {today.routing} router", today.fleet_cache_tokens, _percent(today.simulated_hit_rate))
    )
    print_table(("cache", "GPU cache tokens", "hit rate"), rows)
    say(f"\nThe fewest replicas for {saved.slo.words} (SIMULATED, at the slow end of the range):")
    print_table(
        ("change", "hit rate at peak", "replicas", "GPUs", "$ a month", "saves replicas", "saves $ a month"),
        (
            (
                each.change,
                _percent(each.hit_rate),
                each.replicas,
                each.gpus,
                _dollars(each.usd_per_month),
                each.saves_replicas,
                _dollars(each.saves_usd_per_month),
            )
            for each in saved.options
        ),
    )
    for each in saved.options:
        if each.reason:
            say(f"{each.change}: {each.reason}")
    if sized := [each for each in saved.options if each.replicas]:
        best = min(sized, key=lambda each: (each.replicas, len(each.flags)))
        flags = " ".join(
            f"--{name.replace('_', '-')}{'' if value is True else f' {value}'.removesuffix('.0')}"
            for name, value in best.flags.items()
        )
        say(f"\nFewest replicas: {best.change} ({flags})." if flags else "\nNo change saves a replica.")


def _dollars(usd: float | None) -> int | None:
    return None if usd is None else round(usd)
