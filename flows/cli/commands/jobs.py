"""The commands that each run one job. Their options are the fields of its request."""

from tracefit import analysis
from tracefit.analysis.document.result import Result
from tracefit.analysis.jobs import requests
from tracefit.flows.cli.app import ANSWER, MEASURE, PLAN, STORE, TRAFFIC, WATCH, Common
from tracefit.flows.cli.options import command
from tracefit.flows.cli.output import log_diagnostics


@command(requests.FitRequest, TRAFFIC)
def fit(request: requests.FitRequest, common: Common) -> Result:
    """Fit a profile to a trace, and show how well it fits.

    With a model and a GPU, the trace and three copies of it are also simulated side by side.

    Example: `tracefit fit prod --out prod.profile.json --model llama-3.1-8b --gpu H100-SXM --replicas 8`
    """
    return analysis.fit(common.store, request)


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
