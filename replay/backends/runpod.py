"""A pod that tracefit rents from RunPod, and deletes."""

import math
from collections.abc import Sequence
from typing import Any

from pydantic import Field

from tracefit.replay.backends.backend import Booking, SecretName
from tracefit.replay.backends.remote import HostBackend, RentalKeys, SshConfigKeys, ssh_options
from tracefit.replay.core.errors import InputError
from tracefit.replay.rental.runpod import RunPod
from tracefit.replay.servers.config import Config
from tracefit.replay.workload.options import ClientOptions

_SPARE_DISK_GB = 60


class RunPodKeys(RentalKeys, SshConfigKeys):
    per_config = exclusive = ("gpu_fallbacks", "image")

    gpu_fallbacks: list[str] = []
    """For runpod: the kinds of GPU to take, in order, when gpu cannot be had."""
    provider_key: SecretName | None = None
    """For runpod: the name of the account's API key, written like api_key. Default: RUNPOD_API_KEY."""
    share_provider_key: bool = False
    """For runpod: give the machine that key, so that it can surely delete itself at its deadline."""
    disk_gb: int = Field(100, gt=0, le=100_000)
    """For runpod: the disk, which must hold the model. 70B parameters at 16 bits need 200."""
    min_cuda_version: str | None = Field(None, pattern=r"^\d+\.\d+$")
    """For runpod: the oldest CUDA, such as "13.0", that the driver may have. Default: what vLLM's image
    needs."""


class RunPodBackend(HostBackend[RunPodKeys]):
    Keys = RunPodKeys
    needs = ("model", "gpu")
    states_prices = True
    uses_docker = False  # the pod is the image
    lacks_gpus = ("A100-40GB", "A10G")

    @property
    def rents(self) -> bool:
        return True

    @property
    def new_disk_gb(self) -> int:
        return self.keys.disk_gb

    def for_a_plan(self, checkpoint_gb: float) -> dict[str, Any]:
        return {"disk_gb": math.ceil(checkpoint_gb) + _SPARE_DISK_GB}

    def secret_names(self) -> list[str]:
        return [*super().secret_names(), self._key_name]

    @property
    def _key_name(self) -> str:
        return self.keys.provider_key or RunPod.key_variable

    def gpu_choices(self, config: Config) -> list[str]:
        return [str(config.gpu), *self.keys_of(config).gpu_fallbacks]

    def check(self, configs: Sequence[Config], client: ClientOptions, max_usd: float | None) -> None:
        super().check(configs, client, max_usd)
        if len({(c.hardware, c.image) for c in configs}) > len({c.hardware for c in configs}):
            raise InputError(
                "A rented pod has one image, so configs that share its GPU cannot differ in image. Compare "
                'images with kind = "ssh", on a host that has Docker.'
            )

    def check_this_machine(self, configs: Sequence[Config]) -> None:
        ssh_options(self.path(self.keys.ssh_config))

    def provider(self, booking: Booking) -> RunPod:
        own = self.keys
        return RunPod(
            booking.read_secret(self._key_name),
            disk_gb=own.disk_gb,
            boot_timeout_s=own.boot_timeout,
            min_cuda_version=own.min_cuda_version,
            share_key=own.share_provider_key,
            ssh_options=ssh_options(self.path(own.ssh_config)),
            python=own.python,
        )
