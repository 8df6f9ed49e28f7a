"""`tracefit watch`."""

from tracefit import analysis
from tracefit.analysis.document.result import Result
from tracefit.analysis.watching.question import WatchRequest
from tracefit.flows.cli.app import WATCH, Common
from tracefit.flows.cli.commands.plan import RARE
from tracefit.flows.cli.options import command

_REFUSED = ("since", "window", "limit", "fraction", "growth", "speed")


@command(WatchRequest, WATCH, rare={*RARE, *_REFUSED})
def watch(request: WatchRequest, common: Common) -> Result:
    """Plan for yesterday's traffic, and say what has changed and when today's fleet runs out.

    It takes the options of `plan`, and exits 1 if something needs attention. --until ends the day at another
    time than the last midnight, UTC.

    Example: `tracefit watch prod --model qwen3-32b --ttft-ms 2000 --tpot-ms 50 --current "4xH100 -tp 2"`
    """
    return analysis.watch(common.store, request)
