"""What `tracefit reap` and its flow share. It needs neither Prefect nor a store."""

import os
from pathlib import Path

from tracefit.analysis.experiments.ledger import ledger_if_any
from tracefit.flows.secrets import read_secret
from tracefit.replay.backends import backends
from tracefit.replay.core.errors import InputError
from tracefit.replay.rental.commands import Commands
from tracefit.replay.rental.reaping import Finding, reap, reap_provisioned


def reap_everywhere(
    provider: str, key_name: str | None, owner: str | None, store: Path | None, *, dry_run: bool
) -> list[Finding]:
    """The machines of the user's own commands, and those of `provider` unless only the former are in use."""
    accounts = {kind: backend for kind, backend in backends().items() if backend.key_variable}
    if provider not in (*accounts, Commands.name):
        raise InputError(
            f"There is no provider {provider!r}. Choose from {', '.join([*accounts, Commands.name])}."
        )
    ledger = ledger_if_any(store)
    findings = reap_provisioned(ledger, owner, dry_run=dry_run) if ledger else []
    if backend := accounts.get(provider):
        used = {row.provider for row in ledger.rows()} if ledger else set()
        if key_name or used != {Commands.name} or os.environ.get(str(backend.key_variable)):
            account = backend.account(read_secret(key_name or str(backend.key_variable)))
            findings += reap(account, ledger, owner, dry_run=dry_run)
    return findings
