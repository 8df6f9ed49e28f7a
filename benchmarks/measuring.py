"""Running a command and reading what it used, and reporting a figure against its target."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

CACHE_ROOT = Path.home() / ".cache" / "tracefit"
TRACEFIT = (sys.executable, "-m", "tracefit.flows.cli")


class Usage(NamedTuple):
    status: int
    wall_s: float
    cpu_s: float  # of the process and its children
    gb: float  # the peak memory of the largest of them
    out: str


def measure(*words: object) -> Usage:
    """A process hands its peak memory down to those that it starts, so call this from a small one."""
    with tempfile.TemporaryFile("w+") as out:
        start = time.perf_counter()
        child = subprocess.Popen([*map(str, words)], stdout=out, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        wall_s, child.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        out.seek(0)
        cpu_s = usage.ru_utime + usage.ru_stime
        return Usage(child.returncode, wall_s, cpu_s, usage.ru_maxrss * 1024 / 1e9, out.read())


def succeeded(*words: object) -> Usage:
    if (usage := measure(*words)).status:
        sys.exit(f"This failed. Run it by hand: {' '.join(map(str, words))}")
    return usage


def fastest_in_turns(turns: int, *sides: Callable[[], Usage]) -> list[Usage]:
    """Each side's best. They take turns, because a shared machine's speed drifts."""
    rounds = [[side() for side in sides] for _ in range(turns)]
    return [min(usages, key=lambda usage: usage.wall_s) for usages in zip(*rounds, strict=True)]


def time_within(name: str, ours: Usage, theirs: Usage, limit: float) -> bool:
    """`within`, for the ratio of two wall times."""
    return within(
        name, ours.wall_s / theirs.wall_s, limit, f"{ours.wall_s:.2f} against {theirs.wall_s:.2f} s"
    )


def within(name: str, value: float, limit: float, detail: str = "") -> bool:
    """Print a figure beside its upper limit, and say whether it keeps it."""
    met = value <= limit
    print(
        f"{'ok  ' if met else 'MISS'} {name}: {value:.3g} (target "
        f"{limit:g}){f'; {detail}' if detail else ''}",
        flush=True,
    )
    return met
