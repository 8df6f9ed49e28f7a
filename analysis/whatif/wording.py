"""A fleet in words."""

from tracefit.replay.deployment import shell
from tracefit.replay.deployment.serve_line import to_words
from tracefit.replay.simulator.deployment import Deployment


def fleet_words(fleet: Deployment) -> str:
    """As --current takes it."""
    assert fleet.gpu
    flags = {**fleet.with_flags(replicas=None).flags.given, **fleet.line.flags}
    return shell.join([f"{fleet.replicas}x{fleet.gpu.name}", *to_words(flags)])
