"""`tracefit emulate`."""

import logging
import os
import sys
from typing import Annotated

from cyclopts import Parameter

from tracefit.flows.cli.app import COMMON, Common, app
from tracefit.flows.cli.engine import VLLM_DEFAULTS, EngineOptions, Hardware
from tracefit.flows.cli.output import print_json, say
from tracefit.replay.errors import InputError
from tracefit.replay.simulator.flags import from_words

log = logging.getLogger(__name__)


@app.command
def emulate(
    *other_flags: Annotated[str, Parameter(allow_leading_hyphen=True, show=False)],
    hardware: Hardware,
    port: int = 8000,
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
        The port, or 0 for any free one.
    served_model_name
        The name that clients ask for. Default: the model, as you wrote it.
    """
    import asyncio

    flags = from_words(other_flags) | engine.given
    if flags.get("host", "127.0.0.1") not in ("127.0.0.1", "localhost"):
        raise InputError("The emulator listens on 127.0.0.1 only. Drop --host.")
    deployment = hardware.deployment(flags)
    for warning in deployment.warnings:
        log.warning("%s", warning)

    from tracefit.replay.simulator.emulator.server import Emulator, serve

    name = served_model_name or hardware.model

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
