"""`tracefit demo`, `init` and `doctor`: a newcomer's first commands."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from tracefit import analysis
from tracefit.analysis.document.result import to_text
from tracefit.flows.cli.app import COMMON, START, Common, app
from tracefit.flows.cli.output import log_diagnostics, print_json, say
from tracefit.replay.core.errors import TracefitError, attempt

if TYPE_CHECKING:
    from tracefit.analysis.document.model import Document
    from tracefit.analysis.explanation.incidents import Explanation
    from tracefit.analysis.store import Store

_SAMPLES = Path(str(files("tracefit.sample_traces")))
_LATEST = (
    "experiment = 'demo' AND execution = (SELECT max(execution) FROM experiments WHERE experiment = 'demo')"
)
_QUERIES = {  # in --json
    "cost": "SELECT config, source, cost_basis, avg(usd_per_m_output) AS usd_per_m_output FROM run_summary",
    "preemption": (
        "SELECT config, source, request_id, basis, count(*) AS times, avg(stall_ms) AS stall_ms "
        "FROM preemptions"
    ),
    "kv_fit": (
        "SELECT config, source, kv_tokens, max(peak_kv_usage) AS peak_kv_usage, bool_and(fits) AS fits "
        "FROM kv_fit"
    ),
}
_COMPILE_EMULATOR = """
from tracefit.replay.simulator.fleet import Deployment
from tracefit.replay.simulator.emulator.engine import LiveEngine
LiveEngine(Deployment.from_flags("llama-3.1-8b", "H100-SXM", {}))"""
_COMPILE_S = 120
_NEXT = (
    'sql "SELECT config, slo_attainment, ttft_p95_ms, usd_per_m_output FROM run_summary"',
    "report demo --markdown",
    "init YOUR_LOG",
    "plan YOUR_LOG --model llama-3.1-8b --ttft-ms 1000 --tpot-ms 50",
)
_USUAL_KEYS = {
    "RUNPOD_API_KEY": "to rent from RunPod",
    "HF_TOKEN": "for gated models",
    "VLLM_API_KEY": "if your server asks for a key",
}


@app.command(group=START)
def demo(*, common: Common = COMMON) -> None:
    """Take a sample gateway log through an incident, a plan and a replay, with the emulator for a GPU.

    Example: `tracefit demo`
    """
    from tracefit.analysis.experiments.compare import outcome_of
    from tracefit.analysis.reports.writing import find_report, incident_report
    from tracefit.flows.prefect_server import prefect_api
    from tracefit.replay.servers.process import guarded

    store = common.open()
    with (
        ThreadPoolExecutor(1) as beside,
        guarded([sys.executable, "-P", "-c", _COMPILE_EMULATOR], {}) as compiling,
    ):
        simulated = beside.submit(_explain_and_plan, store)  # while Prefect's server starts
        with prefect_api():
            from tracefit.flows.experiment import experiment_flow

            explanation, plan = simulated.result()
            compiling.wait(_COMPILE_S)  # or the first server would do it, with the other core idle
            result = experiment_flow(_SAMPLES / "demo.toml", store.root)
    outcome = outcome_of(store, result["experiment"], result["execution"])
    incident, planned = incident_report(explanation), find_report(store, plan["plan_id"], "plan")
    pages = {"incident": incident.write(store), "plan": planned.write(store), "replay": result["report"]}
    log_diagnostics(dict.fromkeys([*explanation.warnings, *plan["warnings"], *outcome.warnings]))
    if common.json:
        answers = {
            key: store.query(f"{start} WHERE {_LATEST} GROUP BY ALL ORDER BY ALL").to_dicts()
            for key, start in _QUERIES.items()
        }
        story = {"explanation": explanation.as_json(), "plan": plan, "reports": pages}
        print_json(outcome.as_json() | {"report": result["report"]} | answers | story)
        return
    say("\n1. A gateway's log, invented for this demo (tracefit ingest)")
    say(incident.summary.facts["Traffic"])
    _show("2. What happened at 14:00? (tracefit explain)", incident.summary)
    _show("3. What is the cheapest fleet that keeps the SLO? (tracefit plan)", planned.summary)
    replayed = find_report(store, outcome.experiment, "experiment", outcome.execution)
    _show("4. Does it hold when the incident is replayed, interleaved? (tracefit run)", replayed.summary)
    say("\n5. The pages to forward (tracefit report)")
    for name, page in pages.items():
        say(f"  {name + ':':9} {page}")
    say("\nWhat to type next:")
    for words in _NEXT:
        say(f"  tracefit {words}{common.store_option}")


def _explain_and_plan(store: "Store") -> tuple["Explanation", dict[str, Any]]:
    """Today's fleet and the SLO are those of demo.toml."""
    from tracefit.analysis.planning.plan import plan_one
    from tracefit.analysis.store.traces import resolve_version

    trace, _ = resolve_version(store, _SAMPLES / "gateway.csv")
    asked = {
        "model": "llama-3.1-8b",
        "gpu_file": _SAMPLES / "demo_prices.toml",
        "ttft_ms": 500,
        "tpot_ms": 50,
    }
    explanation = analysis.explain(
        store, trace, **asked, gpu="H100-SXM", tensor_parallel_size=2, max_num_seqs=24
    )
    plan = plan_one(store, trace, **asked, current="1xH100-SXM --tensor-parallel-size 2 --max-num-seqs 24")
    return explanation, plan.as_json()


def _show(title: str, document: "Document") -> None:
    say(f"\n{title}\n{to_text(document, whole=False)}")


@app.command(group=START)
def init(
    log: str,
    /,
    *,
    model: str | None = None,
    gpu: str = "H100-SXM",
    log_model: str | None = None,
    out: Path | None = None,
    models: Path | None = None,
    common: Common = COMMON,
) -> None:
    """Write a commented experiment file for your log. It runs as it is, on the simulator.

    For a log of several models, and no --model, it writes models.toml for `plan --models` instead.

    Example: `tracefit init gateway.jsonl --model qwen3-32b`

    Parameters
    ----------
    log
        A log file or a stored trace.
    model
        A built-in name, a Hugging Face id, or a config.json. Default: llama-3.1-8b.
    gpu
        A built-in name.
    log_model
        The log's name for that model, or several: a,b or '*'. Default: the name that matches --model.
    out
        The file to write. Default: the log's name with .toml, in this folder.
    models
        Write this models file, however many models the log has.
    """
    from tracefit.analysis.cluster.models_file import write_models
    from tracefit.analysis.experiments.first_file import logged_models, write_first_file

    store = common.open()
    logged = logged_models(store, log)
    if is_cluster := bool(models) or (len(logged) > 1 and not (model or log_model)):
        write_models(logged, file := models or out or Path("models.toml"))
    else:
        file = write_first_file(store, log, model or "llama-3.1-8b", gpu, out, log_model)
    if common.json:
        print_json({"file": file})
    elif is_cluster:
        say(f"Wrote {file}. Put in each model's serve line and SLO, and then:")
        say(f"  tracefit plan {shlex.join([log, '--models', str(file)])}{common.store_option}")
    else:
        say(f"Wrote {file}. Put in your flags, price and SLO, and then:")
        say(f"  tracefit run {shlex.quote(str(file))}{common.store_option}")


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
    from tracefit.analysis.store.opening import NoStore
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
