"""Any cloud, through the user's own commands to provision a machine and to release it.

A command may hold a key, so the store gets only a digest of them. `reap` finds them again in a private file
on the machine that rented, or in the experiment file.
"""

import hashlib
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.core.text import read_toml
from tracefit.replay.deployment.harmless import key_like
from tracefit.replay.rental.leases import moment, session_of
from tracefit.replay.rental.provider import Machine, Need, NeverBooted, Offer, Provider
from tracefit.replay.servers.link import Transport, opening
from tracefit.replay.servers.process import (
    Command,
    filled,
    guarded,
    last_lines,
    locked,
    wait_checking,
    words_of,
)

_RELEASE_S = 400  # with the checks before and after it, within the 600 for which a watchdog waits
_REACH_S = 60  # provision has waited for the machine, so it must answer soon
_ASK_S = 45
_ALIVE = "tracefit-is-there"
_TO_DELETE = ("exec", "release", "list_machines")  # the keys of [server] that deleting a machine takes


@dataclass
class Commands(Provider):
    """A machine counts as running while the cloud lists it, or while it answers."""

    name = "exec"
    lists_machines = False
    patience_s = 120
    boot_timeout_s = _REACH_S

    exec: Command
    python: str
    release: Command
    folder: str  # where the commands run
    list_machines: Command | None = None
    provision: Command = ""
    provision_timeout_s: float = 900

    @classmethod
    def of_lease(cls, name: str, stored: str) -> "Commands":
        """Find the commands again, from the `stored_arguments` of a lease."""
        record = json.loads(stored)
        if isinstance(record, list):  # format 2 kept the commands themselves
            return cls(*record)
        with suppress(OSError, ValueError):
            return cls(*json.loads(_private_file(name).read_text()))
        for folder in (Path(record["folder"]), Path(record["relative_folder"]).absolute()):
            for file in sorted(folder.glob("*.toml")):
                with suppress(InputError, KeyError, AttributeError):
                    server = read_toml(file, "an experiment file")["server"]
                    if _digest(name, [server.get(key) for key in _TO_DELETE]) == record["digest"]:
                        own = (server["exec"], record["python"], server["release"], str(folder))
                        return cls(*own, server.get("list_machines"))
        raise RunError(
            f"The release command of {name} is not on this machine, and the store never holds it. Run "
            f"`tracefit reap` where the experiment ran, or put its unchanged file in {record['folder']}."
        )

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
        with suppress(OSError):  # the experiment file has the commands too
            _private_file(name).parent.mkdir(0o700, parents=True, exist_ok=True)
            _private_file(name).touch(0o600)
            _private_file(name).write_text(json.dumps(self.arguments()))
        # If we are killed, its guardian keeps the lock until it has ended, so no release comes too early.
        with locked(_lock_file(name)) as lock, guarded(words, env, Path(self.folder), [lock or 0]) as process:
            if (status := wait_checking(process.wait, self.provision_timeout_s, check)) != 0:
                ending = "ran past boot_timeout" if status is None else f"exited with status {status}"
                said = last_lines(process.output(), self._secrets)
                raise NeverBooted(f"provision {ending}. Its last lines:\n{said}")
        return _running(name)

    def machine(self, machine_id: str) -> Machine:
        return _running(machine_id)

    def machines(self) -> Iterator[Machine]:
        return iter(())

    def named(self, name: str, *, expected: bool = False) -> list[Machine]:
        return [_running(name)]

    def delete(self, machine_id: str) -> None:
        with locked(_lock_file(machine_id), f"the provisioning of {machine_id} to end"):
            with suppress(OSError, subprocess.SubprocessError):  # not every release ends what runs there
                ending = opening("end", session_of(machine_id), "*", 0).encode()
                subprocess.run(
                    self._transport(machine_id).command, input=ending, capture_output=True, timeout=_ASK_S
                )
            _lock_file(machine_id).unlink(missing_ok=True)
        status, output = self._run(self.release, machine_id, _RELEASE_S)
        ended = "exited with status 0" if status == 0 else "failed"
        # A network that is down fails release and exec alike, so only a list can overrule a failure.
        if status != 0 and not self.list_machines:
            problem = (
                "release failed. Without list_machines, it must succeed for a machine that is gone, too."
            )
        elif not self.is_gone_soon(lambda: self._is_listed(machine_id)):
            problem = f"release {ended}, and list_machines still prints its name."
        elif not self.is_gone_soon(lambda: self._answers(machine_id)):  # a list may cut a long name short
            problem = f"release {ended}, and exec still reaches it."
        else:
            with suppress(OSError):
                _private_file(machine_id).unlink()
            return
        raise self._not_gone(machine_id, problem, output)

    def _answers(self, name: str) -> bool:
        # An error may quote the command, so the mark must be a line of its own.
        return _ALIVE in self._run([*self._exec, "echo", _ALIVE], name, _ASK_S)[1].splitlines()

    def _is_listed(self, name: str) -> bool:
        if not self.list_machines:
            return False
        status, output = self._run(self.list_machines, name, _ASK_S, errors=False)
        if status != 0:
            raise self._not_gone(name, "list_machines failed, so the machine is not known to be gone.", "")
        return name in output

    def _run(
        self, command: Command, name: str, timeout_s: float, *, errors: bool = True
    ) -> tuple[int | None, str]:
        """Run a command, which goes on if we are killed. Its status is None after the time-out."""
        words, env = filled(command, {"name": name})
        with tempfile.TemporaryFile() as output:
            try:
                status = subprocess.run(
                    words,
                    cwd=self.folder if os.path.isdir(self.folder) else None,
                    env=os.environ | env,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output if errors else subprocess.DEVNULL,
                    timeout=timeout_s,
                    start_new_session=True,
                ).returncode
            except subprocess.TimeoutExpired:
                status = None
            except OSError as error:
                raise self._not_gone(name, f"Cannot run {words[0]}: {error.strerror}.", "") from None
            output.seek(0)
            return status, output.read().decode(errors="replace")

    def _not_gone(self, name: str, problem: str, output: str) -> RunError:
        return RunError(
            f"{problem} Delete the machine by hand, and then run `tracefit reap --forget {name}`.\n"
            f"{last_lines(output, self._secrets)}".rstrip()
        )

    @property
    def _secrets(self) -> list[str]:
        """A command that fails may print its own words."""
        commands = (self.exec, self.provision, self.release, self.list_machines or "")
        return key_like(each if isinstance(each, str) else " ".join(each) for each in commands)

    @property
    def _exec(self) -> list[str]:
        return words_of(self.exec, Path(self.folder))

    def transport(self, machine: Machine) -> AbstractContextManager[Transport]:
        return nullcontext(self._transport(machine.name))

    def _transport(self, name: str) -> Transport:
        return Transport(name, filled(self._exec, {"name": name})[0], self.python, key_like(self._exec))

    def arguments(self) -> list[object]:
        return [self.exec, self.python, self.release, self.folder, self.list_machines]

    def stored_arguments(self, name: str) -> dict[str, Any]:
        return {
            "digest": _digest(name, [getattr(self, key) for key in _TO_DELETE]),
            "folder": self.folder,
            "relative_folder": os.path.relpath(self.folder),  # a worker's checkout moves from run to run
            "python": self.python,
        }


def _digest(name: str, commands: Sequence[object]) -> str:
    """A slow digest, so that a weak password cannot be found from it by trial."""
    return hashlib.pbkdf2_hmac("sha256", json.dumps(commands).encode(), name.encode(), 100_000).hex()


def _private_file(name: str) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "tracefit", "leases", f"{name}.json")


def _running(name: str) -> Machine:
    return Machine(name, name, "running", address=name)


def _lock_file(name: str) -> Path:
    return Path(tempfile.gettempdir(), f"tracefit-{hashlib.sha256(name.encode()).hexdigest()[:16]}.lock")
