"""`tracefit demo`."""

import shlex
from importlib.resources import files
from pathlib import Path

from tracefit.flows.cli.app import COMMON, START, Common, app
from tracefit.flows.cli.output import print_table, say

_LATEST = (
    "experiment = 'demo' AND execution = (SELECT max(execution) FROM experiments WHERE experiment = 'demo')"
)
_QUESTIONS = {
    "cost": (
        "What does a million output tokens cost?",
        "SELECT config, source, cost_basis, avg(usd_per_m_output) AS usd_per_m_output FROM run_summary",
    ),
    "preemption": (
        "Who was preempted, and for how long?",
        "SELECT config, source, request_id, basis, count(*) AS times, avg(stall_ms) AS stall_ms "
        "FROM preemptions",
    ),
    "kv_fit": (
        "Does the traffic fit the KV cache?",
        "SELECT config, source, kv_tokens, max(peak_kv_usage) AS peak_kv_usage, bool_and(fits) AS fits "
        "FROM kv_fit",
    ),
}


@app.command(group=START)
def demo(*, common: Common = COMMON) -> None:
    """Run the whole pipeline on a sample log, with the emulator instead of a GPU.

    Example: `tracefit demo`
    """
    from tracefit.analysis.experiments.outcome import outcome_of
    from tracefit.flows.cli.verdict import show_outcome
    from tracefit.flows.prefect_server import prefect_api

    store, samples = common.open(), Path(str(files("tracefit.sample_traces")))
    with prefect_api():
        from tracefit.flows.experiment import experiment_flow

        result = experiment_flow(samples / "demo.toml", store.root)
    outcome = outcome_of(store, result["experiment"], result["execution"])
    queries = {
        key: f"{start}\nWHERE {_LATEST}\nGROUP BY ALL ORDER BY ALL" for key, (_, start) in _QUESTIONS.items()
    }
    answers = {key: store.query(query) for key, query in queries.items()}
    show_outcome(
        outcome,
        common.json,
        report=result["report"],
        **{key: rows.to_dicts() for key, rows in answers.items()},
    )
    if common.json:
        return
    for key, rows in answers.items():
        say(f"\n{_QUESTIONS[key][0]}\n  {_QUESTIONS[key][1]} ...")
        print_table(rows.columns, rows.iter_rows())
    where = f" --store {shlex.quote(str(common.store))}" if common.store else ""
    say("\nWhat to type next:")
    for words in (
        'sql "SELECT config, ttft_p95_ms, usd_per_m_output FROM run_summary"',
        f"run {shlex.quote(str(samples / 'capacity.toml'))}",
        "ingest YOUR_LOG --name prod",
        "plan prod --model llama-3.1-8b --ttft-ms 1000 --tpot-ms 50",
    ):
        say(f"  tracefit {words}{where}")
    say(f"\nReport: {result['report']}")
