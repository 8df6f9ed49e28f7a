"""Servers that tracefit starts and stops on a host, as a process or in Docker."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from tracefit.replay.errors import RunError
from tracefit.replay.servers.config import Config
from tracefit.replay.servers.endpoint import CannotStart, Endpoint
from tracefit.replay.servers.probe import is_healthy
from tracefit.replay.servers.process import last_lines
from tracefit.replay.servers.remote.host import Host, Job, Loopback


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
        host, api_key = self.host, self.secret_env.get("VLLM_API_KEY")
        port = host.link.call("free_port")
        url, transport = f"http://127.0.0.1:{port}", Loopback(host.link)
        job = self._start(config, port)

        def last_words() -> str:
            return f"Its last lines:\n{last_lines(job.output(), list(self.secret_env.values()))}"

        def check(failure: type[RunError] = RunError) -> None:
            host.check()
            if (status := job.wait()) is not None:
                raise failure(f"The server for {config.name} exited with status {status}. {last_words()}")

        try:
            deadline = time.monotonic() + self.startup_timeout_s
            while not is_healthy(url, api_key, transport):
                check(CannotStart)
                if time.monotonic() > deadline:
                    raise CannotStart(
                        f"The server for {config.name} was not ready within startup_timeout "
                        f"({self.startup_timeout_s:g} s). {last_words()}"
                    )
                time.sleep(0.25)
            yield Endpoint(
                url,
                self.name,
                api_key,
                transport=transport,
                start_client=host.start_client,
                check=check,
                samples_gpus=bool(host.gpu),
                gpu=host.gpu,
                gpu_uuid=host.gpu_uuid,
                machine=host.machine,
                price_per_hour=self.price_per_hour,
            )
        finally:
            job.stop()

    def _start(self, config: Config, port: int) -> Job:
        home, env = self.host.home, {**config.environment(), **self.secret_env}
        model = _at_home(str(config.model), home)
        program, *words = (model if word == config.model else word for word in config.command(port))
        if not (config.image and self.uses_docker):
            return self.host.start([_at_home(program, home), *words], env, home)
        container = f"{PurePosixPath(self.host.folder).name}-{port}"
        # The host's caches outlive the container, so weights are fetched and graphs compiled only once.
        caches = {"HF_HOME": f"{home}/.cache/huggingface", "VLLM_CACHE_ROOT": f"{home}/.cache/vllm"}
        env = caches | env
        volumes = [f"{folder}:{folder}" for folder in caches.values()]
        volumes += [f"{model}:{model}:ro"] if model.startswith("/") else []
        docker = [
            *("docker", "run", "--rm", f"--name={container}", "--gpus=all", "--ipc=host"),
            "--network=host",  # Docker's port proxy would be in every timing
            *(f"--volume={volume}" for volume in volumes),
            *(f"--env={name}" if name in self.secret_env else f"--env={name}={env[name]}" for name in env),
            *(f"--entrypoint={program}", config.image, *words),
        ]
        return self.host.start(docker, self.secret_env, home, after=["docker", "rm", "--force", container])


def _at_home(path: str, home: str) -> str:
    return home + path[1:] if path.startswith("~/") else path
