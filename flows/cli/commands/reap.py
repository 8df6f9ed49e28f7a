"""`tracefit reap`."""

from contextlib import nullcontext
from dataclasses import asdict

from tracefit.flows.cli.app import COMMON, Common, app
from tracefit.flows.cli.output import print_json, print_table, say


@app.command
def reap(
    *,
    provider: str = "runpod",
    provider_key: str | None = None,
    owner: str | None = None,
    dry_run: bool = False,
    common: Common = COMMON,
) -> int:
    """Delete the machines that tracefit leased and whose lease is over. It needs no store.

    Example: `tracefit reap --dry-run`

    Parameters
    ----------
    provider
        Where the machines are rented.
    provider_key
        The name of the account's key: an environment variable, or prefect:BLOCK. Default: RUNPOD_API_KEY.
    owner
        Whose machines. Default: $TRACEFIT_OWNER, else your user name.
    dry_run
        Only list them.
    """
    from tracefit.analysis.rental import reaping
    from tracefit.flows.prefect_server import prefect_api
    from tracefit.flows.secrets import open_provider

    with prefect_api() if (provider_key or "").startswith("prefect:") else nullcontext():
        account = open_provider(provider, provider_key)
    findings = reaping.reap(account, reaping.store_if_any(common.store), owner, dry_run=dry_run)
    if common.json:
        print_json([asdict(finding) for finding in findings])
    elif findings:
        columns = ("machine", "price_per_hour", "action", "reason")
        print_table(columns, ([getattr(finding, name) for name in columns] for finding in findings))
    else:
        say(f"{provider} has no machine that tracefit leased.")
    return int(any(finding.action == "failed" for finding in findings))
