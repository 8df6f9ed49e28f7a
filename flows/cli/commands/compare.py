"""`tracefit compare`."""

from pathlib import Path

from tracefit.flows.cli.app import COMMON, MEASURE, Common, app
from tracefit.replay.core.errors import InputError

_MOST_PRICE = 1_000_000


@app.command(group=MEASURE)
def compare(
    experiment: str, /, *, price: float | None = None, execution: int | None = None, common: Common = COMMON
) -> None:
    """Give the verdict of a stored experiment, or of throughputs that were measured elsewhere.

    Example: `tracefit compare batching --price 1.39`

    Parameters
    ----------
    experiment
        An experiment's name, or a CSV file with the columns config and output_tok_s, a row a position, in
        order.
    price
        $ an hour for the whole server, in place of the stored price.
    execution
        Which execution of the experiment. Default: the latest.
    """
    from tracefit.analysis.comparison.compare import compare_figures
    from tracefit.analysis.comparison.figures_file import read_figures
    from tracefit.analysis.experiments.outcome import Outcome, outcome_of
    from tracefit.flows.cli.verdict import show_outcome

    if price is not None and not 0 < price <= _MOST_PRICE:
        raise InputError(
            f"--price must be above 0 and at most {_MOST_PRICE:,}: $ an hour for the whole server."
        )
    path = Path(experiment)
    if path.suffix.lower() == ".csv" and not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    if path.is_file():
        outcome = Outcome(path.stem, None, compare_figures(path.stem, *read_figures(path), price), {}, [])
    else:
        outcome = outcome_of(common.open(create=False), experiment, execution, price)
    show_outcome(outcome, common.json)
