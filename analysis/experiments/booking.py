"""What an execution asks of its backend, given what the store knows of earlier attempts."""

from collections.abc import Sequence

from tracefit.analysis.experiments.estimate import position_seconds
from tracefit.analysis.experiments.ledger import StoreLedger
from tracefit.analysis.experiments.schedule import Experiment
from tracefit.analysis.store import Store
from tracefit.replay.backends.backend import Booking, ReadSecret
from tracefit.replay.core.prices import usd
from tracefit.replay.servers.config import Config

_OURS = "WHERE r.experiment = ? AND r.execution = ?"
# An interrupted run's end was recorded when it was found, which may have been days later.
_USED = f"""
SELECT r.price_per_hour, r.setup_s + CASE WHEN r.status = 'interrupted'
    THEN coalesce(e.duration_s, 0) ELSE coalesce(epoch(r.ended_at) - epoch(r.started_at), 0) END
FROM runs AS r LEFT JOIN parts.run_ends AS e USING (run_id) {_OURS}
"""
_RENTED_GPUS = f"""
SELECT DISTINCT r.config, l.gpu
FROM execution_runs AS r JOIN parts.run_starts AS s USING (run_id) JOIN leases AS l ON l.lease = s.machine
{_OURS}
"""


def booking_of(
    store: Store,
    experiment: Experiment,
    execution: int,
    starts: Sequence[Config],
    read_secret: ReadSecret,
    *,
    resumed: bool = False,
) -> Booking:
    """`starts` are the configs that will be asked for, in order."""
    file, key = experiment.file, [experiment.file.name, execution]
    used = store.query(_USED, key).iter_rows() if file.budget else ()
    return Booking(
        file.name,
        execution,
        experiment.configs,
        [(config, position_seconds(experiment, config)) for config in starts],
        file.protocol,
        file.budget.max_usd if file.budget else None,
        StoreLedger(store),
        read_secret,
        spent_usd=sum(usd(price or 0, seconds or 0) for price, seconds in used),
        measured_on=dict(store.query(_RENTED_GPUS, key).iter_rows()) if experiment.backend.rents else {},
        resumed=resumed,
    )
