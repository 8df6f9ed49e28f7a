"""What a fleet costs that runs all month: owned GPUs first, then whole nodes, and host memory for offload."""

import math
from collections import Counter
from dataclasses import dataclass

from tracefit.replay.deployment.gpus import Gpu
from tracefit.replay.simulator.fleet import Fleet


@dataclass(frozen=True)
class Bill:
    usd_per_hour: float
    rented_gpus: int  # of the main pool's kind, the idle ones of a node included
    gpu_price: float  # for each of them, an hour
    shortage: str | None  # why its GPUs cannot be had

    def at(self, gpu_price: float) -> float:
        """The dollars an hour at another price for the rented GPUs."""
        return self.usd_per_hour + self.rented_gpus * (gpu_price - self.gpu_price)

    def break_even_price(self, usd_per_hour: float) -> float | None:
        """The price of a rented GPU at which the fleet costs this much, if there is one."""
        left = usd_per_hour - self.at(0)
        return left / self.rented_gpus if self.rented_gpus and left >= 0 else None


def bill_of(fleet: Fleet, *, uses_owned: bool = True) -> Bill:
    """A GPU with no price counts as free."""
    needed, usd, shortage = Counter[Gpu](), host_memory_usd_per_hour(fleet), None
    for _, replica, count in fleet.pools:
        assert replica.gpu
        needed[replica.gpu] += gpus_taken(count, replica.parallel.gpus, replica.gpu.gpus_per_node or 1)
    rented = {}
    for gpu, count in needed.items():
        owned, node = min(count, gpu.owned) if uses_owned else 0, gpu.gpus_per_node or 1
        rented[gpu] = math.ceil((count - owned) / node) * node
        usd += owned * gpu.owned_price_per_hour + rented[gpu] * (gpu.steady_price or 0)
        if gpu.available is not None and owned + rented[gpu] > gpu.available:
            shortage = (
                f"It needs {owned + rented[gpu]:,} {gpu.name} GPUs, and {gpu.available:,} are available."
            )
    main = fleet.replica.gpu
    assert main
    return Bill(round(usd, 6), rented.get(main, 0), main.steady_price or 0, shortage)


def host_memory_usd_per_hour(fleet: Fleet) -> float:
    return sum(
        replica.offload_gib * replica.parallel.data * count * replica.gpu.host_memory_price_per_gib_hour
        for _, replica, count in fleet.pools
        if replica.gpu
    )


def gpus_taken(replicas: int, gpus_each: int, node: int) -> int:
    """The GPUs that these replicas use or strand. A replica that fits a node is not split over two."""
    if gpus_each >= node:
        return replicas * math.ceil(gpus_each / node) * node
    full_nodes, rest = divmod(replicas - 1, node // gpus_each)
    return full_nodes * node + (rest + 1) * gpus_each
