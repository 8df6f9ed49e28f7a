"""What runs on the GPU host. Its source is sent over the connection, and it needs only the standard library.

A keeper, detached from the connection, owns the jobs, so that a dropped connection disturbs none of them.
Each connection relays calls to it, a JSON line each way, and every call can safely be repeated. The keeper
ends its jobs and removes its folder when it is told to, or when it has heard nothing for too long.
"""

from __future__ import annotations

import base64
import fcntl
import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

GREETING = "tracefit-agent "  # a login script may print anything before it
CHUNK_BYTES = 1 << 20
_SOCKET = "socket"  # relative, because the length of a socket's path is limited


def downloaded(model: str, env: dict[str, str]) -> list[int]:
    """The bytes of a model in the Hugging Face cache, and how many of its files are still incomplete."""
    home = env.get("HF_HOME") or os.path.expanduser("~/.cache/huggingface")
    folder = Path(
        env.get("HF_HUB_CACHE") or Path(home, "hub"), "models--" + model.replace("/", "--"), "blobs"
    )
    size = incomplete = 0
    for path in folder.glob("*"):
        with suppress(OSError):  # it may be renamed meanwhile
            size += path.stat().st_blocks * 512  # chunks arrive out of order, in a file that has holes
            incomplete += path.suffix == ".incomplete"
    return [size, incomplete]


def free_port() -> int:
    """A port on 127.0.0.1 that nothing listens on just now."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return int(sock.getsockname()[1])


def usable_cores() -> float:
    """Slurm limits a job by affinity, and a container runtime by a quota in cgroup v2 or v1."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", n).read_text() for n in names).split())
            if quota > 0:
                return min(cores, quota / period)
    return cores


class GuardedCommand:
    """A command under the guardian, which ends it when the keeper goes, however that happens."""

    def __init__(
        self, name: str, command: list[str], env: dict[str, str], cwd: str, after: list[str]
    ) -> None:
        self.status: int | None = None
        with open(f"{name}.log", "wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", os.path.abspath("guardian.py"), *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={**os.environ, **env},
                cwd=cwd,
            )
        self.waiter = threading.Thread(target=self._wait, args=(after,))
        self.waiter.start()

    def _wait(self, after: list[str]) -> None:
        status = self.process.wait()
        if after:
            with suppress(OSError, subprocess.SubprocessError):
                subprocess.run(after, capture_output=True, timeout=60)
        self.status = status

    def stop(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()


class Keeper:
    """Each public method is a call. Paths are relative to the keeper's folder."""

    def __init__(self) -> None:
        self._jobs: dict[str, GuardedCommand] = {}
        self._starting = threading.Lock()
        self._heard = time.monotonic()
        self._over = threading.Event()
        self._claim: int | None = None

    def facts(self) -> dict[str, Any]:
        machine_id = Path("/etc/machine-id")
        return {
            "python": sys.executable,
            "version": list(sys.version_info[:2]),
            "abi": sysconfig.get_config_var("EXT_SUFFIX"),
            "hostname": socket.gethostname(),
            "machine_id": machine_id.read_text() if machine_id.exists() else "",
            "home": os.path.expanduser("~"),
            "folder": os.getcwd(),
            "visible_gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "cores": usable_cores(),
            "slurm_cpus": sorted(os.sched_getaffinity(0)) if "SLURM_JOB_ID" in os.environ else None,
        }

    def free_shm_bytes(self) -> int | None:
        return shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None

    def downloaded(self, model: str, env: dict[str, str]) -> list[int]:
        return downloaded(model, {**os.environ, **env})

    def claim(self) -> bool:
        """Take the lock that every user of the host shares. A Slurm job has GPUs and a lock of its own."""
        if self._claim is None:
            path = os.path.join(
                tempfile.gettempdir(), f"tracefit-host{os.environ.get('SLURM_JOB_ID', '')}.lock"
            )
            self._claim = os.open(path, os.O_RDONLY | (0 if os.path.exists(path) else os.O_CREAT), 0o444)
        try:
            fcntl.flock(self._claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def write(self, path: str, offset: int, data: str) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with open(path, "r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(base64.b64decode(data))

    def read(self, path: str, offset: int) -> str:
        """A negative offset counts from the end."""
        if not os.path.exists(path):
            return ""
        with open(path, "rb") as file:
            file.seek(offset if offset >= 0 else max(os.path.getsize(path) + offset, 0))
            return base64.b64encode(file.read(CHUNK_BYTES)).decode()

    def remove(self, path: str) -> None:
        shutil.rmtree(path, ignore_errors=True)

    def free_port(self) -> int:
        return free_port()

    def start(self, job: str, **details: Any) -> None:
        with self._starting:
            if job not in self._jobs and not self._over.is_set():
                self._jobs[job] = GuardedCommand(job, **details)

    def wait(self, job: str, seconds: float, stop: bool = False) -> int | None:
        if stop:
            self._jobs[job].stop()
        self._jobs[job].waiter.join(seconds)
        return self._jobs[job].status

    def fetch(self, port: int, method: str, path: str, headers: Any, body: str, seconds: float) -> Any:
        """One untimed HTTP call on loopback: its status and body, or no status and the problem."""
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=seconds)
        try:
            connection.request(method, path, body.encode() or None, headers)
            reply = connection.getresponse()
            return [reply.status, reply.read().decode(errors="replace")]
        except (OSError, http.client.HTTPException) as error:
            return [None, repr(error)]
        finally:
            connection.close()

    def end(self) -> None:
        with self._starting:
            for job in self._jobs.values():
                job.stop()
            for job in self._jobs.values():
                job.waiter.join()
            shutil.rmtree(self._folder, ignore_errors=True)
            self._over.set()

    def _keep(self, listener: socket.socket, silence_s: float) -> None:
        self._folder = os.getcwd()
        listener.settimeout(0.2)
        while not self._over.is_set() and time.monotonic() - self._heard < silence_s:
            with suppress(OSError):
                threading.Thread(target=self._answer, args=(listener.accept()[0],), daemon=True).start()
        self.end()

    def _answer(self, connection: socket.socket) -> None:
        with suppress(OSError, ValueError), connection, connection.makefile("rb") as lines:
            for line in lines:
                self._heard = time.monotonic()
                with suppress(KeyError, OSError):  # a rented machine deletes itself when this file grows old
                    os.utime(os.environ["TRACEFIT_HEARTBEAT"])
                method, arguments = json.loads(line)
                try:
                    reply = {"result": getattr(self, method)(**arguments)}
                except Exception as error:
                    reply = {"error": f"{type(error).__name__}: {error}"}
                connection.sendall(json.dumps(reply).encode() + b"\n")


def _connect(folder: Path) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    try:
        os.chdir(folder)
        if os.stat(".").st_uid == os.getuid():
            connection.connect(_SOCKET)
            return connection
    except OSError:
        pass
    connection.close()
    return None


def _end(folder: Path) -> None:
    if connection := _connect(folder):
        with suppress(OSError), connection:
            connection.sendall(b'["end", {}]\n')
            connection.recv(1)
    shutil.rmtree(folder, ignore_errors=True)


def _detach_keeper(folder: Path, silence_s: float) -> None:
    folder.mkdir(mode=0o700)
    os.chdir(folder)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(_SOCKET)
        listener.listen()
        if os.fork() == 0:
            try:
                os.setsid()
                for descriptor in range(3):
                    os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
                Keeper()._keep(listener, silence_s)
            finally:
                os._exit(0)


def attach(purpose: str, session: str, token: str, silence_s: float) -> None:
    """`begin` a keeper, instead of any that an earlier try at `session` left; `rejoin` it; or `end` it."""
    folder = Path(tempfile.gettempdir(), f"tracefit-{session}-{token}")
    if purpose == "end":
        for each in folder.parent.glob(folder.name):  # the token may be *
            _end(each)
        return
    if purpose == "begin":
        attach("end", session, "*", silence_s)
        _detach_keeper(folder, silence_s)
    connection = _connect(folder)
    print(f"\n{GREETING}{'ready' if connection else 'gone'}", flush=True)
    if connection:
        replies = connection.makefile("rb")
        for line in sys.stdin.buffer:
            connection.sendall(line)
            if not (reply := replies.readline()):
                return
            sys.stdout.buffer.write(reply)
            sys.stdout.buffer.flush()
