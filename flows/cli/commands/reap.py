"""`tracefit reap`."""

from contextlib import nullcontext
from dataclasses import asdict

from tracefit.flows.cli.app import COMMON, WATCH, Common, app
from tracefit.flows.cli.output import print_json, print_table, say
from tracefit.replay.core.errors import InputError


@app.command(group=WATCH)
def reap(
    *,
    provider: str = "runpod",
    provider_key: str | None = None,
    owner: str | None = None,
    dry_run: bool = False,
    forget: str | None = None,
    common: Common = COMMON,
) -> int:
    """Delete the machines that tracefit leased and whose lease is over. It needs no store.

    Example: `tracefit reap --dry-run`

    Parameters
    ----------
    provider
        Where the machines are rented. Those of a provision command are always reaped too.
    provider_key
        The name of the account's key: an environment variable, or prefect:BLOCK. Default: RUNPOD_API_KEY.
    owner
        Whose machines. Default: $TRACEFIT_OWNER, else your user name.
    dry_run
        Only list them.
    forget
        End this lease without deleting anything, once you have made sure that its machine is gone.
    """
    from tracefit.flows.prefect_server import prefect_api
    from tracefit.flows.reaping import reap_everywhere

    if forget:
        _forget(forget, common)
    with prefect_api() if (provider_key or "").startswith("prefect:") else nullcontext():
        findings = reap_everywhere(provider, provider_key, owner, common.store, dry_run=dry_run)
    if common.json:
        print_json([asdict(finding) for finding in findings])
    elif findings:
        columns = ("machine", "price_per_hour", "action", "reason")
        print_table(columns, ([getattr(finding, name) for name in columns] for finding in findings))
    else:
        say("There is no machine that tracefit leased.")
    return int(any(finding.action == "failed" for finding in findings))


def _forget(name: str, common: Common) -> None:
    from tracefit.analysis.experiments.ledger import StoreLedger
    from tracefit.replay.rental.leases import Lease

    lease = Lease(StoreLedger(common.open(create=False)), name)
    if not (row := lease.row()) or row.ended_at:
        raise InputError(f"The store has no open lease {name}. `tracefit reap --dry-run` lists them.")
    lease.end_unseen(row.deadline)
