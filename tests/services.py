"""Real PostgreSQL and Prometheus servers on 127.0.0.1, each with a folder of its own."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.waiting import wait_for

PASSWORD = "s3cret-of-the-db"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def postgres():
    """The URL of an empty database, with its password. PostgreSQL refuses to run as root."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    assert programs, "install Debian's postgresql"
    user, port = "nobody" if os.geteuid() == 0 else None, free_port()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)

        def run(program, *words):
            subprocess.run([programs / program, "-D", "data", *words], check=True, cwd=folder, user=user)

        run("initdb", "-U", "logs", "--pwfile=password", "--auth=scram-sha-256", "-E", "UTF8", "--no-sync")
        settings = f"-h 127.0.0.1 -p {port} -k '' -F -c timezone=America/New_York"
        run("pg_ctl", "-l", "log", "-o", settings, "start")
        try:
            yield f"postgresql://logs:{PASSWORD}@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")


@contextmanager
def prometheus(folder, *, history=None, scrape=None):
    """Its URL. It may have an OpenMetrics file as its `history`, and `scrape` a server every second."""
    assert shutil.which("promtool"), "put Debian's prometheus on the PATH, as .ci/run does"
    data, config, address = folder / "tsdb", folder / "prometheus.json", f"127.0.0.1:{free_port()}"
    if history:
        load = ["promtool", "tsdb", "create-blocks-from", "--max-block-duration=100h", "openmetrics"]
        subprocess.run([*load, history, data], check=True, stdout=subprocess.DEVNULL)
    jobs = [{"job_name": "vllm", "static_configs": [{"targets": [scrape]}]}] if scrape else []
    config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}))
    flags = [f"--config.file={config}", f"--storage.tsdb.path={data}", f"--web.listen-address={address}"]

    def is_ready():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://{address}/-/ready").is_success

    with subprocess.Popen(
        ["prometheus", *flags, "--storage.tsdb.retention.time=20y", "--log.level=error"]
    ) as server:
        try:
            wait_for(is_ready)
            yield f"http://{address}"
        finally:
            server.kill()
