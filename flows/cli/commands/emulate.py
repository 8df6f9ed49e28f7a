"""`tracefit emulate`."""

import os
import sys
from typing import Annotated

from cyclopts import Parameter, validators

from tracefit.flows.cli.app import COMMON, PLAN, Common, app
from tracefit.flows.cli.engine import NO_HARDWARE, VLLM_DEFAULTS, EngineOptions, Hardware
from tracefit.flows.cli.output import log_diagnostics, print_json, say
from tracefit.replay.core.errors import InputError


@app.command(group=PLAN)
def emulate(
    *other_flags: Annotated[str, Parameter(allow_leading_hyphen=True, show=False)],
    hardware: Hardware = NO_HARDWARE,
    port: Annotated[int | None, Parameter(validator=validators.Number(gte=0, lte=65_535))] = None,
    served_model_name: str | None = None,
    engine: EngineOptions = VLLM_DEFAULTS,
    common: Common = COMMON,
) -> None:
    """Serve the simulator in real time behind vLLM's HTTP API, on 127.0.0.1.

    vLLM flags that change neither timing nor memory are accepted too. VLLM_API_KEY is honoured.

    Example: `tracefit emulate --model llama-3.1-8b --gpu H100-SXM --port 8000 --max-num-seqs 64`

    Parameters
    ----------
    port
        The port, or 0 for any free one. Default: 8000.
    served_model_name
        The name that clients ask for. Default: the model, as you wrote it.
    """
    import asyncio

    from tracefit.replay.deployment.serve_line import from_words

    flags = from_words(other_flags) | engine.given
    if "model" in flags:
        raise InputError("A word follows no flag. Write flags as in --max-num-seqs 256.")
    if flags.get("host", "127.0.0.1") not in ("127.0.0.1", "localhost"):
        raise InputError("The emulator listens on 127.0.0.1 only. Drop --host.")
    deployment = hardware.deployment(flags)
    log_diagnostics(deployment.warnings)

    from tracefit.replay.simulator.emulator.server import Emulator, serve

    carried = deployment.line.flags
    names = served_model_name or carried.get("served_model_name") or deployment.line.model or hardware.model
    name = str(names[0] if isinstance(names, list) else names)
    port = carried.get("port", 8000) if port is None else port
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

    asyncio.run(serve(Emulator(deployment, name, os.environ.get("VLLM_API_KEY")), port, ready))
