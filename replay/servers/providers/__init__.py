"""Companies that rent out GPU machines. To add one, write a `Provider` like runpod.py and list it here."""

from tracefit.replay.servers.providers.provider import Provider
from tracefit.replay.servers.providers.runpod import RunPod

PROVIDERS: dict[str, type[Provider]] = {RunPod.name: RunPod}
