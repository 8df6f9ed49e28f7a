"""What `tracefit reap` and its flow share. It needs neither Prefect nor a store."""

import os
from pathlib import Path

from tracefit.analysis.experiments.ledger import ledger_if_any
from tracefit.flows.prefect_server import read_secret
from tracefit.replay.core.errors import InputError
from tracefit.replay.rental.commands import Commands
from tracefit.replay.rental.reaping import Reaped, reap, reap_provisioned
from tracefit.replay.rental.runpod import ACCOUNTS


def reap_everywhere(
    provider: str, key_name: str | None, owner: str | None, store: Path | None, *, dry_run: bool
) -> list[Reaped]:
    """The machines of the user's own commands, and those of `provider` unless only the former are in use."""
    if provider not in (*ACCOUNTS, Commands.name):
        raise InputError(
            f"There is no provider {provider!r}. Choose from {', '.join([*ACCOUNTS, Commands.name])}."
        )
    ledger = ledger_if_any(store)
    findings = reap_provisioned(ledger, owner, dry_run=dry_run) if ledger else []
    if kind := ACCOUNTS.get(provider):
        used = {row.provider for row in ledger.rows()} if ledger else set()
        if key_name or used != {Commands.name} or os.environ.get(kind.key_variable):
            account = kind(read_secret(key_name or kind.key_variable))
            findings += reap(account, ledger, owner, dry_run=dry_run)
    return findings
