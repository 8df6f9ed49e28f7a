"""What a rented container runs in place of its image's command: sshd, and the timer that deletes it.

Its source is sent with the order, and it needs only the standard library.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

ORDERS_VARIABLE = "TRACEFIT_BOOT"


def start_sshd(folder: Path, host_key: str, client_key: str) -> None:
    if not (shutil.which("sshd") or os.path.exists("/usr/sbin/sshd")):
        install = "apt-get update && apt-get install -y --no-install-recommends openssh-server"
        subprocess.run(
            install, shell=True, check=True, env={**os.environ, "DEBIAN_FRONTEND": "noninteractive"}
        )
    with suppress(OSError):
        os.makedirs("/run/sshd", exist_ok=True)
    # sshd gives its sessions a bare environment, and vLLM needs the image's.
    kept = {k: v for k, v in os.environ.items() if k.isidentifier() and not k.endswith("API_KEY")}
    kept["TRACEFIT_HEARTBEAT"] = str(folder / "heartbeat")
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in kept.items())
    settings = [
        f"HostKey {folder}/host_key",
        f"AuthorizedKeysFile {folder}/client_key",
        f"ForceCommand /bin/sh {folder}/enter",
        "AuthenticationMethods publickey",
        "PermitRootLogin prohibit-password",
        "PermitUserRC no",
        "StrictModes no",  # the folder is ours alone, but /tmp above it is not
        "PidFile none",
    ]
    for name, text in {
        "host_key": host_key,
        "client_key": client_key,
        "enter": exports + 'eval "exec $SSH_ORIGINAL_COMMAND"',
        "sshd_config": "\n".join(settings),
    }.items():
        (folder / name).touch(0o600)
        (folder / name).write_text(text.strip() + "\n")
    subprocess.Popen([shutil.which("sshd") or "/usr/sbin/sshd", "-D", "-e", "-f", f"{folder}/sshd_config"])
    while True:  # as the container's first process, we inherit its orphans
        os.wait()


def delete_this_machine(url: str, key: str) -> None:
    headers = {"Authorization": f"Bearer {key}", "User-Agent": "tracefit"}
    for attempt in range(8):
        try:
            urllib.request.urlopen(urllib.request.Request(url, headers=headers, method="DELETE"), timeout=30)
            return
        except OSError as error:
            print(f"Cannot delete this machine: {error}", file=sys.stderr)
            time.sleep(2**attempt)


def main() -> None:
    orders = json.loads(os.environ.pop(ORDERS_VARIABLE))
    folder = Path(tempfile.mkdtemp())
    heartbeat = folder / "heartbeat"
    heartbeat.touch()
    keys = (orders["host_key"], orders["client_key"])
    sshd = threading.Thread(target=start_sshd, args=(folder, *keys), daemon=True)
    sshd.start()
    with suppress(OSError):
        while sshd.is_alive() and time.time() < min(
            orders["deadline"], heartbeat.stat().st_mtime + orders["silence_s"]
        ):
            time.sleep(0.5)
    delete_this_machine(os.path.expandvars(orders["url"]), os.path.expandvars(orders["key"]))


if __name__ == "__main__":
    main()
