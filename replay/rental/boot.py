"""What a rented container runs instead of its image's command: sshd, and the timer that deletes it.

Its source is sent with the order, and it needs only the standard library.
"""

import http.client
import itertools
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
from typing import Any

ORDERS_VARIABLE = "TRACEFIT_BOOT"
_DELETES_BEFORE_A_STOP = 2  # a stopped machine can no longer delete itself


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


def call(method: str, url: str, body: str, key: str) -> None:
    headers = {"Authorization": f"Bearer {key}", "User-Agent": "tracefit", "Content-Type": "application/json"}
    url, data = os.path.expandvars(url), os.path.expandvars(body).encode() or None
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, data, headers, method=method), timeout=30
        ) as reply:
            said = reply.read(300).decode(errors="replace")
    except (OSError, http.client.HTTPException) as error:
        said = str(error)
    print(f"To end this machine, {method} {url}: {said}", file=sys.stderr, flush=True)


def delete_this_machine(orders: dict[str, Any]) -> None:
    """Keep asking until the provider ends us. A container that exits is restarted, and goes on billing."""
    for attempt in itertools.count():
        for method, url, body in orders["deletes"] + (
            orders["stops"] if attempt >= _DELETES_BEFORE_A_STOP else []
        ):
            call(method, url, body, os.path.expandvars(orders["key"]))
        time.sleep(2 ** min(attempt, 6))


def deletion_time(orders: dict[str, Any], last_heard: float) -> float:
    """The Unix time at which the machine deletes itself, unless it hears from tracefit again."""
    return float(min(orders["deadline"], last_heard + orders["silence_s"]))


def main() -> None:
    orders = json.loads(os.environ.pop(ORDERS_VARIABLE))
    folder = Path(tempfile.gettempdir(), "tracefit-boot")
    folder.mkdir(0o700, exist_ok=True)
    heartbeat = folder / "heartbeat"
    # A restart is no sign of life. It may have wiped the disk, so the order itself says how late it is.
    if not heartbeat.exists():
        heartbeat.touch()
        os.utime(heartbeat, (min(time.time(), orders["booted_by"]),) * 2)
    keys = (orders["host_key"], orders["client_key"])
    sshd = threading.Thread(target=start_sshd, args=(folder, *keys), daemon=True)
    sshd.start()
    with suppress(OSError):
        while sshd.is_alive() and time.time() < deletion_time(orders, heartbeat.stat().st_mtime):
            time.sleep(0.5)
    delete_this_machine(orders)


if __name__ == "__main__":
    main()
