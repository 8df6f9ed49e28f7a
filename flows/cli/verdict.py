"""How an experiment's outcome is shown."""

import logging

import polars as pl

from tracefit.analysis.comparison import wording
from tracefit.analysis.experiments.outcome import Outcome
from tracefit.flows.cli.output import print_json, print_table, say

log = logging.getLogger(__name__)

_MOST_CELLS = 3  # with more, the table of cells says it better than a comparison in each
_LATENCY = "ttft_p50_ms ttft_p99_ms tpot_p50_ms tpot_p99_ms"
_COLUMNS = {
    "sweep": f"config workload load output_tok_s {_LATENCY} usd_per_m_output slo_attainment is_knee is_best",
    "shape_map": (
        f"config shape load traffic_share {_LATENCY} output_tok_s peak_kv_usage preemptions "
        "usd_per_m_output meets_slo"
    ),
    "batching": (
        "config workload batching chunked_prefill ttft_p50_ms ttft_p99_ms worst_gap_p50_ms "
        "worst_gap_p99_ms preemptions overloaded"
    ),
    "capacity": (
        "config workload speed request_s usd_per_m_output usd_per_m_output_low usd_per_m_output_high "
        "split_usd_per_m_input split_usd_per_m_output"
    ),
}


def shown_columns(view: str, table: pl.DataFrame) -> pl.DataFrame:
    """The columns of a view that fit a screen, without those that are empty or name the only workload."""
    return table.select(
        name
        for name in _COLUMNS[view].split()
        if table[name].count()
        and not (name in ("workload", "config") and table[name].n_unique() == 1 < table.height)
    )


def show_outcome(outcome: Outcome, as_json: bool) -> None:
    """Print the verdict, and log the warnings."""
    for warning in outcome.warnings:
        log.warning("%s", warning)
    if as_json:
        print_json(outcome.as_json())
        return
    for view, table in outcome.tables.items():
        source = table["source"][0]
        say(f"\n{outcome.experiment}: {view} ({source if source == 'measured' else source.upper()})")
        shown = shown_columns(view, table)
        print_table(shown.columns, shown.iter_rows())
    cells = wording.cells_of(outcome.comparisons)
    if len(cells) > _MOST_CELLS:
        say(f"\nThe `comparisons` view has each config against the baseline in all {len(cells)} cells.")
    else:
        for title, rows in cells.items():
            say(f"\n{title}")
            print_table(wording.TABLE_COLUMNS, wording.table(rows))
            if len(answers := wording.answers(rows)) <= _MOST_CELLS:
                say("\n" + "\n".join(answers))
    if cautions := wording.cautions(outcome.comparisons):
        say("\nNot decision-eligible:\n" + "\n".join(f"- {caution}" for caution in cautions))
    elif outcome.comparisons:
        say("\nDecision-eligible. The interval covers machine noise on these requests, not other traffic.")
