"""Real PostgreSQL, Prometheus and Kubernetes API servers on 127.0.0.1, each with a folder of its own."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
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


class KubernetesApi:
    """A client of the API server, with a kubeconfig file for other programs."""

    def __init__(self, client, kubeconfig):
        self.client, self.kubeconfig = client, kubeconfig

    def create(self, body):
        """Create an object, whose every field must be known. Returns its path."""
        version, metadata = body["apiVersion"], body["metadata"]
        scope = f"/namespaces/{metadata['namespace']}" if "namespace" in metadata else ""
        path = f"/{'apis' if '/' in version else 'api'}/{version}{scope}/{body['kind'].lower()}s"
        wait_for(lambda: self.client.get(path).is_success)  # a custom kind takes a moment to appear
        reply = self.client.post(path, params={"fieldValidation": "Strict"}, json=body)
        assert reply.is_success, reply.text
        return f"{path}/{metadata['name']}"


@contextmanager
def kubernetes(folder):
    """A real API server on its own etcd, with no nodes and no controllers."""
    assert shutil.which("kube-apiserver"), (
        "put conda-forge's kubernetes-server and etcd on the PATH, as .ci/run does"
    )
    folder.mkdir()
    (folder / "tokens").write_text(f"{PASSWORD},admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True)
    store, peers, port = *(f"http://127.0.0.1:{free_port()}" for _ in range(2)), free_port()
    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": store,
        "advertise-client-urls": store,
        "listen-peer-urls": peers,
        "unsafe-no-fsync": "true",
    }
    api = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "cert-dir": folder,
        "token-auth-file": folder / "tokens",
        "service-account-key-file": folder / "key",
        "service-account-signing-key-file": folder / "key",
        "service-account-issuer": "https://127.0.0.1",
        "service-cluster-ip-range": "10.96.0.0/24",
        "disable-admission-plugins": "ServiceAccount",
    }
    url = f"https://127.0.0.1:{port}"
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": url, "insecure-skip-tls-verify": True}}],
        "users": [{"name": "test", "user": {"token": PASSWORD}}],
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for program, flags in (("etcd", etcd), ("kube-apiserver", api)):
            words = [program, *(f"--{name}={value}" for name, value in flags.items())]
            stack.callback(stack.enter_context(subprocess.Popen(words, stdout=log, stderr=log)).kill)
        headers = {"Authorization": f"Bearer {PASSWORD}"}
        client = stack.enter_context(httpx.Client(base_url=url, headers=headers, verify=False, timeout=60))

        def is_ready():
            with suppress(httpx.TransportError):
                return all(client.get(path).is_success for path in ("/readyz", "/api/v1/namespaces/default"))

        wait_for(is_ready, 120)
        yield KubernetesApi(client, folder / "kubeconfig")
