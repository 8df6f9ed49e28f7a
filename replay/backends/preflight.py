"""What can be known of a config before any machine is started."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial

from tracefit.replay.core.errors import Check, InputError, NotKnown, attempt
from tracefit.replay.deployment import hub
from tracefit.replay.deployment.flags import NEWEST_VLLM, flag, table
from tracefit.replay.deployment.gpus import built_in_name, find_gpu
from tracefit.replay.deployment.models.finding import built_in_models, find_model
from tracefit.replay.rental.container import has_newest_vllm, image_for
from tracefit.replay.servers.config import Config
from tracefit.replay.simulator.memory import GIB

_CACHES_GB = 10  # for compiled graphs and downloads in progress
_OFFLOADING = ("cpu_offload_gb", "offload_group_size")


def check_configs(
    configs: Sequence[Config], token: Callable[[], str | None], disk_gb: int | None
) -> Iterator[Check]:
    """Check flags, models and sizes. `disk_gb` is given for a new machine, which has only vLLM's image."""
    fresh = disk_gb is not None
    size = cache(partial(_checkpoint_bytes, token=token, fresh=fresh))
    checks = []
    for config in (config for config in configs if config.engine.name == "vllm"):
        checkpoint = partial(size, str(config.model), config.flags.get("revision"))
        checks += [
            attempt("flags", partial(_flags, config, fresh)),
            attempt("model", partial(_model, config, checkpoint)),
            attempt("weights", partial(_weights, config, checkpoint)),
            *([attempt("image", partial(_image, config))] if config.image else []),
        ]
    if disk_gb is not None:
        models = {(str(config.model), config.flags.get("revision")) for config in configs}
        checks.append(
            attempt(
                "disk", lambda: _disk([_download_bytes(partial(size, *m), m[0]) for m in models], disk_gb)
            )
        )
    return iter(dict.fromkeys(checks))


def _flags(config: Config, fresh: bool) -> str:
    rows = [flag(name) for name in config.flags]
    if problems := [problem for row in rows if (problem := row.problem_with(config.flags[row.name]))]:
        raise InputError(f"Config {config.name}: {'; '.join(problems)}. Correct it.")
    if unknown := [row.name for row in rows if row.effect == "unknown" or row.retired]:
        near = difflib.get_close_matches(unknown[0], table().keys() - set(unknown), n=1)
        problem = f"Config {config.name}: vLLM {NEWEST_VLLM} has no flag {', '.join(unknown)}."
        if has_newest_vllm(config.image) if config.image else fresh:
            raise InputError(f"{problem} {f'Did you mean {near[0]}?' if near else 'Drop it.'}")
        raise NotKnown(f"{problem} Your version may have it.")
    return f"vLLM {NEWEST_VLLM} takes every flag."


def _checkpoint_bytes(model: str, revision: str | None, token: Callable[[], str | None], fresh: bool) -> int:
    if model in built_in_models():
        raise InputError(f"{model} is tracefit's own name. A server needs {find_model(model).serve_as}.")
    if not hub.is_id(model):
        raise NotKnown(f"{model} is no Hugging Face id, so only the machine can tell whether it has it.")
    try:
        return hub.checkpoint_bytes(model, revision, token())
    except hub.Unreachable as error:
        raise NotKnown(str(error)) from None
    except InputError as error:
        raise (
            error if fresh else NotKnown(f"{error} The machine may have a token or a copy of its own.")
        ) from None


def _model(config: Config, checkpoint: Callable[[], int]) -> str:
    return f"{config.model} can be read, and has {checkpoint() / 1e9:,.1f} GB of weights."


def _download_bytes(checkpoint: Callable[[], int], model: str) -> float:
    with suppress(InputError, NotKnown):
        return checkpoint()
    return _loaded_bytes(model, None)


def _loaded_bytes(name: str, quantization: str | None) -> float:
    try:
        model = find_model(name)
        return model.quantized(quantization).weight_bytes
    except InputError:
        raise NotKnown(f"The size of {name} is not known.") from None


def _weights(config: Config, checkpoint: Callable[[], int]) -> str:
    if not (gpu := built_in_name(config.gpu)) or any(config.flags.get(name) for name in _OFFLOADING):
        raise NotKnown("Whether the weights fit is known only for a built-in gpu, and without offloading.")
    quantization, parallel = config.flags.get("quantization"), config.parallel
    try:
        size = _loaded_bytes(str(config.model), quantization)
    except NotKnown:
        size = 0
    with suppress(InputError, NotKnown):  # its files are an upper bound, whatever our own count says
        size = min(size, checkpoint()) or size or (0 if quantization else checkpoint())
    if not size:
        raise NotKnown(f"The size of {config.model} is not known.")
    each = size / parallel.gpus / GIB  # under data parallelism a lower bound
    share = flag("gpu_memory_utilization").canonical(config.flags.get("gpu_memory_utilization", 1))
    room = find_gpu(gpu).memory_gib * (share if isinstance(share, float) else 1)
    said = f"The weights take {each:,.1f} GiB of the {room:,.1f} on each of {parallel.gpus} × {gpu}"
    if each >= room:
        raise InputError(
            f"{said}, so {config.model} does not fit. Raise gpu_count, or choose a larger GPU or "
            "smaller weights."
        )
    return f"{said}."


def _image(config: Config) -> str:
    return f"{image_for(config.gpu, config.image)} is not known to be for another vendor's GPUs."


def _disk(sizes: Sequence[float], disk_gb: int) -> str:
    needed = int(sum(sizes) / 1e9) + 1 + _CACHES_GB
    if needed > disk_gb:
        raise InputError(
            f"The weights and caches do not fit the disk of {disk_gb} GB. Set disk_gb to {needed}."
        )
    return f"They need about {needed} GB of {disk_gb}."
