"""Choosing one fleet for each model at the least total cost, within the stock of GPUs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from tracefit.analysis.planning.record import StockRow
from tracefit.replay.core.errors import RunError
from tracefit.replay.core.prices import HOURS_A_MONTH
from tracefit.replay.deployment.gpus import Gpu

# In dollars a month: among equal bills, fewer GPUs win, and then each model's earlier options.
_TIE_BY_GPU, _TIE_BY_ORDER = 1e-2, 1e-4


@dataclass(frozen=True)
class Option:
    """One way to serve a model. An API takes no GPU."""

    gpus: Mapping[str, int]  # by kind
    other_usd_per_month: float  # all that is not paid for GPUs


def stock_of(gpu: Gpu, used: int) -> StockRow:
    """Owned GPUs are used first."""
    owned, node = min(used, gpu.owned), gpu.gpus_per_node or 1
    rented = math.ceil((used - owned) / node) * node
    usd = HOURS_A_MONTH * (owned * gpu.owned_price_per_hour + rented * (gpu.steady_price or 0))
    short = max(0, rented - _most_nodes(gpu) * node) if gpu.available is not None else 0
    return StockRow(
        gpu=gpu.name,
        used=used,
        owned=owned,
        rented=rented,
        available=gpu.available,
        short=short,
        usd_per_month=round(usd, 2),
    )


def _most_nodes(gpu: Gpu) -> int:
    return ((gpu.available or 0) - gpu.owned) // (gpu.gpus_per_node or 1)


def choose(models: Sequence[Sequence[Option]], gpus: Sequence[Gpu]) -> list[int]:
    """The place of each model's option. If the stock is too small, the least is spent beyond it.

    The variables are one for each option, and then, for each kind of GPU: the owned ones that are used, the
    nodes that are rented within what is available, and those beyond it.
    """
    options = [(model, place, each) for model, own in enumerate(models) for place, each in enumerate(own)]
    count, kinds = len(options), len(gpus)
    node = np.array([gpu.gpus_per_node or 1 for gpu in gpus])
    node_usd = HOURS_A_MONTH * node * [gpu.steady_price or 0 for gpu in gpus]
    one_each = np.zeros((len(models), count + 3 * kinds))
    one_each[[model for model, _, _ in options], range(count)] = 1
    taken = np.array([[each.gpus.get(gpu.name, 0) for *_, each in options] for gpu in gpus])
    balance = np.hstack([taken, -np.eye(kinds), -np.diag(node), -np.diag(node)])
    constraints = [LinearConstraint(one_each, 1, 1), LinearConstraint(balance, -np.inf, 0)]
    most_nodes = [np.inf if gpu.available is None else _most_nodes(gpu) for gpu in gpus]
    bounds = Bounds(0, np.array([*[1] * count, *(gpu.owned for gpu in gpus), *most_nodes, *[np.inf] * kinds]))

    ties = _TIE_BY_GPU * taken.sum(axis=0) + _TIE_BY_ORDER * np.array([place for _, place, _ in options])
    others = np.array([each.other_usd_per_month for *_, each in options])
    owned_usd = [HOURS_A_MONTH * gpu.owned_price_per_hour for gpu in gpus]
    purchase = np.concatenate([np.zeros(count + 2 * kinds), node_usd])
    for costs in (purchase, np.concatenate([others + ties, owned_usd, node_usd, node_usd])):
        solved = milp(
            costs,
            constraints=constraints,
            integrality=np.ones(len(costs), int),
            bounds=bounds,
            options={"mip_rel_gap": 0},
        )
        if solved.x is None:
            raise RunError(f"The integer solver found no choice of fleets: {solved.message}")
        values = solved.x.round()
        constraints.append(LinearConstraint(costs, -np.inf, costs @ values + _TIE_BY_GPU))
    return [place for (_, place, _), chosen in zip(options, values[:count], strict=True) if chosen]
