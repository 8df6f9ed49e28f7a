"""`tracefit emulate`."""

import os
import sys

from pydantic import Field

from tracefit.analysis.jobs.job import Request
from tracefit.analysis.jobs.requests import ServerDescription
from tracefit.flows.cli.app import PLAN, Common
from tracefit.flows.cli.options import command
from tracefit.flows.cli.output import log_diagnostics, print_json, say
from tracefit.replay.core.errors import InputError


class EmulateRequest(Request):
    port: int | None = Field(None, ge=0, le=65_535)
    """The port, or 0 for any free one. Default: 8000."""
    served_model_name: str | None = None
    """The name that clients ask for. Default: the model, as you wrote it."""
    server: ServerDescription = ServerDescription()


@command(EmulateRequest, PLAN)
def emulate(request: EmulateRequest, common: Common) -> None:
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
