"""How an experiment's outcome is shown."""

from tracefit.analysis.comparison import wording
from tracefit.analysis.experiments.outcome import Outcome, shown_columns
from tracefit.flows.cli.output import log_diagnostics, print_json, print_table, say

_MOST_CELLS = 3  # with more, the table of cells says it better than a comparison in each


def show_outcome(outcome: Outcome, as_json: bool, **more: object) -> None:
    """Print the verdict, and log the warnings. `more` is added to the JSON."""
    log_diagnostics(outcome.warnings)
    if as_json:
        print_json(outcome.as_json() | more)
        return
    for view, table in outcome.tables.items():
        source = table["source"][0]
        say(f"\n{outcome.experiment}: {view} ({source if source == 'measured' else source.upper()})")
        shown = shown_columns(view, table)
        print_table(shown.columns, shown.iter_rows())
    for sentence in wording.headline(outcome.tables):
        say(f"\n{sentence}")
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
