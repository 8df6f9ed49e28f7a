"""Real PostgreSQL and Prometheus servers on 127.0.0.1, each with a folder of its own."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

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
