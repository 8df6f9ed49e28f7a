"""RunPod's secure cloud, through REST v2."""

from collections.abc import Iterator
from typing import Any

from tracefit.replay.errors import RunError
from tracefit.replay.servers.providers.provider import (
    AnswerLost,
    Machine,
    NoCapacity,
    NotCreated,
    Offer,
    Order,
    Provider,
)

_BUILT_IN_NAMES = {
    "NVIDIA L4": "L4",
    "NVIDIA L40S": "L40S",
    "NVIDIA GeForce RTX 4090": "RTX-4090",
    "NVIDIA RTX PRO 6000 Blackwell Server Edition": "RTX-PRO-6000",
    "NVIDIA A100-SXM4-40GB": "A100-40GB",
    "NVIDIA A100-SXM4-80GB": "A100-80GB",
    "NVIDIA A100 80GB PCIe": "A100-80GB-PCIe",
    "NVIDIA H100 80GB HBM3": "H100-SXM",
    "NVIDIA H100 PCIe": "H100-PCIe",
    "NVIDIA H200": "H200-SXM",
    "NVIDIA B200": "B200-SXM",
    "AMD Instinct MI300X OAM": "MI300X",
}


class RunPod(Provider):
    name = "runpod"
    default_url = "https://api.runpod.io"
    key_variable = "RUNPOD_API_KEY"

    def offers(self, gpu_count: int = 1) -> list[Offer]:
        query = {"include": "AVAILABILITY", "product": "POD", "cloud": "SECURE", "count": gpu_count}
        return [
            Offer(
                gpu["id"],
                (_BUILT_IN_NAMES.get(gpu["id"], gpu["name"]), gpu["name"]),
                gpu["price"]["secure"] * gpu_count,
                gpu.get("availability") != "NONE" and gpu["maxCount"]["secure"] >= gpu_count,
            )
            for gpu in self._listed("/v2/catalog/gpus", "gpus", query)
            if gpu["secure"] and gpu["price"]["secure"]
        ]

    def create(self, order: Order) -> Machine:
        cuda = {"minCudaVersion": order.min_cuda_version} if order.min_cuda_version else {}
        pod = {
            "name": order.name,
            "image": order.image,
            "gpu": {"id": order.gpu, "count": order.gpu_count, **cuda},
            "cloud": "SECURE",
            "disk": order.disk_gb,
            "ports": ["22/tcp"],  # the SSH proxy carries only a terminal
            "env": dict(order.env),
            "entrypoint": order.command[:-1],
            "cmd": order.command[-1:],
        }
        response = self.request("POST", "/v2/pods", json=pod)
        if response.status_code == 400:  # only its prose tells no capacity from a broken rule, so it is shown
            raise NoCapacity(self.problem(response))
        if response.status_code == 402:
            raise NotCreated(f"The RunPod account has no credit ({self.problem(response)}). Add some.")
        if not response.is_success:
            raise NotCreated(f"RunPod refused to create the pod ({self.problem(response)}).")
        try:
            return _machine(response.json())
        except (ValueError, KeyError, TypeError):
            raise AnswerLost(self.problem(response)) from None

    def machine(self, machine_id: str) -> Machine | None:
        response = self.request("GET", f"/v2/pods/{machine_id}")
        if response.status_code == 404 or (pod := self.body(response))["status"] == "TERMINATED":
            return None
        return _machine(pod)

    def machines(self) -> Iterator[Machine]:
        return (
            _machine(pod) for pod in self._listed("/v2/pods", "pods", {}) if pod["status"] != "TERMINATED"
        )

    def delete(self, machine_id: str) -> None:
        response = self.request("DELETE", f"/v2/pods/{machine_id}")
        if not response.is_success and response.status_code != 404:
            raise RunError(f"RunPod refused to delete {machine_id} ({self.problem(response)}).")

    def self_deletion(self) -> tuple[str, str]:
        return f"{self.url}/v2/pods/$RUNPOD_POD_ID", "$RUNPOD_API_KEY"  # in a pod, a key for that pod alone

    def _listed(self, path: str, key: str, query: dict[str, Any]) -> Iterator[Any]:
        while True:
            page = self.body(self.request("GET", path, params=query))
            yield from page[key]
            if not (cursor := (page.get("pagination") or {}).get("nextCursor")):
                return
            query = query | {"cursor": cursor}


def _machine(pod: dict[str, Any]) -> Machine:
    ssh = (pod.get("ssh") or {}).get("direct")
    status = pod["status"]
    return Machine(
        pod["id"],
        pod["name"],
        "running" if status == "RUNNING" else "dead" if status in ("EXITED", "ERROR") else "starting",
        pod.get("cost") or None,
        f"ssh://{ssh['username']}@{ssh['host']}:{ssh['port']}" if ssh else None,
    )
