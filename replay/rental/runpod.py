"""RunPod's secure cloud, through REST v2."""

import difflib
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import httpx

from tracefit.replay.core.errors import InputError, RunError
from tracefit.replay.deployment.gpus import built_in_name
from tracefit.replay.rental import container
from tracefit.replay.rental.container import cuda_floor, image_for
from tracefit.replay.rental.provider import (
    AnswerLost,
    Machine,
    Need,
    NoCapacity,
    NotCreated,
    Offer,
    Provider,
    ProviderApi,
)
from tracefit.replay.servers import process
from tracefit.replay.servers.link import Transport, over_ssh

_LOG_LINES, _LOG_QUIET_S = 40, 2


def _url() -> str:
    return os.environ.get("TRACEFIT_RUNPOD_URL", "").rstrip("/") or "https://api.runpod.io"


@dataclass
class RunPod(Provider):
    """An account, and the pods that it is to create."""

    name = "runpod"
    key_variable = "RUNPOD_API_KEY"  # where users keep the account's key

    key: str = field(repr=False)
    url: str = field(default_factory=_url)
    disk_gb: int = 100
    boot_timeout_s: float = 900
    min_cuda_version: str | None = None
    share_key: bool = False
    ssh_options: Sequence[str] = ()
    python: str = "python3"

    def __post_init__(self) -> None:
        self._api = ProviderApi(self.name, self.url, self.key)

    def arguments(self) -> list[object]:
        return [self.key, self.url]

    def catalogue(self, gpu_count: int = 1, min_cuda_version: str | None = None) -> list[Offer]:
        """Today's price of each type of GPU. Stock counts only the machines whose driver is new enough."""
        query = {"include": "AVAILABILITY", "product": "POD", "cloud": "SECURE", "count": gpu_count}
        query |= {"minCudaVersion": min_cuda_version} if min_cuda_version else {}
        return [
            Offer(
                gpu["id"],
                built_in_name(gpu["id"]) or gpu["name"],
                gpu["price"]["secure"] * gpu_count,
                gpu.get("availability") != "NONE" and gpu["maxCount"]["secure"] >= gpu_count,
                gpu_count,
                min_cuda_version=min_cuda_version,
                alias=gpu["name"],
            )
            for gpu in self._listed("/v2/catalog/gpus", "gpus", query)
            if gpu["secure"] and gpu["price"]["secure"]
        ]

    def offers(self, need: Need) -> list[Offer]:
        every, found = self.catalogue(need.gpu_count), []
        for offer in (_find(every, gpu) for gpu in need.gpus):
            image = image_for(offer.gpu, need.image)
            floor = cuda_floor(image, offer.gpu, self.min_cuda_version)
            offered = self.catalogue(need.gpu_count, floor) if floor else [offer]
            usable = [each for each in offered if each.gpu == offer.gpu]
            found.append(replace(usable[0] if usable else replace(offer, in_stock=False), image=image))
        return found

    def create(self, name: str, offer: Offer, deadline: float, check: Callable[[], None]) -> Machine:
        cuda = {"minCudaVersion": offer.min_cuda_version} if offer.min_cuda_version else {}
        *entrypoint, code = container.boot_command()
        pod = {
            "name": name,
            "image": offer.image,
            "gpu": {"id": offer.gpu, "count": offer.gpu_count, **cuda},
            "cloud": "SECURE",
            "disk": self.disk_gb,
            "ports": ["22/tcp"],  # the SSH proxy carries only a terminal
            "env": container.boot_env(self.key, name, deadline, self.boot_timeout_s, self._self_deletion()),
            "entrypoint": entrypoint,
            "cmd": [code],
        }
        response = self._api.request("POST", "/v2/pods", json=pod)
        if response.status_code == 400:  # only its prose tells no capacity from a broken rule, so it is shown
            raise NoCapacity(self._api.problem(response))
        if response.status_code == 402:
            raise NotCreated(f"The RunPod account has no credit ({self._api.problem(response)}). Add some.")
        if not response.is_success:
            raise NotCreated(f"RunPod refused to create the pod ({self._api.problem(response)}).")
        try:
            return _machine(response.json())
        except (ValueError, KeyError, TypeError):
            raise AnswerLost(self._api.problem(response)) from None

    def machine(self, machine_id: str) -> Machine | None:
        response = self._api.request("GET", f"/v2/pods/{machine_id}")
        if response.status_code == 404 or (pod := self._api.body(response))["status"] == "TERMINATED":
            return None
        return _machine(pod)

    def machines(self) -> Iterator[Machine]:
        return (
            _machine(pod) for pod in self._listed("/v2/pods", "pods", {}) if pod["status"] != "TERMINATED"
        )

    def delete(self, machine_id: str) -> None:
        response = self._api.request("DELETE", f"/v2/pods/{machine_id}")
        if not response.is_success and response.status_code != 404:
            raise RunError(f"RunPod refused to delete {machine_id} ({self._api.problem(response)}).")
        if not self.is_gone_soon(lambda: self.machine(machine_id)):
            raise RunError(f"RunPod agreed to delete {machine_id}, and still has it. See RunPod's console.")

    @contextmanager
    def transport(self, machine: Machine) -> Iterator[Transport]:
        with container.ssh_options(self.key, machine.name) as options:
            yield over_ssh(str(machine.address), [*self.ssh_options, *options], self.python)

    def last_lines(self, machine_id: str) -> str:
        """The log is a stream that stays open, so it is read until it falls quiet."""
        lines: list[str] = []
        with (
            suppress(httpx.HTTPError, ValueError, KeyError),
            self._api.client(_LOG_QUIET_S) as http,
            http.stream("GET", f"/v2/pods/{machine_id}/logs", params={"tail": _LOG_LINES}) as response,
        ):
            for _, line in zip(range(4 * _LOG_LINES), response.iter_lines(), strict=False):
                lines += [json.loads(line[5:])["line"]] if line.startswith("data:") else []
        text = process.last_lines("\n".join(lines), [self.key])
        return f"\nThe end of the pod's log:\n{text}" if text else ""

    def _self_deletion(self) -> container.SelfDeletion:
        """A pod's own key may be refused by REST v2, and GraphQL is to be retired, so it tries both."""
        pod, graphql = f"{self.url}/v2/pods/$RUNPOD_POD_ID", f"{self.url}/graphql"

        def mutation(name: str, selection: str = "") -> str:
            return json.dumps(
                {"query": f'mutation {{ {name}(input: {{podId: "$RUNPOD_POD_ID"}}) {selection}}}'}
            )

        return container.SelfDeletion(
            key=self.key if self.share_key else "$RUNPOD_API_KEY",
            deletes=[("DELETE", pod, ""), ("POST", graphql, mutation("podTerminate"))],
            stops=[
                ("POST", f"{pod}/action", '{"action": "stop"}'),
                ("POST", graphql, mutation("podStop", "{ id } ")),
            ],
        )

    def _listed(self, path: str, key: str, query: dict[str, Any]) -> Iterator[Any]:
        while True:
            page = self._api.body(self._api.request("GET", path, params=query))
            yield from page[key]
            if not (cursor := (page.get("pagination") or {}).get("nextCursor")):
                return
            query = query | {"cursor": cursor}


# The providers that can be asked for their machines and prices, given only a key.
ACCOUNTS = {RunPod.name: RunPod}


def _find(offers: Sequence[Offer], gpu: str) -> Offer:
    """The offer for a built-in name, or for the provider's own."""

    def plain(name: str) -> str:
        return re.sub(r"[\s_-]", "", name.lower())

    for wanted in (gpu, built_in_name(gpu) or gpu):
        if found := [
            offer for offer in offers if plain(wanted) in map(plain, (offer.gpu, offer.name, offer.alias))
        ]:
            return found[0]
    names = [offer.name for offer in offers]
    near = difflib.get_close_matches(gpu.upper(), names, n=1)
    raise InputError(
        f"The provider rents no GPU named {gpu}.{f' Did you mean {near[0]}?' if near else ''} It has "
        f"{', '.join(names)}."
    )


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
