"""Another machine as a host: ours alone, with the timed client. It runs engines plainly or in Docker."""

import base64
import hashlib
import itertools
import logging
import sysconfig
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path, PurePosixPath

import httpx

from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.core.text import MIB
from tracefit.replay.deployment.flags import number_in
from tracefit.replay.deployment.gpus import is_amd
from tracefit.replay.servers import guardian
from tracefit.replay.servers.agent import CHUNK_BYTES
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import Endpoint
from tracefit.replay.servers.launch import GPU_IDENTITY_COMMAND, SetupFault, gpu_identity
from tracefit.replay.servers.link import Link
from tracefit.replay.servers.process import last_lines, wait_checking

log = logging.getLogger(__name__)

_CLIENT = "tracefit_client"
_DEPENDENCIES = ("httptools", "msgspec")
_OLDEST_PYTHON = [3, 10]
_FEWEST_CORES = 2
_STOP_S = 90
_WORKERS_SHM_BYTES = 160 * MIB  # the ring through which the engine reaches several workers
_AMD_DEVICES = (
    "--device=/dev/kfd",
    "--device=/dev/dri",
    "--group-add=video",
    "--security-opt=seccomp=unconfined",
)


@dataclass(frozen=True)
class RemoteProcess:
    """A command that runs on the host, whatever becomes of the connection."""

    link: Link
    name: str

    def wait(self, seconds: float = 0) -> int | None:
        """The exit status, or None if the job is still running by then."""
        status: int | None = self.link.call("wait", job=self.name, seconds=seconds)
        return status

    def stop(self) -> None:
        """End the command, with its children. A host that is lost does that by itself."""
        with suppress(RunError):
            self.link.call("wait", job=self.name, seconds=_STOP_S, stop=True, hurried=True)

    def output(self) -> str:
        """The end of the command's output."""
        data = self.link.call("read", path=f"{self.name}.log", offset=-65_536, hurried=True)
        return base64.b64decode(data).decode(errors="replace")


class RemoteHost:
    """A host behind a link. `check` is called during every wait, and raises if the work must stop."""

    uses_docker = True  # for a config that names an image; a rented pod is that image already
    price_per_hour: float | None = None  # of a rented machine

    def __init__(self, link: Link, check: Callable[[], None]) -> None:
        self.link, self._check, self._numbers = link, check, itertools.count(1)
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

    def free_port(self) -> int:
        return int(self.link.call("free_port"))

    @contextmanager
    def run_engine(
        self, config: Config, port: int, secret_env: Mapping[str, str]
    ) -> Iterator[tuple[RemoteProcess, Mapping[str, str]]]:
        self._check_shared_memory(config)
        process, env = self._start_engine(config, port, secret_env)
        try:
            yield process, env
        finally:
            process.stop()

    def downloaded(self, model: str, env: Mapping[str, str]) -> Sequence[int]:
        return [*self.link.call("downloaded", model=model, env=env)]

    def endpoint(self, bare: Endpoint) -> Endpoint:
        return replace(
            bare,
            transport=Loopback(self.link),
            run_client=self._run_client,
            gpu=self.gpu,
            gpu_uuid=self.gpu_uuid,
            visible_gpus=self.visible_gpus if bare.visible_gpus is None else bare.visible_gpus,
            machine=self.machine,
            price_per_hour=self.price_per_hour,
        )

    def check(self) -> None:
        self._check()

    def put(self, source: Path, path: str) -> None:
        with source.open("rb") as file:
            for offset in range(0, max(source.stat().st_size, 1), CHUNK_BYTES):
                data = base64.b64encode(file.read(CHUNK_BYTES)).decode()
                self.link.call("write", path=path, offset=offset, data=data)

    def start(
        self, command: Sequence[str], env: Mapping[str, str], cwd: str, after: Sequence[str] = ()
    ) -> RemoteProcess:
        """Start a command. `after` is run once it has ended."""
        job = RemoteProcess(self.link, f"job-{next(self._numbers)}")
        self.link.call("start", job=job.name, command=command, env=dict(env), cwd=cwd, after=after)
        return job

    def run(self, command: Sequence[str], timeout_s: float = 300) -> tuple[int | None, str]:
        """The exit status and the output of a command."""
        job = self.start(command, {"PYTHONPATH": f"{self.folder}/lib"}, self.folder)
        status = wait_checking(job.wait, timeout_s, self.check)
        job.stop()
        return status, job.output()

    def _check_shared_memory(self, config: Config) -> None:
        """Refuse too little /dev/shm now, because vLLM may load the whole model before it fails."""
        if config.engine.name != "vllm":
            return
        needed = _WORKERS_SHM_BYTES if config.parallel.gpus > config.parallel.data else 0
        if config.flags.get("kv_offloading_backend", "native") == "native":
            needed += int((number_in(config.flags.get("kv_offloading_size")) or 0) * 1024 * MIB)
        if needed and (free := self.link.call("free_shm_bytes")) is not None and free < needed:
            raise SetupFault(
                f"{config.name} needs {needed // MIB:,} MiB in /dev/shm, and {self.link.name} has "
                f"{free // MIB:,}. In a pod, mount an emptyDir with medium: Memory there. For Docker, use "
                "--ipc=host."
            )

    def _docker_gpus(self) -> str:
        """The value of --gpus. Docker's daemon sees every GPU, and a Slurm job numbers them differently."""
        uuids = self.gpu_uuid.split(",") if self.gpu_uuid else []
        by_index = {str(index): uuid for index, uuid in enumerate(uuids)}
        if self.visible_gpus:
            uuids = [by_index.get(each, each) for each in self.visible_gpus.split(",")]
        elif not self.slurm_cpus:
            return "all"
        return f'"device={",".join(uuids)}"'  # Docker reads the option as CSV

    def _start_engine(
        self, config: Config, port: int, secret_env: Mapping[str, str]
    ) -> tuple[RemoteProcess, dict[str, str]]:
        home, env = self.home, {**config.environment(), **secret_env}
        model = _at_home(str(config.model), home)
        program, *words = (model if word == config.model else word for word in config.command(port))
        if not (image := config.image) or not self.uses_docker:
            return self.start([_at_home(program, home), *words], env, home), env
        container = f"{PurePosixPath(self.folder).name}-{port}"
        # The host's caches outlive the container, so weights are fetched and graphs compiled only once.
        caches = {"HF_HOME": f"{home}/.cache/huggingface", "VLLM_CACHE_ROOT": f"{home}/.cache/vllm"}
        env = caches | env
        volumes = [f"{folder}:{folder}" for folder in caches.values()]
        volumes += [f"{model}:{model}:ro"] if model.startswith("/") else []
        # Those that may be secret are passed by name, which keeps them out of the process list.
        private = {name: env[name] for name, shown in config.line.env.items() if shown != env[name]}
        private |= secret_env
        docker = [
            *("docker", "run", "--rm", f"--name={container}", "--ipc=host"),
            *(_AMD_DEVICES if is_amd(config.gpu) or "rocm" in image else (f"--gpus={self._docker_gpus()}",)),
            *([f"--cpuset-cpus={','.join(map(str, cpus))}"] if (cpus := self.slurm_cpus) else []),
            "--network=host",  # Docker's port proxy would be in every timing
            *(f"--volume={volume}" for volume in volumes),
            *(f"--env={name}" if name in private else f"--env={name}={env[name]}" for name in env),
            *(f"--entrypoint={program}", image, *words),
        ]
        return self.start(docker, private, home, after=["docker", "rm", "--force", container]), env

    @contextmanager
    def _run_client(self, schedule: Path, journal: Path, env: Mapping[str, str]) -> Iterator["RemoteClient"]:
        folder = f"run-{next(self._numbers)}"
        self.put(schedule, f"{folder}/schedule")
        command = [self.python, "-m", _CLIENT, f"{folder}/schedule", f"{folder}/journal"]
        job = self.start(command, {"PYTHONPATH": f"{self.folder}/lib", **env}, self.folder)
        client = RemoteClient(self.link, job.name, f"{folder}/journal", journal)
        try:
            yield client
        finally:
            client.stop()
            with suppress(RunError, OSError):
                client.copy_journal(hurried=True)
                self.link.call("remove", path=folder, hurried=True)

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
        folder = Path(str(files(package)))
        for path in folder.rglob("*"):
            if path.suffix in (".py", ".so"):
                self.put(path, f"lib/{name}/{path.relative_to(folder).as_posix()}")


def _at_home(path: str, home: str) -> str:
    return home + path[1:] if path.startswith("~/") else path


@dataclass(frozen=True)
class RemoteClient(RemoteProcess):
    """The timed client on the host. Its journal is copied here as it grows."""

    journal_there: str
    journal: Path

    def wait(self, seconds: float = 0) -> int | None:
        status = super().wait(seconds)
        self.copy_journal(hurried=False)
        return status

    def copy_journal(self, hurried: bool) -> None:
        with self.journal.open("ab") as file:
            size = CHUNK_BYTES
            while size == CHUNK_BYTES:
                data = self.link.call("read", path=self.journal_there, offset=file.tell(), hurried=hurried)
                size = file.write(base64.b64decode(data))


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
