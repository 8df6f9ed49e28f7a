"""`tracefit fit`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from tracefit.flows.cli.app import COMMON, TRAFFIC, Common, app
from tracefit.flows.cli.engine import NO_HARDWARE, VLLM_DEFAULTS, EngineOptions, Hardware
from tracefit.flows.cli.output import cell, log_diagnostics, print_json, print_table, say

if TYPE_CHECKING:
    from tracefit.analysis.traffic.fitting import Fitted
    from tracefit.analysis.traffic.likeness import Likeness


@app.command(group=TRAFFIC)
def fit(
    trace: str,
    /,
    *,
    out: Path | None = None,
    since: str | None = None,
    until: str | None = None,
    log_model: str | None = None,
    tables_only: bool = False,
    hardware: Hardware = NO_HARDWARE,
    engine: EngineOptions = VLLM_DEFAULTS,
    common: Common = COMMON,
) -> None:
    """Fit a profile to a trace, and show how well it fits.

    With a model and a GPU, the trace and three copies of it are also simulated side by side.

    Example: `tracefit fit prod --out prod.profile.json --model llama-3.1-8b --gpu H100-SXM --replicas 8`

    Parameters
    ----------
    trace
        A stored trace or a log file.
    out
        Also write the profile to this file. It holds no name, id, date or logged row, so it can be shared.
    since
        Fit only requests from this time on: a date and time, or an age such as 1d.
    until
        Fit only requests before this time.
    log_model
        Fit only the requests that the log has under this model's name, or under several: a,b or '*'.
    tables_only
        Keep only tables of lengths, and no model sessions. Copies then lose the prefix tree.
    """
    from tracefit.analysis.store.traces import resolve_version
    from tracefit.analysis.traffic.fitting import fit_trace, load_to_fit

    deployment = hardware.deployment(engine.given) if hardware != NO_HARDWARE or engine.given else None
    store = common.open()
    chosen = load_to_fit(
        store,
        *resolve_version(store, trace),
        since,
        until,
        log_model=log_model,
        served=deployment and deployment.log_names,
    )
    log_diagnostics(chosen.warnings)
    fitted = fit_trace(store, chosen, tables_only=tables_only)
    if out:
        out.write_text(fitted.profile.to_json(), encoding="utf-8")
    checked = None
    if deployment:
        from tracefit.analysis.traffic.likeness import likeness

        checked = likeness(chosen, fitted.profile, deployment)
        log_diagnostics(checked.warnings)
    if common.json:
        print_json(fitted.row | asdict(fitted.quality) | {"out": out, "check": checked and asdict(checked)})
    else:
        show_fit(fitted)
        if checked:
            _show_check(checked)


def _show_check(checked: "Likeness") -> None:
    say("\nThe trace and its copies, SIMULATED side by side:")
    names = ("source", *(f"copy, --seed {seed}" for seed in range(len(checked.copies))))
    print_table(
        ("traffic", "hit rate", "p50 TTFT ms", "p95 TTFT ms", "p95 end-to-end ms"),
        (
            (name, f"{each.hit_rate:6.1%}", each.ttft_p50_ms, each.ttft_p95_ms, each.e2e_p95_ms)
            for name, each in zip(names, (checked.source, *checked.copies), strict=True)
        ),
    )
    say(f"Within 5 points of the hit rate and 15% of p95 TTFT: {'yes' if checked.alike else 'no'}")


def show_fit(fitted: "Fitted") -> None:
    """Print a fit's figures, its error and its drift."""
    row, profile, quality = fitted.row, fitted.profile, fitted.quality
    pace = "with no times"
    if row["requests_per_s"]:
        pace = f"at {cell(row['requests_per_s'])} a second; gap CV {row['gap_cv']:.2f} (Poisson has 1)"
    say(f"{row['trace']}: {row['requests']:,} requests {pace}\n")
    figures = ("mean", "p50", "p90", "p99", "max")
    sides = ("prompt", "output")
    print_table(
        ("tokens", *figures), ([side, *(row[f"{side}_{name}"] for name in figures)] for side in sides)
    )
    say(
        "\nPrefix reuse: "
        f"{f'{profile.prefixes.reuse:.1%} of prompt tokens' if profile.prefixes else 'unknown'}"
    )
    if sessions := profile.sessions:
        turns = sessions.share * profile.requests / sessions.turns.count
        say(f"Sessions: {sessions.turns.count:,}, of {turns:.1f} turns on average")
    if sample := profile.conversations:
        say(
            f"The profile keeps the prefix tree of {max(sample.session) + 1:,} "
            f"{'' if sessions else 'inferred '}sessions with {len(sample.session):,} requests, whose lengths "
            "and gaps are changed at random. --tables-only leaves them out."
        )
    if (halves := quality.halves) is None:
        say("\nThere are too few requests to judge the fit.")
        return
    say("\nKS distance (0 is a perfect match). The floor is the distance between two random halves.")
    drifts = {"prompt": round(halves.prompt_ks, 3), "output": round(halves.output_ks, 3), "joint": None}
    print_table(
        ("length", "held-out error", "noise floor", "drift between halves"),
        ([key, round(s.error, 3), round(s.floor, 3), drifts[key]] for key, s in quality.held_out.items()),
    )
    if halves.moved:
        say(
            f"The traffic drifts by more than chance ({halves.noise_ks:.3f}): in its later half, "
            "mean prompts "
            f"change by {halves.prompt_mean_change_pct:+.0f}% and outputs by "
            f"{halves.output_mean_change_pct:+.0f}%."
        )
    if quality.named:
        say("\nThe nearest named distributions, for quoting. The profile does not use them.")
        print_table(
            ("series", "distribution", "KS distance"),
            ([key, str(named), round(named.ks, 3)] for key, named in quality.named.items()),
        )
