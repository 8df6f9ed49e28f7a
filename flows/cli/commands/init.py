"""`tracefit init`."""

import shlex
from pathlib import Path

from tracefit.flows.cli.app import COMMON, START, Common, app
from tracefit.flows.cli.output import print_json, say


@app.command(group=START)
def init(
    log: str,
    /,
    *,
    model: str = "llama-3.1-8b",
    gpu: str = "H100-SXM",
    log_model: str | None = None,
    out: Path | None = None,
    common: Common = COMMON,
) -> None:
    """Write a commented experiment file for your log. It runs as it is, on the simulator.

    Example: `tracefit init gateway.jsonl --model qwen3-32b`

    Parameters
    ----------
    log
        A log file or a stored trace.
    model
        A built-in name, a Hugging Face id, or a config.json.
    gpu
        A built-in name.
    log_model
        The log's name for that model, or several: a,b or '*'. Default: the name that matches --model.
    out
        The file to write. Default: the log's name with .toml, in this folder.
    """
    from tracefit.analysis.experiments.first_file import write_first_file

    file = write_first_file(common.open(), log, model, gpu, out, log_model)
    if common.json:
        print_json({"file": file})
    else:
        say(f"Wrote {file}. Put in your flags, price and SLO, and then:")
        say(f"  tracefit run {shlex.quote(str(file))}{common.store_option}")
