"""How long a step lasts: the sum of its operators, each priced from its bytes and its arithmetic.

An operator's speed is the data sheet's peak × its efficiency when timed alone × a fitted correction.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, singledispatch
from statistics import NormalDist

from tracefit.replay.deployment.flags import ParallelConfig, number_in, release
from tracefit.replay.deployment.gpus import Gpu, is_amd
from tracefit.replay.deployment.models.layer import Experts, Reach, Shard
from tracefit.replay.deployment.models.model import LayerGroup, Model
from tracefit.replay.simulator import hardware
from tracefit.replay.simulator.calibration import Coefficients
from tracefit.replay.simulator.hardware import Efficiency, efficiency, kernel
from tracefit.replay.simulator.memory import share_of
from tracefit.replay.simulator.replica import Replica
from tracefit.replay.simulator.step_cost import NS_PER_MS, NS_PER_US, StepCost, linear_cost

# Norms, residuals and quantizing read or write a token's hidden state about this often in each half of a
# layer. Tensor parallelism does not divide that work.
_HIDDEN_STATE_PASSES = 6
_EASILY_FILLED_TFLOPS = 300
_PRODUCTS = 2  # in each half of a layer: vLLM fuses the matrices that share an input
_USUAL_GRAPH_TOKENS = 512
_MANY_EXPERTS = 128
_Prices = dict[str, float]


def step_cost(replica: Replica, fitted: Coefficients | None = None) -> StepCost:
    """The prices of work on one engine, under its own coefficients or these, or from a given step time."""
    if replica.fixed_step_time or replica.gpu is None:
        cost = linear_cost(replica.assumptions.step_ms or 0.0, replica.assumptions.token_ms or 0.0)
    else:
        cost = gpu_cost(fitted or replica.fit.coefficients, replica)
    return cost._replace(**hardware.from_the_host(replica)) if replica.offload_gib else cost


@singledispatch
def gpu_cost(fitted: Coefficients, replica: Replica) -> StepCost:
    """The GPU model's prices. Coefficients that were fitted under another formula register it here."""
    model, gpu, parallel = replica.served, replica.gpu, replica.parallel
    assert gpu
    operators = _Operators(model, gpu, parallel, replica.shard, fitted)
    cost = operators.whole_model()
    layer_ns = (
        fitted.host_layer_us * NS_PER_US * (fitted.host_blackwell_factor if gpu.family == "blackwell" else 1)
    )
    launches_ns = layer_ns * sum(each.count * each.layer.depth for each in model.groups)
    if replica.flags.enable_lora:
        cost = cost._replace(fixed=cost.fixed + operators.adapter_launches())
    if not replica.scheduler.async_scheduling:
        cost = cost._replace(
            fixed=cost.fixed + fitted.scheduling_us * NS_PER_US,
            sequence=cost.sequence + fitted.scheduling_request_us * NS_PER_US,
        )
    cost = cost._replace(
        eager_floor=launches_ns * (fitted.host_parallel_factor if parallel.tensor > 1 else 1),
        piecewise_floor=launches_ns * fitted.piecewise_share,
        decode_floor=0
        if replica.graph_mode.startswith("FULL")
        else launches_ns * fitted.piecewise_decode_share,
        graph_tokens=graph_tokens(replica),
        front_end=fitted.front_end_ms * NS_PER_MS,
        front_end_token=fitted.prompt_token_us * NS_PER_US,
    )
    if not (speculation := replica.speculation):
        return cost
    cost = cost._replace(tokens_a_decode=1 + speculation.tokens, draft_fixed=fitted.draft_pass_us * NS_PER_US)
    if speculation.draft_model:
        draft = replace(operators, model=speculation.draft_model, parallel=ParallelConfig(parallel.tensor))
    elif speculation.head:
        draft = replace(operators, model=replace(model, stack=model.stack[-1:]))
    else:
        return cost
    return cost._replace(**_drafting(draft.whole_model(), speculation.tokens, cost.draft_fixed))


def graph_tokens(replica: Replica) -> float:
    """The tokens of the largest step that vLLM runs in CUDA graphs; 0 if there is none."""
    if replica.graph_mode == "NONE":
        return 0
    for name in ("max_cudagraph_capture_size", "cudagraph_capture_sizes", "cuda_graph_sizes"):
        if sizes := replica.compilation.get(name):
            return max(number_in(size) or 0 for size in (sizes if isinstance(sizes, list) else [sizes]))
    config = replica.scheduler
    wide = replica.gpu and replica.gpu.family == "blackwell" and release(replica.vllm_version) > (0, 20)
    return min(
        2 * config.max_num_seqs * (1 + config.num_speculative_tokens),
        _USUAL_GRAPH_TOKENS * (2 if wide else 1),
    )


def _drafting(draft: StepCost, passes: int, host_ns: float) -> _Prices:
    """The first pass sees every token of the step, and each later one a token for each request."""
    token = draft.matrix_token + draft.expert_token + draft.dispatch_token + draft.token + draft.link_token
    one_visit = draft.expert_weights * -math.expm1(-draft.expert_rate)
    return {
        "draft_fixed": passes * (draft.fixed + draft.link_fixed + draft.dense_weights + one_visit)
        + (passes + 1) * host_ns,
        "draft_token": token,
        "draft_sequence": (passes - 1) * token + passes * draft.sequence,
    }


@dataclass(frozen=True)
class _Operators:
    model: Model
    gpu: Gpu
    parallel: ParallelConfig
    shard: Shard
    fitted: Coefficients

    @cached_property
    def _slowdown(self) -> float:
        return self.fitted.rocm_slowdown if is_amd(self.gpu.name) else 1

    @cached_property
    def _evenness(self) -> float:
        fewer = max(1, _MANY_EXPERTS / (self.model.experts or _MANY_EXPERTS))
        return float(self.fitted.expert_evenness * fewer**self.fitted.few_experts_power)

    def whole_model(self) -> StepCost:
        totals = self._head()
        for group in self.model.groups:
            for prices in (self._matrices(group), self._mixing(group), self._small_kernels(group)):
                for name, price in prices.items():
                    totals[name] = totals.get(name, 0) + group.count * price
        communication = hardware.within_replica(self.model, self.gpu, self.parallel, self.fitted)
        return StepCost(**totals, **communication, **self._routing())

    def _read(self, size: float, alone: Efficiency) -> float:
        return (
            size
            * self._slowdown
            / (self.gpu.bandwidth_gb_s * alone.memory * self.fitted.bandwidth_efficiency)
        )

    def _compute(self, flops: float, alone: Efficiency, tflops: float) -> float:
        falloff: float = (max(self.gpu.tflops, _EASILY_FILLED_TFLOPS) / 1000) ** self.fitted.flops_falloff
        falloff *= self._slowdown * (self.fitted.power_limit_slowdown if self.gpu.power_limited else 1)
        return flops * falloff / (tflops * 1e3 * alone.arithmetic * self.fitted.flops_efficiency)

    def _launch(self, alone: Efficiency) -> float:
        return alone.launch_us * self.fitted.launch_factor * NS_PER_US

    def adapter_launches(self) -> float:
        """An adapter adds two small products to each of the model's. No measurement stands behind this."""
        halves = sum(group.count for group in self.model.groups)
        return 2 * _PRODUCTS * halves * self._launch(efficiency(self.gpu, "matrix_16"))

    def _head(self) -> _Prices:
        alone, gpus = efficiency(self.gpu, "matrix_16"), self.parallel.tensor
        logits = self._compute(2 * self.model.head_params / gpus, alone, self.gpu.tflops)
        return {
            "dense_weights": self._read(self.model.head_bytes / gpus, alone),
            "sequence": self.fitted.sequence_us * NS_PER_US + logits,
        }

    def _matrices(self, group: LayerGroup) -> _Prices:
        prices = dict.fromkeys(("fixed", "dense_weights", "matrix_token"), 0.0)
        dense = [each for matrix, each in group.weights if not matrix.routed]
        for matrix, each in group.weights:
            operator, tflops = kernel(self.gpu, each, matrix.routed)
            alone = efficiency(self.gpu, self.fitted.timed_as(operator))
            params = matrix.params * share_of(matrix, self.parallel)
            read, flops = self._read(params * each.bits / 8, alone), self._compute(2 * params, alone, tflops)
            if isinstance(group.layer, Experts) and matrix.routed:
                prices |= self._experts(group.layer, alone, read, flops)
                prices["fixed"] += self._launch(alone)
            else:
                prices["fixed"] += self._launch(alone) * min(1, _PRODUCTS / len(dense))
                prices["dense_weights"] += read
                prices["matrix_token"] += flops
        return prices

    def _experts(self, layer: Experts, alone: Efficiency, read: float, flops: float) -> _Prices:
        """A GPU with a slice of every expert sees every visit. One with whole experts sees only theirs."""
        visits = layer.chosen / self._expert_ranks
        moved = alone.passes * visits * 2 * (layer.latent or self.model.hidden) / self.gpu.bandwidth_gb_s
        slower = self.fitted.expert_slowdown * (1 + self._busiest / math.sqrt(self._evenness))
        return {
            "expert_weights": read,
            "expert_token": flops * self.model.routed_share * slower,
            "dispatch_token": moved * slower,
        }

    @property
    def _expert_ranks(self) -> int:
        return self.parallel.tensor * self.parallel.data if self.parallel.expert else 1

    @cached_property
    def _busiest(self) -> float:
        """The expected largest of the GPUs' mean loads, above the mean, in deviations of one expert's."""
        ranks = self._expert_ranks
        largest = NormalDist().inv_cdf((ranks - 0.375) / (ranks + 0.25))  # Blom's approximation
        return largest * math.sqrt(ranks / max(1, self.model.experts))

    def _routing(self) -> _Prices:
        return {
            "expert_rate": -math.log(max(1 - self.model.routed_share, 1e-9)),
            "expert_evenness": self._evenness,
            "expert_spread": self._busiest,
        }

    def _mixing(self, group: LayerGroup) -> _Prices:
        """Attention, or the recurrent update that stands in its place."""
        if not (caches := group.layer.caches(self.shard)):
            return {}
        work, bits = group.layer.work(self.shard), 8 * self.shard.kv_bytes
        plain, prefill = efficiency(self.gpu, f"decode_{bits}"), efficiency(self.gpu, "prefill")
        grouped = group.layer.kind.split()[0] in ("full", "sliding", "chunked") or caches[0].state_bytes
        decode = plain if grouped else efficiency(self.gpu, f"latent_{bits}")

        def prices(name: str, reach: Reach, share: float) -> _Prices:
            read = self._read(reach.read_bytes, decode) * self.fitted.kv_read_factor
            flops = self._compute(reach.decode_flops, decode, self.gpu.tflops)
            pair = self._compute(reach.prefill_flops, prefill, self.gpu.tflops)
            return {f"{name}_token": share * math.hypot(read, flops), f"{name}_pair": share * pair}

        # A step has sums for one window. A layer with a shorter one takes its share of them.
        share = group.layer.reach / self.model.window if self.model.window else 0
        return {
            **prices("context", work.context, 1),
            **prices("window", work.window, share),
            "fixed": self._launch(plain),
            "state_sequence": self._read(work.state_bytes, plain),
            "token": self._compute(work.token_flops, prefill, self.gpu.tflops),
        }

    def _small_kernels(self, group: LayerGroup) -> _Prices:
        passes = _HIDDEN_STATE_PASSES * self.fitted.token_factor
        return {
            "fixed": group.layer.depth * self.fitted.layer_us * NS_PER_US,
            "token": passes * 2 * self.model.hidden / self.gpu.bandwidth_gb_s,
        }
