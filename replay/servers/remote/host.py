"""A host that is ready for work: ours alone, with the timed client installed."""

import base64
import hashlib
import itertools
import json
import logging
import sysconfig
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import httpx

from tracefit.replay.client.messages import HEADERS_VARIABLE
from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.servers import guardian
from tracefit.replay.servers.local import GPU_IDENTITY_COMMAND, gpu_identity
from tracefit.replay.servers.process import last_lines
from tracefit.replay.servers.remote.agent import CHUNK_BYTES
from tracefit.replay.servers.remote.link import Link

log = logging.getLogger(__name__)

_CLIENT = "tracefit_client"
_DEPENDENCIES = ("httptools", "msgspec")
_OLDEST_PYTHON = [3, 10]
_FEWEST_CORES = 2
_STOP_S = 90


@dataclass(frozen=True)
class Job:
    """A command that runs on the host, whatever becomes of the connection."""

    link: Link
    name: str

    def wait(self, seconds: float = 0) -> int | None:
        """The exit status, or None if the job is still running by then."""
        status: int | None = self.link.call("wait", job=self.name, seconds=seconds)
        return status

    def stop(self) -> None:
        """End it, with its children. A host that is lost does that by itself."""
        with suppress(RunError):
            self.link.call("wait", job=self.name, seconds=_STOP_S, stop=True, hurried=True)

    def output(self) -> str:
        """The end of what it printed."""
        data = self.link.call("read", path=f"{self.name}.log", offset=-65_536, hurried=True)
        return base64.b64decode(data).decode(errors="replace")


class Host:
    """`check` raises if the work must stop. It is called during every wait."""

    def __init__(self, link: Link, check: Callable[[], None]) -> None:
        self.link, self.check, self._numbers = link, check, itertools.count(1)
        facts = link.call("facts")
        self.python, self.home, self.folder = (str(facts[key]) for key in ("python", "home", "folder"))
        self.visible_gpus: str | None = facts["visible_gpus"]
        self.slurm_cpus: list[int] | None = facts["slurm_cpus"]
        if facts["version"] < _OLDEST_PYTHON:
            raise InputError(
                f"{self.python} on {link.name} is older than Python 3.10. Name another in python under "
                "[server], such as the one that vLLM is installed in."
            )
        if facts["cores"] < _FEWEST_CORES:
            raise InputError(
                f"{link.name} gives us {facts['cores']:g} CPU, so vLLM and the load generator would wait for "
                "each other and every timing would be too long. Ask for 8 or more: with --cpus-per-task for "
                "salloc, or limits.cpu for a pod."
            )
        if not link.call("claim"):
            log.info("Waiting for %s, which another run of tracefit is using.", link.name)
            while not link.call("claim"):
                check()
                time.sleep(1)
        self.put(Path(guardian.__file__), "guardian.py")
        self._install_client(facts["abi"])
        status, listing = self.run(GPU_IDENTITY_COMMAND)
        self.gpu, self.gpu_uuid = gpu_identity(listing if status == 0 else "")
        identity = hashlib.sha256(f"{facts['machine_id']}{self.gpu_uuid}".encode()).hexdigest()
        self.machine = f"{facts['hostname']}-{identity[:6]}"

    def put(self, source: Path, path: str) -> None:
        with source.open("rb") as file:
            for offset in range(0, max(source.stat().st_size, 1), CHUNK_BYTES):
                data = base64.b64encode(file.read(CHUNK_BYTES)).decode()
                self.link.call("write", path=path, offset=offset, data=data)

    def start(
        self, command: Sequence[str], env: Mapping[str, str], cwd: str, after: Sequence[str] = ()
    ) -> Job:
        """`after` is run once the command has ended."""
        job = Job(self.link, f"job-{next(self._numbers)}")
        self.link.call("start", job=job.name, command=command, env=dict(env), cwd=cwd, after=after)
        return job

    def run(self, command: Sequence[str], timeout_s: float = 300) -> tuple[int | None, str]:
        """The exit status and the output of a command."""
        job = self.start(command, {"PYTHONPATH": f"{self.folder}/lib"}, self.folder)
        deadline = time.monotonic() + timeout_s
        while (status := job.wait(1)) is None and time.monotonic() < deadline:
            self.check()
        job.stop()
        return status, job.output()

    def start_client(self, schedule: Path, journal: Path, headers: Mapping[str, str]) -> "RemoteClient":
        folder = f"run-{next(self._numbers)}"
        self.put(schedule, f"{folder}/schedule")
        command = [self.python, "-m", _CLIENT, f"{folder}/schedule", f"{folder}/journal", "--detached"]
        env = {"PYTHONPATH": f"{self.folder}/lib", HEADERS_VARIABLE: json.dumps(dict(headers))}
        return RemoteClient(self.start(command, env, self.folder), folder, journal)

    def _install_client(self, abi: str) -> None:
        """Use the host's own libraries, as beside vLLM; else ours, if they fit; else those from pip."""

        def trial() -> tuple[int | None, str]:
            return self.run([self.python, "-c", f"import {_CLIENT}.loop"])

        self._put_package("tracefit.replay.client", _CLIENT)
        if trial()[0] == 0:
            return
        if abi == sysconfig.get_config_var("EXT_SUFFIX"):
            for name in _DEPENDENCIES:
                self._put_package(name, name)
            if trial()[0] == 0:
                return
        # The newest releases that the host's Python has, up to ours.
        wanted = [f"{name}<={version(name)}" for name in _DEPENDENCIES]
        pip = [self.python, "-m", "pip", "install", "--upgrade", "--only-binary=:all:", "--target", "lib"]
        _, said = self.run([*pip, *wanted])
        status, problem = trial()
        if status != 0:
            raise RunError(
                f"The load generator needs {' and '.join(_DEPENDENCIES)} on {self.link.name}. Install them "
                f"or pip there, or name vLLM's Python in python under [server].\n{last_lines(said + problem)}"
            )

    def _put_package(self, package: str, name: str) -> None:
        for relative, path in _code_in(Path(str(files(package)))):
            self.put(path, f"lib/{name}/{relative}")


def _code_in(folder: Path) -> Iterator[tuple[str, Path]]:
    for path in folder.rglob("*"):
        if path.suffix in (".py", ".so"):
            yield path.relative_to(folder).as_posix(), path


@dataclass(frozen=True)
class RemoteClient:
    """The timed client on the host. Its journal is copied here as it grows."""

    job: Job
    folder: str
    journal: Path

    def wait(self, timeout_s: float) -> bool:
        over = self.job.wait(timeout_s) is not None
        self._copy(hurried=False)
        return over

    def stop(self) -> str:
        self.job.stop()
        with suppress(RunError, OSError):
            self._copy(hurried=True)
            self.job.link.call("remove", path=self.folder, hurried=True)
            return self.job.output()
        return ""

    def _copy(self, hurried: bool) -> None:
        with self.journal.open("ab") as file:
            size = CHUNK_BYTES
            while size == CHUNK_BYTES:
                path, offset = f"{self.folder}/journal", file.tell()
                size = file.write(
                    base64.b64decode(self.job.link.call("read", path=path, offset=offset, hurried=hurried))
                )


class Loopback(httpx.BaseTransport):
    """Untimed HTTP calls to 127.0.0.1 on the host. No port is opened or forwarded on either side."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        status, text = self._link.call(
            "fetch",
            port=request.url.port,
            method=request.method,
            path=request.url.raw_path.decode(),
            headers=dict(request.headers) | {"accept-encoding": "identity"},
            body=request.read().decode(),
            seconds=request.extensions["timeout"]["read"],
        )
        if status is None:
            raise httpx.ConnectError(text)
        return httpx.Response(status, text=text)
