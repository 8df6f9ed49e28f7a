"""`tracefit doctor`. A check is a function in `_CHECKS`, from the command's options to its findings."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated

from cyclopts import Parameter

from tracefit.flows.cli.app import COMMON, START, Common, app
from tracefit.flows.cli.output import print_json, say
from tracefit.replay.core.errors import TracefitError, attempt

_USUAL_KEYS = {
    "RUNPOD_API_KEY": "to rent from RunPod",
    "HF_TOKEN": "for gated models",
    "VLLM_API_KEY": "if your server asks for a key",
}


@dataclass(frozen=True)
class Finding:
    check: str
    ok: bool
    message: str  # of a problem: what was seen, and the remedy
    set_up: bool = True


def _not_set_up(check: str, message: str) -> Finding:
    return Finding(check, True, message, set_up=False)


def _tried(check: str, work: Callable[[], str]) -> Finding:
    found = attempt(check, work)
    return Finding(check, found.status != "failed", found.detail)


@dataclass(frozen=True)
class DoctorOptions:
    accept_loss: bool = False
    """Go on without the stored rows that cannot be repaired. Runs and traces that lost any will say so."""
    key: tuple[str, ...] = ()
    """The name of a secret that must be there: an environment variable, or prefect:BLOCK."""
    url: str | None = None
    """Also check this server, with one small request. The options below are those of `replay`."""
    model: str | None = None
    api_key_env: str | None = None
    header: tuple[str, ...] = ()
    header_env: tuple[str, ...] = ()
    metrics_url: tuple[str, ...] = ()
    tokenizer: str | None = None


def _store(options: DoctorOptions, common: Common) -> Iterator[Finding]:
    from tracefit.analysis.store.migrate import NoStore
    from tracefit.analysis.store.upkeep import accept_loss, examine

    try:
        store = common.open(create=False)
    except NoStore as error:
        yield _not_set_up("store", str(error))
        return
    problems = examine(store)
    if problems and options.accept_loss:
        accept_loss(store)
        yield from (
            Finding("store", True, f"Accepted: {problem.partition('. ')[0]}.") for problem in problems
        )
        problems = examine(store)
    yield from (Finding("store", False, problem) for problem in problems)
    if not problems:
        yield Finding("store", True, f"{store.root} is whole: {len(store.parts()):,} parts.")


def _ssh(options: DoctorOptions, common: Common) -> Iterator[Finding]:
    if not (program := shutil.which("ssh")):
        yield _not_set_up(
            "ssh", "There is no ssh. Install OpenSSH's client to use the ssh and runpod backends."
        )
        return
    # -G reads the user's config and connects to nobody.
    read = subprocess.run(
        [program, "-G", "localhost"], capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    broken = f"ssh cannot read its config. Correct it: {read.stderr.strip()}"
    yield Finding("ssh", not read.returncode, broken if read.returncode else f"{program} reads its config.")


def _keys(options: DoctorOptions, common: Common) -> Iterator[Finding]:
    from tracefit.flows.prefect_server import read_secret_outside_a_flow

    def usable(name: str) -> str:
        read_secret_outside_a_flow(name)
        return f"{name} is set."

    for name in dict.fromkeys((*options.key, *_USUAL_KEYS)):
        if name in options.key or os.environ.get(name):
            yield _tried("keys", partial(usable, name))
        else:
            yield _not_set_up("keys", f"{name} is not set. Set it {_USUAL_KEYS[name]}.")


def _prefect(options: DoctorOptions, common: Common) -> Iterator[Finding]:
    from tracefit.flows.prefect_server import has_prefect_server, prefect_api

    def answers() -> str:
        with prefect_api():
            return "The server of PREFECT_API_URL answers."

    unset = "PREFECT_API_URL is not set, so each flow starts a temporary server. Set it to schedule flows."
    yield _tried("prefect", answers) if has_prefect_server() else _not_set_up("prefect", unset)


def _server(options: DoctorOptions, common: Common) -> Iterator[Finding]:
    if not options.url:
        return
    from tracefit.analysis.experiments.replay import connection_of
    from tracefit.analysis.jobs.requests import LiveServerOptions
    from tracefit.replay.runs import diagnostics
    from tracefit.replay.servers.live import CheckedServer

    given = {name: value for name, value in asdict(options).items() if name in LiveServerOptions.model_fields}
    server = LiveServerOptions(**given, stall_timeout_s=60)
    try:
        info = CheckedServer(*connection_of(server), server).info()
    except TracefitError as error:
        yield Finding("server", False, str(error))
        return
    engine = " ".join(filter(None, (info.engine, info.engine_version)))
    cache = f", with a cache of {info.kv_tokens:,} tokens" if info.kv_tokens else ""
    yield Finding(
        "server", True, f"{info.endpoint} serves {info.model} on {info.replicas} × {engine}{cache}."
    )
    yield from (Finding("server", not diagnostics.TRIAL_FAILED.among([each]), each) for each in info.warnings)


_CHECKS: list[Callable[[DoctorOptions, Common], Iterator[Finding]]] = [_store, _ssh, _keys, _prefect, _server]
_DEFAULTS = DoctorOptions()


@app.command(group=START)
def doctor(
    *, options: Annotated[DoctorOptions, Parameter(name="*")] = _DEFAULTS, common: Common = COMMON
) -> int:
    """Check the store, ssh, keys, Prefect and, with --url, a server. Exits 1 if a problem is left.

    It restores the damaged parts of the store that have a copy. What is merely not set up is no problem.

    Example: `tracefit doctor`
    """
    findings = [finding for check in _CHECKS for finding in check(options, common)]
    ok = all(finding.ok for finding in findings)
    if common.json:
        print_json({"ok": ok, "findings": [asdict(finding) for finding in findings]})
    else:
        for finding in findings:
            status = "PROBLEM" if not finding.ok else "ok" if finding.set_up else "not set up"
            say(f"{status:10} {finding.check}: {finding.message}")
    return int(not ok)
