"""A stand-in for RunPod's REST v2 on 127.0.0.1. A pod runs its entrypoint, which starts a real sshd."""

import itertools
import json
import re
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from tests.rental.hosts import SSHD, furnish, kill_tree, program
from tracefit.replay.servers.agent import free_port

H100, H100_PCIE, H200 = "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA H200"
MI300X, RTX_4090 = "AMD Instinct MI300X OAM", "NVIDIA GeForce RTX 4090"
# What NVIDIA's container runtime says on a host whose driver is older than the image needs.
OLD_DRIVER = "nvidia-container-cli: requirement error: unsatisfied condition: cuda>=13.0"
_PAGE = 2
_MUTATION = re.compile(r'mutation { (pod\w+)\(input: {podId: "(\w+)"}\)')
# Like a container's first process, it inherits its orphans (PR_SET_CHILD_SUBREAPER).
_CONTAINER = "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1); os.execvp(sys.argv[1], sys.argv[1:])"


@dataclass
class Call:
    method: str
    path: str
    query: dict
    body: dict | None
    at: float
    status: int | None = None
    answer: object = None


class StandIn(ThreadingHTTPServer):
    """`faults[METHOD]` lists what the next calls get: a status, "lost" (done, with no answer) or None."""

    daemon_threads = True
    key = "rpa_PLANTEDkey0123456789abcdef"

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = Path(folder), f"http://127.0.0.1:{self.server_port}"
        self.prices = {H100: 2.69, H100_PCIE: 2.19, H200: 3.59, "NVIDIA A40": 0.40}
        self.sold_out, self.no_capacity, self.never_boots = set(), set(), set()
        self.surcharge = 0.05  # a pod's real cost is not quite the catalogue's
        self.faults, self.calls, self.pods, self.orders = {}, [], {}, []
        self.most_at_once, self.bad_pods = 0, set()
        self.newest_cuda = {}  # by GPU, where it is not 13.2
        # RunPod's own tools end a pod from within through GraphQL, and REST v2 is likely to refuse its key.
        self.pod_key_may = {"podTerminate", "podStop"}
        self._containers, self._numbers = {}, itertools.count(1)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        for pod_id in list(self.pods):
            self.remove(pod_id)

    def handle_error(self, *_):
        """Clients are killed on purpose here."""

    def names(self):
        return [pod["name"] for pod in list(self.pods.values())]

    def add(self, name, **fields):
        """A pod that runs nothing."""
        pod = {"id": f"pod{next(self._numbers)}", "name": name, "status": "STARTING", "cost": 1.0}
        pod |= {"actions": [], "image": "x", "args": "", "disk": 1, "mounts": {}, "ports": [], "env": {}}
        pod |= dict.fromkeys(("registry", "dataCenterId", "template", "runtime", "startedAt"))
        pod |= {"cloud": "SECURE", "locked": False, "globalNetworking": {"enabled": False}}
        pod |= {"createdAt": "2026-12-01T00:00:00Z", "ssh": {"proxy": None, "direct": None}}
        self.pods[pod["id"]] = pod | fields
        return self.pods[pod["id"]]

    def create(self, order):
        gpu = order["gpu"]
        pod = self.add(**order, cost=round(self.prices[gpu["id"]] * gpu["count"] + self.surcharge, 4))
        self.orders.append(order)
        self.most_at_once = max(self.most_at_once, len(self.pods))
        if pod["id"] in self.bad_pods:
            (self.folder / pod["id"]).mkdir(parents=True)
            (self.folder / pod["id"] / "log").write_text(f"{OLD_DRIVER}\n")
            pod["status"] = "ERROR"
        elif gpu["id"] not in self.never_boots:
            self._boot(pod)
        return pod

    def _boot(self, pod):
        folder, port = self.folder / pod["id"], free_port()
        env = furnish(folder) | pod["env"] | {"FAKE_GPU": pod["gpu"]["id"], "RUNPOD_POD_ID": pod["id"]}
        env["RUNPOD_API_KEY"] = f"key-of-{pod['id']}"
        # This is the mapping of 22/tcp.
        home = f'-o "SetEnv=HOME={folder}/home"'
        program(
            folder / "bin" / "sshd", f'#!/bin/sh\nexec {SSHD} -o ListenAddress=127.0.0.1:{port} {home} "$@"\n'
        )
        with (folder / "log").open("w") as log:
            self._containers[pod["id"]] = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _CONTAINER, *pod["entrypoint"], *pod["cmd"]],
                env=env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        user = subprocess.check_output(["id", "-un"], text=True).strip()
        pod["ssh"]["direct"] = {"host": "127.0.0.1", "port": port, "username": user, "command": "ssh"}
        pod["status"] = "RUNNING"

    def halt(self, pod_id):
        """Kill every process of a pod. It stays on the bill."""
        if container := self._containers.pop(pod_id, None):
            kill_tree(container.pid)
            container.wait()

    def restart(self, pod_id):
        """As when a container exits: it starts again, on a wiped disk."""
        self.halt(pod_id)
        shutil.rmtree(self.folder / pod_id)
        self._boot(self.pods[pod_id])

    def stop(self, pod_id):
        self.halt(pod_id)
        self.pods[pod_id]["status"] = "EXITED"

    def remove(self, pod_id):
        self.halt(pod_id)
        self.pods.pop(pod_id, None)

    def catalogue(self, min_cuda):
        return [
            {
                "id": gpu,
                "name": gpu.removeprefix("NVIDIA "),
                "pool": None,
                "manufacturer": gpu.split()[0],
                "memory": 80,
                "secure": True,
                "community": False,
                "price": {"secure": price, "community": 0},
                "maxCount": {"secure": 8, "community": 0},
                "availability": "NONE"
                if gpu in self.sold_out or self.newest_cuda.get(gpu, 13.2) < min_cuda
                else "HIGH",
            }
            for gpu, price in self.prices.items()
        ]

    def answer(self, call):
        pod_id = call.path.removeprefix("/v2/pods/").partition("/")[0]
        match call.method, call.path:
            case "GET", "/v2/catalog/gpus":
                return 200, {"gpus": self.catalogue(float(call.query.get("minCudaVersion", 0)))}
            case "GET", "/v2/pods":
                start, pods = int(call.query.get("cursor", 0)), list(self.pods.values())
                more = start + _PAGE < len(pods)
                paging = {"hasNextPage": more, "nextCursor": str(start + _PAGE) if more else None}
                return 200, {"pods": pods[start : start + _PAGE], "pagination": paging}
            case "POST", "/v2/pods" if call.body["gpu"]["id"] in self.no_capacity:
                return _problem(400, "There are no instances currently available")
            case "POST", "/v2/pods":
                return 201, self.create(call.body)
            case "POST", "/graphql":
                mutation, pod_id = _MUTATION.search(call.body["query"]).groups()
                (self.remove if mutation == "podTerminate" else self.stop)(pod_id)
                return 200, {"data": {mutation: None}}
            case "POST", _ if pod_id in self.pods and call.body == {"action": "stop"}:
                self.stop(pod_id)
                return 200, self.pods[pod_id]
            case "GET", path if pod_id in self.pods and path.endswith("/logs"):
                log = self.folder / pod_id / "log"
                lines = log.read_text().splitlines()[-int(call.query["tail"]) :] if log.exists() else []
                events = (
                    json.dumps({"ts": "2026-12-01T00:00:00Z", "source": "system", "line": x}) for x in lines
                )
                return 200, "".join(f"id: {i}\ndata: {event}\n\n" for i, event in enumerate(events))
            case "GET", _ if pod_id in self.pods:
                return 200, self.pods[pod_id]
            case "DELETE", _ if pod_id in self.pods:
                self.remove(pod_id)
                return 204, None
        return _problem(404, "resource not found")


def _problem(status, detail):
    return status, {"title": "Error", "status": status, "detail": detail}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        call = Call(self.command, url.path, dict(parse_qsl(url.query)), body, time.monotonic())
        server.calls.append(call)
        key = self.headers.get("Authorization", "").removeprefix("Bearer ")
        asked = (
            _MUTATION.search(body["query"]).groups() if url.path == "/graphql" else (self.command, url.path)
        )
        own = asked[0] in server.pod_key_may and key.removeprefix("key-of-") in asked[1].split("/")
        fault = (server.faults.get(self.command) or [None]).pop(0)
        if key.startswith("key-of-") and not own:  # GraphQL's refusals have the status 200
            refused = (200, {"errors": [{"message": "Unauthorized"}]})
            call.status, call.answer = refused if url.path == "/graphql" else _problem(403, "forbidden")
        elif key != server.key and not own:
            call.status, call.answer = _problem(401, f"invalid token {key}")
        elif isinstance(fault, int):
            call.status, call.answer = _problem(fault, f"a fault for {key}")
        else:
            call.status, call.answer = server.answer(call)
        if fault != "lost":
            streams = isinstance(call.answer, str)
            data = (call.answer if streams else json.dumps(call.answer)).encode() if call.answer else b""
            self.send_response(call.status)
            self.send_header("Content-Length", str(len(data) + streams))  # a log's stream stays open
            if call.status == 429:
                self.send_header("Retry-After", "1")
            self.end_headers()
            self.wfile.write(data)
            time.sleep(0.2 * streams)

    do_POST = do_DELETE = do_GET
