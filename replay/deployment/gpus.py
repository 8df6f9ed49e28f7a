"""GPUs: the built-in data sheets, and a user's own entries and prices."""

import difflib
import re
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from tracefit.replay.core.errors import InputError
from tracefit.replay.core.options import Options, explain
from tracefit.replay.core.text import read_toml

EXAMPLE_PRICE = "example price, December 2026"
_GPU_FILE = "a TOML file with a table for each GPU, such as [H100-SXM] and price_per_hour = 2.49"

_OTHER_PRICES = {"reserved_price_per_hour", "spot_price_per_hour"}

Family = Literal["ampere", "ada", "hopper", "blackwell", "blackwell-rtx"]


def _lower_case(value: object) -> object:
    return re.sub(r"[\s_]+", "-", value.strip().lower()) if isinstance(value, str) else value


class Gpu(Options):
    """One GPU's data sheet."""

    name: str
    aliases: tuple[str, ...] = ()
    memory_gib: float = Field(gt=0, le=4096)
    bandwidth_gb_s: float = Field(ge=1)
    tflops: float = Field(ge=0.01)
    """Dense 16-bit matrix arithmetic."""
    tflops_fp8: float | None = Field(default=None, ge=0.01)
    """Left out where the GPU has no 8-bit float arithmetic."""
    tflops_fp4: float | None = Field(default=None, ge=0.01)
    """Likewise for 4 bits."""
    family: Annotated[Family | None, BeforeValidator(_lower_case)] = None
    """Whose operator efficiencies it has. Left out, it takes the median of all."""
    power_limited: bool = False
    """Whether it throttles well below its peak under load, as a card of 150 W or less does."""
    link_gb_s: float = Field(default=32, ge=0.1)
    """To the other GPUs of a replica, one way. The default is PCIe 4."""
    price_per_hour: float | None = Field(default=None, gt=0)
    """Dollars for one GPU, on demand."""
    reserved_price_per_hour: float | None = Field(default=None, gt=0)
    """Dollars for one GPU that is paid for all month."""
    spot_price_per_hour: float | None = Field(default=None, gt=0)
    """Dollars for one GPU that the provider may take back."""
    owned: int = Field(default=0, ge=0)
    """How many you have already. A fleet uses them before it rents any."""
    owned_price_per_hour: float = Field(default=0, ge=0)
    """Dollars that using one of those costs."""
    available: int | None = Field(default=None, ge=0)
    """The most that a fleet may have, the owned ones included."""
    gpus_per_node: int | None = Field(default=None, gt=0, le=1024)
    """They are rented in whole nodes of this many. Left out, they are rented one by one."""
    host_memory_gib: float | None = Field(default=None, ge=0, le=4096)
    """The host memory, for each GPU, that CPU offload may take. Left out, it is 1.5 times the GPU's own."""
    host_memory_price_per_gib_hour: float = Field(default=0.005, ge=0)
    """Dollars for the host memory that CPU offload takes. The default is an example."""
    node_label: str | None = Field(
        default=None, pattern=r"^([a-zA-Z0-9_./-]+=)?[a-zA-Z0-9][a-zA-Z0-9_.-]{0,62}$"
    )
    """How Kubernetes labels its nodes, as KEY=VALUE. A value alone is for the GPU operator's label."""
    price_source: str | None = None

    @model_validator(mode="after")
    def _has_what_it_owns(self) -> Self:
        if self.available is not None and self.available < self.owned:
            raise ValueError("available counts the owned GPUs too, so it cannot be below owned")
        return self

    @property
    def steady_price(self) -> float | None:
        """Dollars an hour for a GPU that is rented all month, and that nobody can take back."""
        return min(filter(None, (self.price_per_hour, self.reserved_price_per_hour)), default=None)

    @property
    def offload_gib(self) -> float:
        return round(1.5 * self.memory_gib) if self.host_memory_gib is None else self.host_memory_gib

    def tflops_at(self, bits: int) -> float:
        """The peak for numbers of this size, or for the next larger that the GPU has."""
        return (bits <= 4 and self.tflops_fp4) or (bits <= 8 and self.tflops_fp8) or self.tflops

    @property
    def machine_gpus(self) -> int:
        """How many share one link. A rack of Grace Blackwell is one machine."""
        return 72 if self.name.startswith("GB") else self.gpus_per_node or 8

    @property
    def node_selector(self) -> str:
        """As KEY=VALUE. By default, the label that its maker's GPU operator sets."""
        key, product = ("nvidia.com/gpu.product", "NVIDIA-{}")
        if is_amd(self.name):
            key, product = "amd.com/gpu.product-name", "AMD_Instinct_{}_OAM"
        label = self.node_label or product.format(re.sub(r"[^A-Za-z0-9]+", "-", self.name).strip("-")[:40])
        return label if "=" in label else f"{key}={label}"

    @property
    def spellings(self) -> list[str]:
        """The name and the aliases, as they are compared."""
        return [_key(name) for name in (self.name, *self.aliases)]


def _key(name: str) -> str:
    """Drivers write `NVIDIA GeForce RTX 4090` for our RTX-4090."""
    return re.sub(r"nvidia|geforce|amd|instinct|intel|[\s_-]", "", name.lower())


def _match(name: str, gpus: Mapping[str, Gpu]) -> Gpu | None:
    named = (gpu for gpu in gpus.values() if _key(name) in gpu.spellings)
    return next(named, None)


@cache
def _built_in() -> dict[str, Gpu]:
    entries = tomllib.loads(Path(__file__).with_name("gpus.toml").read_text(encoding="utf-8"))
    return {
        name: Gpu(name=name, price_source=EXAMPLE_PRICE if "price_per_hour" in entry else None, **entry)
        for name, entry in entries.items()
    }


def known_gpus(gpu_file: Path | None = None, repriced: Mapping[str, Gpu] | None = None) -> dict[str, Gpu]:
    """The built-in GPUs by name. An entry of `gpu_file` changes the one of its name, or adds a new one."""
    gpus = {**_built_in(), **(repriced or {})}
    for name, entry in read_toml(gpu_file, _GPU_FILE).items() if gpu_file else ():
        if not isinstance(entry, dict):
            raise InputError(f"{gpu_file}: {name} must be a table. Write [{name}], then its figures.")
        base = _match(name, gpus)
        fields = base.model_dump() if base else {"name": name}
        if "price_per_hour" in entry:
            fields["price_source"] = "your GPU file"
        elif entry.keys() & _OTHER_PRICES and fields.get("price_source") in (EXAMPLE_PRICE, None):
            raise InputError(
                f"{gpu_file}, [{name}]: a reserved or spot price needs the on-demand price_per_hour beside "
                "it. If you have only one price, give it as price_per_hour."
            )
        try:
            gpu = Gpu(**(fields | entry))
        except ValidationError as error:
            raise InputError(f"{gpu_file}, [{name}]: {explain(error)}.") from None
        gpus[gpu.name] = gpu
    return gpus


def find_gpu(name: str, gpu_file: Path | None = None) -> Gpu:
    """The GPU of this name or alias, in any letter case."""
    return gpu_named(name, known_gpus(gpu_file))


def built_in_name(gpu: str | None) -> str | None:
    """Our name for a GPU, given an alias or the driver's name, if we know it."""
    found = _match(gpu or "", _built_in())
    return found.name if found else None


def is_amd(gpu: str | None) -> bool:
    return bool(re.search(r"\b(AMD|MI\d{3})", gpu or "", re.IGNORECASE))


def gpu_named(name: str, gpus: Mapping[str, Gpu]) -> Gpu:
    """`find_gpu` among `gpus`."""
    if gpu := _match(name, gpus):
        return gpu
    near = difflib.get_close_matches(name.upper(), gpus, n=1)
    raise InputError(
        f"Unknown GPU {name!r}.{f' Did you mean {near[0]}?' if near else ''} Choose from {', '.join(gpus)}, "
        "or describe your own in a file and pass --gpu-file."
    )
