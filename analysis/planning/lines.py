"""The serve lines that a plan hands back: they start as they are, and say how they differ from the user's."""

from dataclasses import replace

from tracefit.replay.deployment.flags import flag
from tracefit.replay.deployment.serve_line import ServeLine, changes
from tracefit.replay.simulator.fleet import Fleet, Role
from tracefit.replay.simulator.replica import Replica

DEVICE_LISTS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "device_ids")
_SPANNING = "VLLM_RAY_DP_PACK_STRATEGY"
_OF_ONE_LAYOUT = ("data_parallel_backend", "data_parallel_size_local", _SPANNING)
_KV_ROLES = {"prefill": "kv_producer", "main": "kv_consumer"}


def with_fitting_line(replica: Replica, written_for_gpus: int) -> Replica:
    """The replica without what its line says of another number of GPUs, and with what its own needs."""
    line, gpus = replica.line, replica.parallel.gpus
    machine = replica.gpu.machine_gpus if replica.gpu else gpus

    def fits(name: str, value: object) -> bool:
        if name in DEVICE_LISTS:
            listed = written_for_gpus if "$" in str(value) else str(value).count(",") + 1
            return listed >= min(gpus, machine)
        if name == "distributed_executor_backend" and value == "uni":
            return gpus == 1
        return name not in _OF_ONE_LAYOUT

    flags = {name: value for name, value in line.flags.items() if fits(name, value)}
    env = {name: value for name, value in line.env.items() if fits(name, value)}
    if gpus > machine:
        flags["distributed_executor_backend"] = "ray"
        if replica.parallel.data > 1:
            ranks = machine * replica.parallel.data // gpus
            flags |= {"data_parallel_backend": "ray", "data_parallel_size_local": ranks or 1}
            if not ranks:  # by default vLLM places each rank on one machine, and fails if it is too large
                env[_SPANNING] = "span"
    return replace(replica, line=replace(line, flags=flags, env=env))


def serve_lines(fleet: Fleet) -> dict[Role, ServeLine]:
    """What starts a replica of the main pool, and one of the prefill pool if there is one."""
    lines: dict[Role, ServeLine] = {"main": fleet.replica.serve_line}
    for role, replica, _ in fleet.pools:
        if role == "prefill":
            lines[role] = with_fitting_line(replica, fleet.replica.parallel.gpus).serve_line
            for each, line in lines.items():
                connector = {"kv_connector": "NixlConnector", "kv_role": _KV_ROLES[each]}
                lines[each] = replace(line, flags={**line.flags, "kv_transfer_config": connector})
    return lines


def changes_from(given: ServeLine, line: ServeLine) -> list[str]:
    real = {name: value for name, value in given.flags.items() if flag(name).effect != "unknown"}
    dropped = (f"{name}={value} (dropped)" for name, value in given.env.items() if name not in line.env)
    new = (f"{name}={value} (set)" for name, value in line.env.items() if name not in given.env)
    withheld = (f"${name} (stands for a value that is not stored: set it)" for name in line.withheld)
    return [*changes(real, line.flags), *dropped, *new, *withheld]
