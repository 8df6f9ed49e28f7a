"""The `manifests` job: a plan as a folder of Kubernetes YAML. Nothing is applied."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tracefit.analysis.cluster.kubernetes import PoolSpec, Served, valid_name
from tracefit.analysis.cluster.result import ClusterResult
from tracefit.analysis.document.model import Document, Table, counted
from tracefit.analysis.document.result import Result
from tracefit.analysis.jobs.job import StoreOrPath, job
from tracefit.analysis.jobs.requests import ManifestsRequest
from tracefit.analysis.planning.document import advised
from tracefit.analysis.planning.question import read_fleet
from tracefit.analysis.planning.record import Plan
from tracefit.analysis.store import Store, open_store
from tracefit.replay.core.errors import InputError
from tracefit.replay.deployment import shell
from tracefit.replay.deployment.flags import NEWEST_VLLM, number_in
from tracefit.replay.deployment.gpus import Gpu, gpu_named, known_gpus
from tracefit.replay.deployment.serve_line import from_words, read_line

_HEADER = "# Written by `tracefit manifests`, which replaces or removes this file when it runs again.\n"
_SHORTEST_DRAIN_S, _LONGEST_DRAIN_S = 60, 900
_NEWEST = "SELECT coalesce(cluster_id, plan_id) FROM plans ORDER BY made_at DESC LIMIT 1"


@dataclass(frozen=True)
class ManifestsResult(Result):
    plan_id: str
    out: Path
    models: list[Served]

    def as_json(self) -> dict[str, Any]:
        rows = [
            {
                "name": each.title,
                "file": self.out / f"{each.name}.yaml",
                "url": each.url,
                "secret": each.secret,
                "secret_keys": each.secret_keys,
                "autoscaled": bool(each.scaling and each.scaling.autoscaled_meets_slo),
            }
            for each in self.models
        ]
        return {
            "plan_id": self.plan_id,
            "out": self.out,
            "files": [row["file"] for row in rows],
            "models": rows,
        }

    def document(self) -> Document:
        rows = [(each.title, f"{each.name}.yaml", each.url) for each in self.models]
        return Document(
            f"Manifests of {self.plan_id}",
            f"Wrote {counted(len(rows), 'file')} to {self.out}. Nothing was applied.",
            evidence=[*dict.fromkeys(note for each in self.models for note in _to_do(each))],
            table=Table(("model", "file", "clients send to"), rows),
            commands=[shell.join(["kubectl", "apply", "--dry-run=server", "-f", str(self.out)])],
        )


def _to_do(model: Served) -> Iterator[str]:
    if keys := model.secret_keys:
        yield f"Create the Secret {model.secret}, with {' and '.join(keys)}."
    if (path := model.main.line.model or "").startswith(("/", ".", "~")):
        yield f"{model.title} is loaded from {path}. Add a volume that has it."
    if model.has_router and model.routing == "sticky":
        yield f"Clients of {model.title} must send an X-Session-ID header, or sessions do not stick."
    if not model.scaling:
        yield "A fixed fleet has no ScaledObject. Plan with --hourly to simulate an autoscaler, and get one."
    elif model.scaling.autoscaled_meets_slo:
        yield f"The autoscaler needs KEDA, and a Prometheus at {model.prometheus_url} that scrapes the pods."
    else:
        yield f"The autoscaler of {model.title} missed the SLO in the simulation, so it is written paused."


@job(ManifestsRequest)
def manifests(store: StoreOrPath, request: ManifestsRequest) -> ManifestsResult:
    """Write plain Kubernetes YAML for a plan, a file for each model."""
    plan_id, plans = _plans(open_store(store, create=False), request.plan)
    gpus = known_gpus(request.gpu_file)
    models = [_served(plan, request, gpus) for plan in plans]
    texts = {request.out / f"{each.name}.yaml": _HEADER + _as_yaml(each) for each in models}
    ours = [file for file in request.out.glob("*.yaml") if file.read_bytes().startswith(_HEADER.encode())]
    if others := [file for file in texts if file.exists() and file not in ours]:
        raise InputError(
            f"{others[0]} was not written by tracefit, and is left as it is. Choose another --out."
        )
    request.out.mkdir(parents=True, exist_ok=True)
    for file, text in texts.items():
        file.write_text(text, encoding="utf-8")
    for file in (
        file for file in ours if file not in texts
    ):  # or `kubectl apply` would deploy an earlier plan too
        file.unlink()
    return ManifestsResult(plan_id, request.out, models)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _as_yaml(model: Served) -> str:
    return yaml.dump_all(model.objects(), Dumper=_Dumper, sort_keys=False, width=math.inf)


def _plans(store: Store, asked: str | None) -> tuple[str, list[Plan]]:
    """The id of the plan or the cluster, and the plans of the models that it hosts."""
    if not (plan_id := asked or next(iter(store.query(_NEWEST).to_series()), None)):
        raise InputError("The store has no plan. Make one with `tracefit plan`.")
    if not plan_id.startswith("cluster-"):
        return plan_id, [Plan.load(store, plan_id)]
    cluster = ClusterResult.load(store, plan_id)
    if cluster.problem:
        raise InputError(f"{cluster.problem}. Change the GPU file or the models file, and plan again.")
    if not cluster.hosted:
        raise InputError(f"{plan_id} leaves every model on its API, so there is nothing to deploy.")
    return plan_id, cluster.hosted


def _served(plan: Plan, request: ManifestsRequest, gpus: Mapping[str, Gpu]) -> Served:
    """The fleet that the plan advises, which may be today's config."""
    if not plan.candidates:
        raise InputError(f"No fleet of {plan.plan_id} meets the SLO, so there is nothing to deploy.")
    fleet, prefill = advised(plan), None
    if row := fleet.choice:
        options, routing = from_words(row.flags), row.routing
        main = PoolSpec(read_line(row.serve_command), gpu_named(row.gpu, gpus), fleet.replicas)
        if row.prefill_serve_command:
            gpu = gpu_named(shell.split(row.prefill_pool)[0] if row.prefill_pool else row.gpu, gpus)
            prefill = PoolSpec(read_line(row.prefill_serve_command), gpu, row.prefill_replicas)
    else:
        assert plan.current
        _, name, today = read_fleet(plan.current.current_fleet)
        options = dict(today.flags)
        routing = str(options.get("routing", "random"))
        main = PoolSpec(
            read_line(plan.current.current_serve_command or ""), gpu_named(name, gpus), fleet.replicas
        )
    title = plan.cluster.cluster_model if plan.cluster else plan.model
    if layout := _beyond_plain_manifests(options, main, prefill):
        raise InputError(f"The fleet for {title} has {layout}")
    short = (main.line.model or title).rstrip("/").rpartition("/")[2].lower().replace(".", "-")
    longest_s = plan.longest_request * (plan.best.tpot_p95_ms or 0) / 1000
    return Served(
        title=title,
        name=valid_name(title if plan.cluster else short),
        plan_id=plan.plan_id,
        namespace=request.namespace,
        main=main,
        prefill=prefill,
        routing=routing,
        vllm_version=str(options.get("vllm_version", NEWEST_VLLM)).removeprefix("v"),
        spares=plan.best.spares,
        drain_s=min(_LONGEST_DRAIN_S, max(_SHORTEST_DRAIN_S, math.ceil(longest_s))),
        scaling=plan.scaling if fleet.choice is plan.best else None,  # only that fleet's was simulated
        prometheus_url=request.prometheus_url,
    )


def _beyond_plain_manifests(
    options: Mapping[str, Any], main: PoolSpec, prefill: PoolSpec | None
) -> str | None:
    """The layout that a Deployment and this router cannot express, with the remedy."""
    if options.get("long_replicas"):
        return "a pool for long prompts, and the router cannot route by length. Plan without --long-replicas."
    if options.get("prefill_replicas") and not prefill:
        return "a prefill pool whose line the plan lacks. Plan again with --prefill-replicas, not --current."
    for pool in filter(None, (main, prefill)):
        flags, count = pool.line.flags, pool.parallel.gpus
        node = pool.gpu.gpus_per_node or (4 if pool.gpu.name.startswith("GB") else 8)
        uses_ray = flags.get("distributed_executor_backend") == "ray" and count > 1
        if count > node or (number_in(flags.get("nnodes")) or 1) > 1 or uses_ray:
            return (
                f"a multi-node replica of {count} GPUs, or one on Ray. That needs a LeaderWorkerSet or "
                "KubeRay, which plain manifests cannot express. Plan on GPUs whose node holds a replica."
            )
        if flags.keys() & {"ssl_certfile", "ssl_keyfile"}:
            return "TLS from files on its host. Drop its --ssl flags, and end TLS at the gateway."
    return None
