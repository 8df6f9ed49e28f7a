"""The reap flow. Schedule it wherever machines are rented."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from prefect import flow

from tracefit.analysis.rental.reaping import Finding, reap, store_if_any
from tracefit.flows.artifacts import logging_to_prefect, publish_table
from tracefit.flows.retries import retried
from tracefit.flows.secrets import open_provider
from tracefit.replay.errors import RunError

log = logging.getLogger(__name__)


@flow(name="tracefit-reap")
def reap_flow(
    provider: str = "runpod",
    provider_key: str | None = None,
    owner: str | None = None,
    dry_run: bool = False,
    store: Path | None = None,
) -> list[dict[str, Any]]:
    """Delete the machines that tracefit leased and whose lease is over. It needs no store.

    Args:
        provider: Where the machines are rented.
        provider_key: The NAME of the account's key: an environment variable, or prefect:BLOCK.
        owner: Whose machines. Default: $TRACEFIT_OWNER, else the user's name.
        dry_run: Only list them.
        store: The store's folder. Default: $TRACEFIT_STORE, else ./tracefit-store.
    """
    with logging_to_prefect():
        account = open_provider(provider, provider_key)
        found: dict[str, Finding] = {}  # over all attempts

        def attempt() -> None:
            findings = reap(account, store_if_any(store), owner, dry_run=dry_run)
            for finding in findings:
                found[finding.machine] = finding
                log.info("%s: %s; %s", finding.machine, finding.action, finding.reason)
            if failed := [finding.machine for finding in findings if finding.action == "failed"]:
                raise RunError(f"Could not delete {', '.join(failed)}. Do it in {provider}'s console.")

        retried("reap", attempt)
        rows = [asdict(finding) for finding in found.values()]
        publish_table(rows, "Machines that tracefit leased", "reap")
        return rows
