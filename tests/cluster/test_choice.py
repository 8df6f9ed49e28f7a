"""The integer programme against trying every combination."""

import itertools
import math
import random

import pytest

from tracefit.analysis.cluster.choice import Option, choose
from tracefit.replay.deployment.gpus import find_gpu


def bill(options, gpus):
    """What is spent beyond the available GPUs, and then in all."""
    beyond, usd = 0, sum(each.other_usd_per_month for each in options)
    for gpu in gpus:
        used = sum(each.gpus.get(gpu.name, 0) for each in options)
        nodes = math.ceil(max(0, used - gpu.owned) / gpu.gpus_per_node)
        allowed = math.inf if gpu.available is None else (gpu.available - gpu.owned) // gpu.gpus_per_node
        node_usd = 730 * gpu.gpus_per_node * gpu.price_per_hour
        beyond += max(0, nodes - allowed) * node_usd
        usd += nodes * node_usd + 730 * min(used, gpu.owned) * gpu.owned_price_per_hour
    return round(beyond, 2), round(usd, 2)


@pytest.mark.parametrize("seed", range(40))
def test_the_choice_costs_what_the_best_combination_costs(seed):
    rng, gpus = random.Random(seed), []
    for name in ("L40S", "H100-SXM", "H200-SXM"):
        owned = rng.choice([0, 0, 4, 6])
        stock = {
            "price_per_hour": rng.randint(100, 400) / 100,
            "owned": owned,
            "owned_price_per_hour": rng.choice([0, 0.5]),
            "available": rng.choice([None, owned, owned + 4, owned + 9]),
            "gpus_per_node": rng.choice([1, 4, 8]),
        }
        gpus.append(find_gpu(name).model_copy(update=stock))
    models = [
        [
            Option({gpu.name: rng.randint(1, 8) for gpu in rng.sample(gpus, rng.choice([1, 1, 2]))}, 0)
            for _ in range(3)
        ]
        + [Option({}, rng.uniform(1000, 20_000)) for _ in range(rng.random() < 0.3)]
        for _ in range(4)
    ]
    chosen = [options[place] for options, place in zip(models, choose(models, gpus), strict=True)]
    assert bill(chosen, gpus) == min(bill(each, gpus) for each in itertools.product(*models))
