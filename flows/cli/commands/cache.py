"""`tracefit cache`."""

import logging
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter, validators

from tracefit.flows.cli.app import COMMON, EVERY_REQUEST, Common, SelectionOptions, app
from tracefit.flows.cli.output import print_json, print_table, say
from tracefit.replay.errors import InputError
from tracefit.replay.workload.spans import duration_text

if TYPE_CHECKING:
    from tracefit.analysis.cache.curves import Figures
    from tracefit.replay.workload.curve import CacheCurve

log = logging.getLogger(__name__)
_BAR, _TENANTS_SHOWN, _SIZES_BY_TENANT = 30, 20, 4
_BASES = {
    "hashes": "the log's prefix hashes",
    "sessions": "the log's sessions",
    "cached_tokens": "the log's cached tokens",
    "prefix_reuse": "--prefix-reuse",
}


@app.command
def cache(
    trace: str,
    /,
    *,
    cache_tokens: Annotated[tuple[int, ...], Parameter(validator=validators.Number(gte=0, lte=10**15))] = (),
    reuse_from: Literal["hashes", "sessions", "cached_tokens"] | None = None,
    selection: SelectionOptions = EVERY_REQUEST,
    common: Common = COMMON,
) -> None:
    """Show what a prefix cache is worth on a trace: its hit rate at every size.

    Example: `tracefit cache prod.csv --cache-tokens 500000 --cache-tokens 2000000`

    Parameters
    ----------
    trace
        A stored trace or a log file.
    cache_tokens
        Show the hit rate at this size. Repeat it for several. Default: the whole curve.
    reuse_from
        What tells which prompts repeat. Default: hashes, else cached tokens, else sessions.
    """
    from tracefit.analysis.cache.curves import figures, save_curve
    from tracefit.analysis.store.loading import load_workload
    from tracefit.analysis.store.traces import resolve_version
    from tracefit.replay.workload.curve import cache_curve, rebuilt_from

    if reuse_from and selection.prefix_reuse is not None:
        raise InputError("Give --reuse-from or --prefix-reuse, not both.")
    store = common.open()
    name, version = resolve_version(store, trace)
    workload = load_workload(store, name, version, selection)
    workload = rebuilt_from(workload, reuse_from) if reuse_from else workload
    curve = cache_curve(workload)
    found = figures(curve, sorted({*curve.sizes(), *cache_tokens}))
    save_curve(store, workload, version, found)
    shown = set(cache_tokens or (curve.sizes() if common.json else curve.sizes(an_octave=1)))
    whole, *tenants = (
        replace(each, curve=[at for at in each.curve if at.cache_tokens in shown]) for each in found
    )
    for warning in curve.warnings:
        log.warning("%s", warning)
    if common.json:
        about = {"trace": name, "workload": workload.label, "basis": curve.basis, "requests": curve.requests}
        print_json(
            about
            | {key: value for key, value in asdict(whole).items() if key != "tenant"}
            | {"logged_hit_rate": curve.logged_hit_rate, "tenants": [*map(asdict, tenants)]}
            | {"warnings": curve.warnings}
        )
    else:
        _show_curve(name, curve, whole)
        _show_reuse(whole, tenants)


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
