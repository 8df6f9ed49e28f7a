"""A provider's offers under the names that users write."""

import difflib
import re
from collections.abc import Sequence
from contextlib import suppress

from tracefit.replay.errors import InputError
from tracefit.replay.servers.providers.provider import Offer, Provider
from tracefit.replay.simulator.gpus import find_gpu, known_gpus


def built_in_name(gpu: str) -> str | None:
    """Our name for a GPU, given an alias or the driver's name, if we know it."""
    with suppress(InputError):
        return find_gpu(gpu).name
    return None


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def find_offer(offers: Sequence[Offer], gpu: str) -> Offer:
    """The offer for a built-in name, or for the provider's own."""
    for wanted in (gpu, built_in_name(gpu) or gpu):
        for offer in offers:
            if _plain(wanted) in map(_plain, (offer.gpu, *offer.names)):
                return offer
    names = [offer.names[0] for offer in offers]
    near = difflib.get_close_matches(gpu.upper(), names, n=1)
    raise InputError(
        f"The provider rents no GPU named {gpu}.{f' Did you mean {near[0]}?' if near else ''} It has "
        f"{', '.join(names)}."
    )


def price_catalogue(provider: Provider) -> dict[str, Offer]:
    """Today's price and stock of one GPU, by built-in name, for those that the provider rents."""
    known = known_gpus()
    return {offer.names[0]: offer for offer in provider.offers() if offer.names[0] in known}
