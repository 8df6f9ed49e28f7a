"""Servers that tracefit starts and stops on a host, as a process or in Docker."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from tracefit.replay.core.text import MIB
from tracefit.replay.deployment.flags import number_in
from tracefit.replay.deployment.gpus import is_amd
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import Endpoint, bearer
from tracefit.replay.servers.remote.host import Host, Job, Loopback
from tracefit.replay.servers.startup import SetupFault, Watch

_WORKERS_SHM_BYTES = 160 * MIB  # the ring through which the engine reaches several workers
_AMD_DEVICES = (
    "--device=/dev/kfd",
    "--device=/dev/dri",
    "--group-add=video",
    "--security-opt=seccomp=unconfined",
)


@dataclass(frozen=True)
class RemoteServer:
    """Starts each config afresh on the host's loopback."""

    host: Host
    name: str  # the same from one experiment to the next, because `check` keys its history on it
    startup_timeout_s: float = 900
    secret_env: Mapping[str, str] = field(default_factory=dict, repr=False)
    uses_docker: bool = True  # for a config that names an image; a rented pod is that image already
    price_per_hour: float | None = None

    @contextmanager
    def serve(self, config: Config) -> Iterator[Endpoint]:
        host, port = self.host, self.host.link.call("free_port")
        image = config.image if self.uses_docker else None
        self._check_shared_memory(config)
        job, env = self._start(config, port, image)
        watch = Watch(config, job, [*self.secret_env.values()], host.check)
        endpoint = Endpoint(
            f"http://127.0.0.1:{port}",
            self.name,
            bearer(self.secret_env.get("VLLM_API_KEY")),
            ours=True,
            transport=Loopback(host.link),
            start_client=host.start_client,
            check=watch.check,
            samples_gpus=bool(host.gpu),
            gpu=host.gpu,
            gpu_uuid=host.gpu_uuid,
            visible_gpus=env.get("CUDA_VISIBLE_DEVICES", host.visible_gpus),
            machine=host.machine,
            price_per_hour=self.price_per_hour,
        )
        try:
            watch.until_ready(
                endpoint,
                lambda: host.link.call("downloaded", model=str(config.model), env=env),
                self.startup_timeout_s,
            )
            yield endpoint
        finally:
            job.stop()

    def _check_shared_memory(self, config: Config) -> None:
        """With too little, vLLM may load the whole model before it fails."""
        if config.engine.name != "vllm":
            return
        needed = _WORKERS_SHM_BYTES if config.parallel.gpus > config.parallel.data else 0
        if config.flags.get("kv_offloading_backend", "native") == "native":
            needed += int((number_in(config.flags.get("kv_offloading_size")) or 0) * 1024 * MIB)
        if needed and (free := self.host.link.call("free_shm_bytes")) is not None and free < needed:
            raise SetupFault(
                f"{config.name} needs {needed // MIB:,} MiB in /dev/shm, and {self.name} has "
                f"{free // MIB:,}. In a pod, mount an emptyDir with medium: Memory there. For Docker, use "
                "--ipc=host."
            )

    def _docker_gpus(self) -> str:
        """Docker's daemon sees every GPU, and numbers them otherwise than a Slurm job does."""
        host = self.host
        uuids = host.gpu_uuid.split(",") if host.gpu_uuid else []
        by_index = {str(index): uuid for index, uuid in enumerate(uuids)}
        if host.visible_gpus:
            uuids = [by_index.get(each, each) for each in host.visible_gpus.split(",")]
        elif not host.slurm_cpus:
            return "all"
        return f'"device={",".join(uuids)}"'  # Docker reads the option as CSV

    def _start(self, config: Config, port: int, image: str | None) -> tuple[Job, dict[str, str]]:
        home, env = self.host.home, {**config.environment(), **self.secret_env}
        model = _at_home(str(config.model), home)
        program, *words = (model if word == config.model else word for word in config.command(port))
        if not image:
            return self.host.start([_at_home(program, home), *words], env, home), env
        container = f"{PurePosixPath(self.host.folder).name}-{port}"
        # The host's caches outlive the container, so weights are fetched and graphs compiled only once.
        caches = {"HF_HOME": f"{home}/.cache/huggingface", "VLLM_CACHE_ROOT": f"{home}/.cache/vllm"}
        env = caches | env
        volumes = [f"{folder}:{folder}" for folder in caches.values()]
        volumes += [f"{model}:{model}:ro"] if model.startswith("/") else []
        # Those that may be secret are passed by name, which keeps them out of the process list.
        private = {name: env[name] for name, shown in config.line.env.items() if shown != env[name]}
        private |= self.secret_env
        docker = [
            *("docker", "run", "--rm", f"--name={container}", "--ipc=host"),
            *(_AMD_DEVICES if is_amd(config.gpu) or "rocm" in image else (f"--gpus={self._docker_gpus()}",)),
            *([f"--cpuset-cpus={','.join(map(str, cpus))}"] if (cpus := self.host.slurm_cpus) else []),
            "--network=host",  # Docker's port proxy would be in every timing
            *(f"--volume={volume}" for volume in volumes),
            *(f"--env={name}" if name in private else f"--env={name}={env[name]}" for name in env),
            *(f"--entrypoint={program}", image, *words),
        ]
        return self.host.start(docker, private, home, after=["docker", "rm", "--force", container]), env


def _at_home(path: str, home: str) -> str:
    return home + path[1:] if path.startswith("~/") else path
