"""Any cloud, through the user's own commands to provision a machine and to release it."""

import hashlib
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from tracefit.replay.errors import RunError
from tracefit.replay.locks import locked
from tracefit.replay.rental.leases import moment, session_of
from tracefit.replay.rental.provider import Machine, Need, NeverBooted, Offer, Provider
from tracefit.replay.servers.process import guarded, last_lines
from tracefit.replay.servers.remote.transport import Transport, opening

Command = str | Sequence[str]
_RELEASE_S = 540  # a watchdog waits for 600
_REACH_S = 60  # provision has waited for the machine, so it must answer soon


def filled(command: Command, values: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """The words and the variables of a user's command. A list runs as it is, and a string in the shell.

    Each value is there as {name} and as $TRACEFIT_NAME, and never becomes shell code.
    """
    env = {f"TRACEFIT_{name.upper()}": value for name, value in values.items()}
    words = ["sh", "-c", command, "sh"] if isinstance(command, str) else list(command)
    for name, value in values.items():
        text = f'"$TRACEFIT_{name.upper()}"' if isinstance(command, str) else value
        words = [word.replace(f"{{{name}}}", text) for word in words]
    return words, env


@dataclass
class Commands(Provider):
    """It cannot ask the cloud, so a machine counts as running until its release has succeeded."""

    name = "exec"
    lists_machines = False
    patience_s = 120
    boot_timeout_s = _REACH_S

    exec: Sequence[str]
    python: str
    release: Command
    folder: str  # where the commands run
    provision: Command = ""
    provision_timeout_s: float = 900

    def offers(self, need: Need) -> list[Offer]:
        assert need.price_per_hour
        return [
            Offer(gpu, gpu or "GPU", need.price_per_hour, True, need.gpu_count, need.image)
            for gpu in need.gpus
        ]

    def create(self, name: str, offer: Offer, deadline: float, check: Callable[[], None]) -> Machine:
        about = {
            "gpu": offer.gpu,
            "gpu_count": str(offer.gpu_count),
            "deadline": moment(deadline).isoformat(),
        }
        words, env = filled(self.provision, {"name": name, **about})
        give_up = time.monotonic() + self.provision_timeout_s
        # If we are killed, its guardian keeps the lock until it has ended, so no release comes too early.
        with locked(_lock_file(name)) as lock, guarded(words, env, Path(self.folder), [lock or 0]) as process:
            while (status := process.wait(0.5)) is None and time.monotonic() < give_up:
                check()
            if status != 0:
                ending = "ran past boot_timeout" if status is None else f"exited with status {status}"
                raise NeverBooted(f"provision {ending}. Its last lines:\n{last_lines(process.output())}")
        return _running(name)

    def machine(self, machine_id: str) -> Machine:
        return _running(machine_id)

    def machines(self) -> Iterator[Machine]:
        return iter(())

    def named(self, name: str, *, expected: bool = False) -> list[Machine]:
        return [_running(name)]

    def delete(self, machine_id: str) -> None:
        words, env = filled(self.release, {"name": machine_id})
        with locked(_lock_file(machine_id), f"the provisioning of {machine_id} to end"):
            with suppress(OSError, subprocess.SubprocessError):  # not every release ends what runs there
                ending = opening("end", session_of(machine_id), "*", 0).encode()
                subprocess.run(
                    self._transport(machine_id).command, input=ending, capture_output=True, timeout=45
                )
            _lock_file(machine_id).unlink(missing_ok=True)
        # It has no guardian: it must run to its end even if we are killed meanwhile.
        with tempfile.TemporaryFile() as output:
            try:
                subprocess.run(
                    words,
                    cwd=self.folder if os.path.isdir(self.folder) else None,
                    env=os.environ | env,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    timeout=_RELEASE_S,
                    start_new_session=True,
                    check=True,
                )
            except (OSError, subprocess.SubprocessError) as error:
                output.seek(0)
                said = last_lines(output.read().decode(errors="replace")) or type(error).__name__
                raise RunError(
                    f"release failed for {machine_id}. It must succeed for a machine that is gone, too. If "
                    f"you are sure that this one is, run `tracefit reap --forget {machine_id}`.\n{said}"
                ) from None

    def transport(self, machine: Machine) -> AbstractContextManager[Transport]:
        return nullcontext(self._transport(machine.name))

    def _transport(self, name: str) -> Transport:
        return Transport(name, filled(self.exec, {"name": name})[0], self.python)

    def arguments(self) -> list[object]:
        return [self.exec, self.python, self.release, self.folder]

    stored_arguments = arguments


def _running(name: str) -> Machine:
    return Machine(name, name, "running", address=name)


def _lock_file(name: str) -> Path:
    return Path(tempfile.gettempdir(), f"tracefit-{hashlib.sha256(name.encode()).hexdigest()[:16]}.lock")
