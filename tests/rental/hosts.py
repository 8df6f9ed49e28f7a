"""A "remote" GPU host on 127.0.0.1: a real sshd, with fake `nvidia-smi` and `docker` programs."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.waiting import wait_for
from tracefit.replay.servers.agent import free_port

SSHD = shutil.which("sshd") or "/usr/sbin/sshd"

_NVIDIA_SMI = """#!/bin/sh
case "$1" in
*uuid*) echo "${FAKE_GPU:-NVIDIA H100 80GB HBM3}, GPU-${RUNPOD_POD_ID:-1234}" ;;
*) echo "87, 70123, 61, 1980, 512.5" ;;
esac
"""
# `docker run` starts its entrypoint with only the variables that it was given, as the real one does.
_DOCKER = """#!{python}
import json, os, sys
words = sys.argv[1:]
with open({calls!r}, "a") as file:
    print(json.dumps(words), file=file)
if words[0] == "run":
    image = next(i for i, word in enumerate(words) if i and not word.startswith("--"))
    options = [word.split("=", 2) for word in words[1:image]]
    env = {{o[1]: o[2] if o[2:] else os.environ[o[1]] for o in options if o[0] == "--env"}}
    program = next(o[1] for o in options if o[0] == "--entrypoint")
    os.execve(program, [program, *words[image + 1 :]], env)
"""


def program(path, text):
    path.write_text(text)
    path.chmod(0o755)


def furnish(folder, python=sys.executable):
    """Make a machine's own folders and programs, and return its environment."""
    for name in ("bin", "tmp", "home"):
        (folder / name).mkdir(parents=True)
    program(folder / "bin" / "python3", f'#!/bin/sh\nexec "{python}" "$@"\n')
    program(folder / "bin" / "nvidia-smi", _NVIDIA_SMI)
    program(folder / "bin" / "docker", _DOCKER.format(python=sys.executable, calls=str(folder / "docker")))
    return {"PATH": f"{folder}/bin:/usr/bin:/bin", "TMPDIR": f"{folder}/tmp", "HOME": f"{folder}/home"}


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def kill_tree(pid):
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        root.suspend()
        while living := [p for p in root.children(recursive=True) if _lives(p)]:
            for process in living:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        root.kill()


def _lives(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def processes_of(folder):
    """The living processes of one test, which all have its folder in their environment or their words."""
    found = []
    for process in psutil.process_iter(["cmdline", "environ", "status"]):
        words = [*(process.info["cmdline"] or ()), *(process.info["environ"] or {}).values()]
        if process.pid != os.getpid() and any(f"{folder}/" in word for word in words):
            found.append(process)
    return found


@dataclass
class Sshd:
    folder: Path
    pid: int

    @property
    def config(self):
        """For ssh: it knows this host as `gpu-box`."""
        return self.folder / "ssh_config"

    def docker_calls(self):
        return [json.loads(line) for line in (self.folder / "docker").read_text().splitlines()]

    def drop_connections(self):
        """Kill the server's end of every connection, and return how many processes that took."""
        sessions = [p for p in psutil.Process(self.pid).children(recursive=True) if "sshd" in p.name()]
        for session in sessions:
            with suppress(psutil.NoSuchProcess):
                session.kill()
        return len(sessions)


@contextmanager
def running_sshd(folder, python=sys.executable, **env):
    assert Path(SSHD).exists(), "these tests need OpenSSH's server: apt-get install openssh-server"
    env, port = furnish(folder, python) | env, free_port()
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host_key.pub').read_text()}")
    (folder / "ssh_config").write_text(f"""Host gpu-box
HostName 127.0.0.1
Port {port}
IdentityFile {folder}/user_key
IdentitiesOnly yes
IdentityAgent none
UserKnownHostsFile {folder}/known_hosts
GlobalKnownHostsFile /dev/null
""")
    (folder / "sshd_config").write_text(f"""ListenAddress 127.0.0.1:{port}
HostKey {folder}/host_key
AuthorizedKeysFile {folder}/user_key.pub
AuthenticationMethods publickey
AllowTcpForwarding no
PermitUserRC no
StrictModes no
PidFile none
SetEnv {" ".join(f'"{name}={value}"' for name, value in env.items())}
""")
    (folder / "home" / ".bashrc").write_text("echo Welcome to the GPU box\n")
    if os.getuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    with (folder / "sshd.log").open("w") as log:
        process = subprocess.Popen([SSHD, "-D", "-e", "-f", folder / "sshd_config"], stderr=log)
    try:
        wait_for(lambda: listening(port) or process.poll() is not None)
        assert process.poll() is None, (folder / "sshd.log").read_text()
        yield Sshd(folder, process.pid)
    finally:
        kill_tree(process.pid)
        process.wait()
