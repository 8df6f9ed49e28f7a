"""How vLLM's hybrid KV cache manager puts layers in groups over one pool of equal pages."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from tracefit.replay.deployment.models.layers.layer import CacheSpec, Shard
from tracefit.replay.deployment.models.model import Model
from tracefit.replay.simulator.scheduler_config import CacheGroup
from tracefit.replay.simulator.speculation import Speculation

_PADS_UP_TO = 1.5  # kinds whose numbers of layers are closer than this get one group each
_LATENT_BLOCKS = 128  # beside a state, the kernels of latent attention take multiples of this


@dataclass(frozen=True)
class CacheLayout:
    groups: tuple[CacheGroup, ...]
    block_size: int
    block_bytes: float  # on the fullest GPU, with the padding


def cached_layers(model: Model, shard: Shard, speculation: Speculation | None) -> Counter[CacheSpec]:
    """The layers that keep a cache, in the model and in what drafts for it."""
    caches = model.caches(shard)
    if speculation and speculation.draft_model:
        caches += speculation.draft_model.caches(shard)
    elif speculation and speculation.head:
        attention = [spec for spec in caches if spec.token_bytes]
        caches[min(attention or caches, key=lambda spec: spec.kind != "full")] += 1
    return caches


def cache_layout(
    caches: Counter[CacheSpec], block_size: int, *, stages: int, hybrid: bool, latent: bool
) -> CacheLayout:
    """Without `hybrid`, layers with a window keep every token, unless all layers have the same one."""
    promote = not hybrid and len({(spec.kind, spec.window) for spec in caches}) > 1
    kinds = defaultdict[CacheGroup, list[CacheSpec]](list)
    for spec in sorted(caches, key=lambda spec: spec.kind != "full"):
        whole = spec.kind == "full" or (promote and spec.kind != "state")
        kinds[CacheGroup() if whole else CacheGroup(spec.kind, spec.window)] += [spec] * caches[spec]
    token_bytes = {kind: sum(s.token_bytes for s in specs) / len(specs) for kind, specs in kinds.items()}
    widest, state = max(token_bytes.values()), max(spec.state_bytes for spec in caches)
    if state and widest:  # the block grows until a page of attention holds one state
        unit = max(block_size, _LATENT_BLOCKS) if latent else block_size
        block_size = unit * math.ceil(state / (unit * widest))

    fewest, most = (pick(map(len, kinds.values())) for pick in (min, max))
    layers = most if most < fewest * _PADS_UP_TO else fewest
    groups = tuple(
        CacheGroup(kind.kind, kind.window, int(widest / (token_bytes[kind] or widest or 1)) or 1)
        for kind, specs in kinds.items()
        for _ in range(math.ceil(len(specs) / layers))
    )
    return CacheLayout(groups, block_size, math.ceil(layers / stages) * max(block_size * widest, state))
