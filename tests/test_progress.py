"""The status line, on a real terminal and in a pipe."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.waiting import TRACEFIT

pytestmark = pytest.mark.system

OFTEN = """
from tracefit.flows.cli import main, output
output._EVERY_S = output._PIPED_AFTER_S = output._PIPED_RARELY_S = 0.02
main()
"""


def on_a_terminal(*words):
    """What goes to stderr, which is a terminal, and to stdout, which is a pipe."""
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        [*TRACEFIT, *map(str, words)], stdout=subprocess.PIPE, stderr=theirs, env=env
    ) as child:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # the other side has closed
            while data := os.read(ours, 65_536):
                shown += data
        os.close(ours)
        return shown.decode(), child.stdout.read()


def test_a_long_command_shows_how_far_it_is_and_its_output_stays_clean(server, trace_file):
    words = ("replay", trace_file([(0.5 * i, 10, 2) for i in range(9)]), "--url", server.url, "--json")
    shown, out = on_a_terminal(*words)
    assert re.search(r"Replaying [1-9]\d% \(\d+ s\)", shown)
    assert shown.endswith("\x1b[2K")  # the line is erased at the end
    assert json.loads(out)["requests"] == 9
    piped = subprocess.run([*TRACEFIT, *map(str, words)], capture_output=True, text=True, check=True)
    assert "\x1b" not in piped.stderr
    assert re.search(r"^Replaying \d+% \(\d+ s\)$", piped.stderr, re.MULTILINE)
    assert json.loads(piped.stdout)["requests"] == 9


def test_a_plan_shows_how_many_setups_it_has_sized_and_the_cheapest_so_far(trace_file):
    log = trace_file([(0.02 * i, 500 + i % 900, 50 + i % 200) for i in range(10_000)])
    question = ("--model", "llama-3.3-70b", "--gpu", "H100", "--ttft-ms", 2000, "--tpot-ms", 50)
    words = [sys.executable, "-c", OFTEN, "plan", *map(str, (log, *question)), "--json"]
    piped = subprocess.run(words, capture_output=True, text=True, check=True)
    best = json.loads(piped.stdout)["candidates"][0]
    assert re.search(r"Searching: Trying GPUs \d+%: Sizing setups \d+% \(\d+ s\)", piped.stderr)
    cheapest = (
        f"The cheapest so far is {best['gpu_count']} × H100-SXM, at ${best['usd_per_month']:,.0f} a month."
    )
    assert cheapest in piped.stderr


def test_an_interruption_ends_a_plan_before_its_setups_are_sized(trace_file):
    log = trace_file([(0.02 * i, 500 + i % 900, 50 + i % 200) for i in range(30_000)])
    question = ("--model", "llama-3.3-70b", "--gpu", "H100,H200", "--ttft-ms", 2000, "--tpot-ms", 50)
    words = [sys.executable, "-c", OFTEN, "plan", *map(str, (log, *question, "--exhaustive"))]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as child:
        next(line for line in child.stderr if "carry the peak" in line or "so far" in line)
        child.send_signal(signal.SIGINT)
        rest = child.stderr.read()
    assert "error: Interrupted" in rest
    assert not re.search("Trying GPUs [1-9]", rest)
