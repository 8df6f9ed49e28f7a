"""How far a simulated figure can be trusted: its range, and what that rests on."""

from collections.abc import Sequence
from typing import Any

from tracefit.replay.deployment.flags import release
from tracefit.replay.deployment.models.finding import built_in_models
from tracefit.replay.simulator.calibration import Ranges, Tested, built_in
from tracefit.replay.simulator.fleet import Fleet
from tracefit.replay.simulator.hardware import is_timed


def _gpu_names(fleet: Fleet) -> list[str]:
    return [*dict.fromkeys(pool.replica.gpu.name for pool in fleet.pools if pool.replica.gpu)]


def _known_misses(fleet: Fleet) -> list[Ranges]:
    shape, gpus, version = fleet.replica.model.shape, _gpu_names(fleet), release(fleet.replica.vllm_version)
    return [
        each.ranges
        for each in built_in().known_misses
        if each.shape == shape
        and each.gpu in gpus
        and (not each.only_in or version in map(release, each.only_in))
    ]


def unseen(fleet: Fleet, tested: Sequence[Tested]) -> tuple[list[str], list[str]]:
    """What `tested` lacks of the hardware, and of the work."""
    known = {name for case in tested for name in (case.gpu, *case.layer_kinds, *case.features)}
    work = (*fleet.replica.model.kinds, *fleet.features)
    hardware = [f"the GPU {name}" for name in _gpu_names(fleet) if name not in known]
    return hardware, [name for name in work if name not in known]


def distance_of(fleet: Fleet, tested: Sequence[Tested] | None = None) -> int:
    """How far the fleet is from the built-in evidence, or from `tested`.

    It is 0 if servers were measured on this GPU and with this kind of work, and 1 if only one of the two. It
    is 2 if neither, or if not even operators were timed on the GPU.
    """
    hardware, work = unseen(fleet, built_in().tested if tested is None else tested)
    return (
        2
        if hardware and not all(is_timed(pool.replica.gpu) for pool in fleet.pools if pool.replica.gpu)
        else bool(hardware) + bool(work)
    )


def evidence_of(fleet: Fleet) -> str:
    """What the range rests on, to be said beside it."""
    if fleet.replica.fixed_step_time:
        return "the step time was given"
    if fleet.replica.calibrated and not outside_tested(fleet, 0, 0):
        return "calibrated on this model and GPU"
    hardware, work = unseen(fleet, built_in().tested)
    if _known_misses(fleet):
        return "the range is wider, because the simulator misses some measurements of this model on this GPU"
    if not hardware + work:
        return "servers were measured on this GPU, and with these kinds of layer"
    return f"the range is wider, because no server was measured with {' or '.join(hardware + work)}"


def outside_tested(fleet: Fleet, longest_prompt: int, largest_batch: int) -> list[str]:
    """The ways in which this case goes beyond the measurements behind its coefficients."""
    if fleet.replica.fixed_step_time or fleet.replica.gpu is None:
        return []
    model, tested = fleet.replica.model, fleet.replica.fit.tested
    if fleet.replica.calibrated:
        tested = tuple(case for case in tested if case.gpu == fleet.replica.gpu.name and case.is_of(model))
    hardware, work = unseen(fleet, tested)
    if fleet.replica.calibrated:  # it was fitted on this very model, so on all of its kinds of layer
        work = [name for name in work if name not in model.kinds]
    most_prompt = max((case.longest_prompt for case in tested), default=0)
    most_batch = max((case.largest_batch for case in tested), default=0)
    bits = int(fleet.replica.weights.bits)
    cases = {
        f"the model {model.name}": not any(case.is_of(model) for case in tested),
        f"tensor parallelism {fleet.replica.parallel.tensor}": all(
            fleet.replica.parallel.tensor not in case.tensor_parallel for case in tested
        ),
        f"{bits}-bit weights": all(bits not in map(int, case.weight_bits) for case in tested),
        # Step time is smooth in these two, so a little beyond the data is no leap.
        f"prompts over {most_prompt:,} tokens": longest_prompt > 1.5 * most_prompt,
        f"batches over {most_batch:,} requests": largest_batch > 1.5 * most_batch,
    }
    return [*hardware, *work, *(case for case, outside in cases.items() if outside)]


def ranges_of(fleet: Fleet) -> Ranges:
    """Measured ÷ predicted. A calibration's narrow range holds only for the split and format that it saw."""
    if fleet.replica.fixed_step_time:
        return Ranges(tpot=(1, 1), ttft=(1, 1))
    own = fleet.replica.fit.ranges
    if fleet.replica.calibrated and not outside_tested(fleet, 0, 0):
        return own
    return Ranges.around(own, usual_ranges(fleet))


def usual_ranges(fleet: Fleet) -> Ranges:
    """The ranges with no calibration: those of its distance, widened to any known miss."""
    return Ranges.around(
        (built_in().ranges, *built_in().farther_ranges)[distance_of(fleet)], *_known_misses(fleet)
    )


def describe(fleet: Fleet, longest_prompt: int, largest_batch: int) -> dict[str, Any]:
    """The `prediction` of a simulated run. Multiply a latency by the two factors to get its range."""
    ranges, model = ranges_of(fleet), fleet.replica.model
    calibrated = fleet.replica.calibrated and not fleet.replica.fixed_step_time
    return {
        "basis": "given step time"
        if fleet.replica.fixed_step_time
        else "calibrated"
        if calibrated
        else "built-in",
        "calibrated": calibrated,
        "tpot_low": ranges.tpot[0],
        "tpot_high": ranges.tpot[1],
        "ttft_low": ranges.ttft[0],
        "ttft_high": ranges.ttft[1],
        "distance": distance_of(fleet),
        "evidence": evidence_of(fleet),
        "outside_tested": outside_tested(fleet, longest_prompt, largest_batch),
        # What a real server may call them, so that SQL can find the runs that this one predicts.
        "model_names": [
            name.lower() for name in (model.name, *built_in_models().get(model.name, {}).get("ids", ()))
        ],
        "gpu_names": fleet.replica.gpu.spellings if fleet.replica.gpu else [],
    }
