"""The commands that each run one job. Their options are the fields of its request."""

import os
import sys

from pydantic import Field

from tracefit import analysis
from tracefit.analysis.document.result import Result
from tracefit.analysis.jobs import requests
from tracefit.analysis.jobs.job import Request
from tracefit.analysis.jobs.requests import ServerDescription
from tracefit.flows.cli.app import ANSWER, MEASURE, PLAN, STORE, TRAFFIC, WATCH, Common
from tracefit.flows.cli.options import command
from tracefit.flows.cli.output import log_diagnostics, print_json, say
from tracefit.replay.core.errors import InputError


@command(requests.FitRequest, TRAFFIC)
def fit(request: requests.FitRequest, common: Common) -> Result:
    """Fit a profile to a trace, and show how well it fits.

    With a model and a GPU, the trace and three copies of it are also simulated side by side.

    Example: `tracefit fit prod --out prod.profile.json --model llama-3.1-8b --gpu H100-SXM --replicas 8`
    """
    return analysis.fit(common.store, request)


@command(requests.SynthRequest, TRAFFIC)
def synth(request: requests.SynthRequest, common: Common) -> Result:
    """Make a new trace from profiles, or from a plain shape.

    Example: `tracefit synth prod --name next-year --growth 3 --duration 1h`
    """
    from tracefit.analysis.traffic.synth import synth

    return synth(common.store, request)


@command(requests.CacheRequest, TRAFFIC)
def cache(request: requests.CacheRequest, common: Common) -> Result:
    """Show what a prefix cache is worth on a trace: its hit rate at every size.

    With a model and a GPU, also what an fp8 cache, CPU offload or another router would save.

    Example: `tracefit cache prod.csv --model llama-3.1-8b --gpu H200 --replicas 8 --ttft-ms 3000`
    """
    return analysis.cache(common.store, request)


@command(requests.SimulateRequest, PLAN)
def simulate(request: requests.SimulateRequest, common: Common) -> Result:
    """Run a trace on a simulated vLLM, and store every token's time.

    Example: `tracefit simulate prod.csv --model llama-3.1-8b --gpu H100-SXM --max-num-seqs 128 --speed 2`
    """
    return analysis.simulate(common.store, request)


@command(requests.KvRequest, PLAN)
def kv(request: requests.KvRequest, common: Common) -> Result:
    """Show a GPU's memory budget, and whether a shape or a trace fits the KV cache.

    Example: `tracefit kv --model llama-3.1-8b --gpu H100-SXM --shape 1000/1000`
    """
    result = analysis.kv(common.store, request)
    log_diagnostics([result.message] if common.json and result.message else ())
    return result


@command(requests.CalibrateRequest, PLAN, rare=["calibration"])
def calibrate(request: requests.CalibrateRequest, common: Common) -> Result:
    """Fit the simulator's step time to your own measurements.

    Give the model, the GPU and the flags where a source does not record them.

    Example: `tracefit calibrate prod.csv --model llama-3.3-70b --gpu H100 --tensor-parallel-size 4
    --replicas 12 --window busiest:10m --out h100.json`
    """
    return analysis.calibrate(common.store, request)


@command(requests.ReplayRequest, MEASURE)
def replay(request: requests.ReplayRequest, common: Common) -> Result:
    """Replay a trace once on a live server, and store every token's time.

    Example: `tracefit replay prod.csv --url http://127.0.0.1:8000 --window busiest:10m --price 2.50`
    """
    return analysis.replay(common.store, request)


@command(requests.CompareRequest, MEASURE)
def compare(request: requests.CompareRequest, common: Common) -> Result:
    """Give the verdict of a stored experiment, of two runs, or of throughputs that were measured elsewhere.

    Example: `tracefit compare batching --price 1.39`, or `tracefit compare RUN_ID RUN_ID`
    """
    return analysis.compare(common.store, request)


@command(requests.CheckRequest, WATCH)
def check(request: requests.CheckRequest, common: Common) -> Result:
    """Replay a trace and judge it against earlier runs of it on this server. Exits 1 on a regression.

    Keep the trace and the options the same, or a new history starts.

    Example: `tracefit check reference --url http://127.0.0.1:8000 --concurrency 8 --limit 100`
    """
    return analysis.check(common.store, request)


@command(requests.ExplainRequest, ANSWER)
def explain(request: requests.ExplainRequest, common: Common) -> Result:
    """Say when the SLO was missed, why, through whose load, and what would have prevented it.

    Example: `tracefit explain prod.csv --model llama-3.1-8b --gpu H100-SXM --replicas 2 --ttft-ms 500`
    """
    return analysis.explain(common.store, request)


@command(requests.ReportRequest, ANSWER)
def report(request: requests.ReportRequest, common: Common) -> Result:
    """Write one offline HTML page: the answer, why to trust it, and the charts.

    Example: `tracefit report batching --out batching.html`
    """
    return analysis.report(common.store, request)


@command(requests.ExportRequest, ANSWER)
def export(request: requests.ExportRequest, common: Common) -> Result:
    """Copy the store's views for analysts on other machines, or write a trace for other tools.

    Example: `tracefit export --out results.duckdb`, or `tracefit export prod --out prod.jsonl`
    """
    return analysis.export(common.store, request)


@command(requests.SyncRequest, STORE)
def sync(request: requests.SyncRequest, common: Common) -> Result:
    """Exchange changes with a store on object storage, which other machines may sync with too.

    Example: `tracefit sync s3://bucket/tracefit`
    """
    return analysis.sync(common.store, request)


class EmulateRequest(Request):
    port: int | None = Field(None, ge=0, le=65_535)
    """The port, or 0 for any free one. Default: 8000."""
    served_model_name: str | None = None
    """The name that clients ask for. Default: the model, as you wrote it."""
    server: ServerDescription = ServerDescription()


@command(EmulateRequest, PLAN)
def emulate(request: EmulateRequest, common: Common) -> int:
    """Serve the simulator in real time behind vLLM's HTTP API, on 127.0.0.1. VLLM_API_KEY is honoured.

    Example: `tracefit emulate --model llama-3.1-8b --gpu H100-SXM --port 8000 --max-num-seqs 64`
    """
    import asyncio

    if request.server.flags.get("host", "127.0.0.1") not in ("127.0.0.1", "localhost"):
        raise InputError("The emulator listens on 127.0.0.1 only. Drop --host.")
    fleet = request.server.fleet()
    log_diagnostics(fleet.warnings)

    from tracefit.replay.simulator.emulator.server import Emulator, serve

    line = fleet.replica.line
    names = (
        request.served_model_name or line.flags.get("served_model_name") or line.model or request.server.model
    )
    name = str(names[0] if isinstance(names, list) else names)
    port = line.flags.get("port", 8000) if request.port is None else request.port
    if not isinstance(port, int) or not 0 <= port < 65_536:
        raise InputError("The port of the serve line is none from 0 to 65535. Give one with --port.")

    def ready(url: str) -> None:
        if common.json:
            print_json({"url": url, "model": name, "source": "emulated"})
        else:
            say(
                f"EMULATING {name} at {url}. Nothing is computed; the times are the simulator's. Ctrl-C "
                "stops it."
            )
        sys.stdout.flush()

    asyncio.run(serve(Emulator(fleet, name, os.environ.get("VLLM_API_KEY")), port, ready))
    return 0
