"""Secrets are passed around by name, and read only where they are used."""

from tracefit.replay.backends.settings import SECRET_NAME, read_variable
from tracefit.replay.core.errors import InputError
from tracefit.replay.servers.endpoint import checked_key


def read_secret(name: str) -> str:
    """The value of an environment variable, or for `prefect:BLOCK` of a Prefect Secret block."""
    if not (SECRET_NAME.fullmatch(name) and name.startswith("prefect:")):
        return read_variable(name)
    from prefect.blocks.system import Secret

    try:
        block = Secret.load(name.removeprefix("prefect:"), _sync=True)  # type: ignore[call-arg]
    except ValueError:
        raise InputError(
            f"Prefect has no Secret block for {name}. Create it, or name an environment variable."
        ) from None
    return checked_key(str(block.get()), name)  # type: ignore[union-attr]
