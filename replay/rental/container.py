"""A rented container: its image, what it runs at boot, and the keys by which we know each other.

Both keys are derived from the account's key and the machine's name, by a one-way function. So the host key is
known before the machine exists, nothing is stored, and a rescheduled run can get back in.
"""

import base64
import hmac
import json
import re
import tempfile
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment.flags import NEWEST_VLLM, release
from tracefit.replay.deployment.gpus import is_amd
from tracefit.replay.rental import boot

_OFFICIAL = re.compile(r"(?:.*/)?vllm/vllm-openai(?::(?P<tag>[\w.-]+))?(?:@.*)?")
SILENCE_S = 1200  # a machine that hears nothing from us for this long deletes itself
_SOURCE_VARIABLE = "TRACEFIT_BOOT_SOURCE"


def image_for(gpu: str | None, named: str | None, version: str = NEWEST_VLLM) -> str:
    """The image that the user named, if it suits this GPU's vendor; by default vLLM's own."""
    tag = f"v{version}" if version.count(".") > 1 else f"v{version}.0"
    default = f"vllm/vllm-openai{'-rocm' if is_amd(gpu) else ''}:{tag}"
    for_amd = "rocm" in (named or "")
    if named and gpu and for_amd != is_amd(gpu) and (for_amd or _OFFICIAL.fullmatch(named)):
        vendor = "AMD" if for_amd else "NVIDIA"
        raise InputError(f"{named} is built for {vendor}'s GPUs, and {gpu} is none. Set image to {default}.")
    return named or default


def has_newest_vllm(image: str) -> bool:
    tag = re.search(r"vllm-openai(?:-rocm)?:v(\d+\.\d+)", image)
    return bool(tag and release(tag[1]) == release(NEWEST_VLLM))


def cuda_floor(image: str, gpu: str, asked: str | None) -> str | None:
    """The oldest CUDA that the machine's driver may have. GeForce cards lack forward compatibility."""
    needed, official = None, _OFFICIAL.fullmatch(image)
    tag = (official["tag"] or "latest") if official else ""
    if built_for := re.search(r"cu(\d\d)(\d)", tag):
        needed = f"{built_for[1]}.{built_for[2]}"
    elif tag.startswith(("latest", "nightly")) or release(tag) >= release(NEWEST_VLLM):
        needed = "13.2" if re.search(r"GeForce|RTX.?[345]0[6-9]0", gpu) else "13.0"
    if asked and needed and release(asked) < release(needed):
        raise InputError(f"{image} needs CUDA {needed} on {gpu}. Raise min_cuda_version, or drop it.")
    return None if is_amd(gpu) else asked or needed


@dataclass(frozen=True)
class SelfDeletion:
    """Calls, each a method, a URL and a body, in terms of the machine's own $VARIABLES."""

    key: str
    deletes: Sequence[tuple[str, str, str]]
    stops: Sequence[tuple[str, str, str]]  # these at least end the GPU's bill


def _pair(account_key: str, name: str, role: str) -> tuple[str, str]:
    seed = hmac.digest(account_key.encode(), f"{name} {role}".encode(), "sha256")
    key = Ed25519PrivateKey.from_private_bytes(seed)
    return (
        key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()).decode(),
        key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode(),
    )


def boot_command() -> list[str]:
    """What the machine runs. It is one short line, which any provider's form for a command can hold."""
    source = f"zlib.decompress(base64.b64decode(os.environ.pop('{_SOURCE_VARIABLE}')))"
    return ["python3", "-c", f"import base64,os,zlib;exec({source})"]


def boot_env(
    account_key: str, name: str, deadline: float, boot_timeout_s: float, deletion: SelfDeletion
) -> dict[str, str]:
    """What the machine is told. `deadline` is a Unix time."""
    orders = {
        "host_key": _pair(account_key, name, "host")[0],
        "client_key": _pair(account_key, name, "client")[1],
        "deadline": deadline,
        "silence_s": SILENCE_S,
        "booted_by": time.time() + boot_timeout_s,
        **asdict(deletion),
    }
    source = base64.b64encode(zlib.compress(Path(boot.__file__).read_bytes())).decode()
    return {_SOURCE_VARIABLE: source, boot.ORDERS_VARIABLE: json.dumps(orders)}


@contextmanager
def ssh_options(account_key: str, name: str) -> Iterator[list[str]]:
    """Options with which ssh offers only this machine's key, and trusts only its host key."""
    with tempfile.TemporaryDirectory(prefix="tracefit-") as folder:
        identity, known_hosts = Path(folder, "identity"), Path(folder, "known_hosts")
        identity.touch(0o600)
        identity.write_text(_pair(account_key, name, "client")[0])
        known_hosts.write_text(f"rented {_pair(account_key, name, 'host')[1]}\n")
        settings = {
            "IdentityFile": f'"{identity}"',
            "IdentitiesOnly": "yes",
            "HostKeyAlias": "rented",
            "UserKnownHostsFile": f'"{known_hosts}"',
            "GlobalKnownHostsFile": "/dev/null",
            "StrictHostKeyChecking": "yes",
            "CheckHostIP": "no",
        }
        yield [f"-o{option}={value}" for option, value in settings.items()]
