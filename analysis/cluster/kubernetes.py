"""One model's deployment as Kubernetes objects: its pools, its router and its autoscaler."""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tracefit.analysis.planning.autoscaling import HOLD_S, TICK_S
from tracefit.analysis.planning.lines import DEVICE_LISTS
from tracefit.analysis.planning.record import Scaling
from tracefit.replay.deployment.flags import NEWEST_VLLM, ParallelConfig, number_in, release
from tracefit.replay.deployment.gpus import Gpu, is_amd
from tracefit.replay.deployment.harmless import VARIABLE
from tracefit.replay.deployment.serve_line import ServeLine, to_words
from tracefit.replay.rental.container import image_for
from tracefit.replay.simulator.engine.routing import IMBALANCE_FACTOR, IMBALANCE_REQUESTS
from tracefit.replay.simulator.replica import lmcache_gib

Object = dict[str, Any]

ROUTER_IMAGE = "vllm/vllm-router:v0.1.17"
PORT, _ROUTER_METRICS_PORT, _NIXL_PORT = 8000, 29000, 5600
_NAME_LABEL = "app.kubernetes.io/name"
_LONGEST_NAME = 44  # leaves room for a suffix, and for what Kubernetes adds to a pod's name
_LOADING_S, _PROBE_S = 3600, 10  # a large checkpoint may have to be downloaded
_LEAVING_S = 15  # until the Service and the router have stopped sending to a pod that ends
_OF_THE_OLD_HOST = ("host", "port", "uds", *DEVICE_LISTS)
# With no imbalance allowed, cache_aware sends each request to a replica with the fewest in flight.
_POLICIES: dict[str, dict[str, object]] = {
    "round-robin": {"policy": "round_robin"},
    "random": {"policy": "random"},
    "sticky": {"policy": "sticky_least_loaded"},
    "least-loaded": {"policy": "cache_aware", "balance_abs_threshold": 0, "balance_rel_threshold": 1},
    "prefix-aware": {
        "policy": "cache_aware",
        "balance_abs_threshold": IMBALANCE_REQUESTS,
        "balance_rel_threshold": IMBALANCE_FACTOR,
    },
}


def valid_name(text: str) -> str:
    """A name that a Service may have. One that had to change gets a digest, so that no two are the same."""
    plain = re.sub(r"^[^a-z]+", "", re.sub(r"[^a-z0-9]+", "-", text.lower()))[: _LONGEST_NAME - 7].strip("-")
    if plain and plain == text and not text.endswith(("-router", "-prefill")):
        return text
    return f"{plain or 'model'}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"


@dataclass(frozen=True)
class PoolSpec:
    line: ServeLine
    gpu: Gpu
    replicas: int

    @property
    def parallel(self) -> ParallelConfig:
        return ParallelConfig.of(self.line.flags)


@dataclass(frozen=True)
class Served:
    """All that the objects of one model are made from."""

    title: str  # as the log or the plan has it
    name: str
    plan_id: str
    namespace: str
    main: PoolSpec
    prefill: PoolSpec | None
    routing: str
    vllm_version: str
    spares: int
    drain_s: int  # the longest that a request may still take
    scaling: Scaling | None
    prometheus_url: str

    @property
    def has_router(self) -> bool:
        """A plain Service already picks a pod at random."""
        return bool(self.prefill) or (self.main.replicas > 1 and self.routing != "random")

    @property
    def url(self) -> str:
        """Where clients send their requests."""
        return f"http://{self.name}{'-router' if self.has_router else ''}.{self.namespace}:{PORT}"

    @property
    def secret(self) -> str:
        return f"{self.name}-secrets"

    @property
    def secret_keys(self) -> list[str]:
        """The keys that the Secret must have. HF_TOKEN is read from it too, if it is there."""
        lines = (str(_on_kubernetes(pool.line)) for pool in (self.main, self.prefill) if pool)
        return sorted({name for line in lines for name in re.findall(r'"\$\{?(\w+)(?::\?\})?"', line)})

    def objects(self) -> Iterator[Object]:
        yield from self._pool(self.name, self.main)
        if self.prefill:
            yield from self._pool(f"{self.name}-prefill", self.prefill)
        if self.has_router:
            yield from self._router(f"{self.name}-router")
        if self.scaling:
            yield self._scaled_object(self.scaling)

    def _object(self, api: str, kind: str, name: str, **body: Any) -> Object:
        metadata = {
            "name": name,
            "namespace": self.namespace,
            "labels": {_NAME_LABEL: name, "app.kubernetes.io/part-of": self.name},
            "annotations": {"tracefit/model": self.title, "tracefit/plan": self.plan_id},
        }
        return {"apiVersion": api, "kind": kind, "metadata": metadata, **body}

    def _workload(self, name: str, replicas: int, pod: Object, metrics_port: int) -> Iterator[Object]:
        """A Deployment, its Service and its disruption budget."""
        labels = {_NAME_LABEL: name}
        scraped = {"prometheus.io/scrape": "true", "prometheus.io/port": str(metrics_port)}
        # A Service called vllm would otherwise set VLLM_PORT, which vLLM reads.
        pod = pod | {
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": self.drain_s + 2 * _LEAVING_S,
        }
        deployment = {
            "replicas": replicas,
            "selector": {"matchLabels": labels},
            "progressDeadlineSeconds": _LOADING_S + 600,
            "strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": min(self.spares, replicas - 1)}},
            "template": {"metadata": {"labels": labels, "annotations": scraped}, "spec": pod},
        }
        yield self._object("apps/v1", "Deployment", name, spec=deployment)
        ports = [{"name": "http", "port": PORT, "targetPort": "http"}]
        yield self._object("v1", "Service", name, spec={"selector": labels, "ports": ports})
        budget = {"maxUnavailable": max(1, self.spares), "selector": {"matchLabels": labels}}
        yield self._object("policy/v1", "PodDisruptionBudget", name, spec=budget)

    def _pool(self, name: str, pool: PoolSpec) -> Iterator[Object]:
        line, parallel = _on_kubernetes(pool.line), pool.parallel
        own: dict[str, object] = {"host": "0.0.0.0", "port": PORT}
        drains = release(self.vllm_version) >= release(NEWEST_VLLM)  # older versions abort on SIGTERM
        if drains:
            own["shutdown_timeout"] = line.flags.get("shutdown_timeout", self.drain_s)
        offload_gib = (number_in(line.flags.get("kv_offloading_size")) or 0) * parallel.data
        shm_gib = math.ceil(2 * parallel.gpus + offload_gib)  # vLLM's own offload buffer is a file there
        memory_gib = math.ceil(16 + 8 * parallel.gpus + shm_gib + lmcache_gib(line) * parallel.gpus)
        resource = "amd.com/gpu" if is_amd(pool.gpu.name) else "nvidia.com/gpu"
        ports = [{"name": "http", "containerPort": PORT}]
        env = [*self._env(line.env)]
        if self.prefill:
            ports.append({"name": "nixl", "containerPort": _NIXL_PORT})
            address = {"fieldRef": {"fieldPath": "status.podIP"}}
            env.append({"name": "VLLM_NIXL_SIDE_CHANNEL_HOST", "valueFrom": address})
        container = {
            "name": "vllm",
            "image": image_for(pool.gpu.name, None, self.vllm_version),
            "command": ["vllm", "serve"],
            "args": [*map(_with_references, [line.model or "", *to_words({**line.flags, **own})])],
            "env": env,
            "ports": ports,
            "resources": {
                # vLLM asks for a physical core each for its API server, its engine and its workers.
                "requests": {
                    "cpu": str(2 * (2 * parallel.data + parallel.gpus)),
                    "memory": f"{memory_gib}Gi",
                },
                "limits": {resource: parallel.gpus},
            },
            "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
            "startupProbe": _probe("/health", _LOADING_S // _PROBE_S),
            "readinessProbe": _probe("/health", 3),
            "livenessProbe": _probe("/health", 12),
            "lifecycle": _waiting(_LEAVING_S if drains else _LEAVING_S + self.drain_s),
        }
        key, _, value = pool.gpu.node_selector.partition("=")
        pod = {
            "containers": [container],
            "nodeSelector": {key: value},
            "tolerations": [{"key": resource, "operator": "Exists", "effect": "NoSchedule"}],
            "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{shm_gib}Gi"}}],
        }
        yield from self._workload(name, pool.replicas, pod, PORT)

    def _env(self, given: Mapping[str, str]) -> Iterator[Object]:
        """References come first, because a variable may use only those before it."""
        keys = self.secret_keys
        for key in dict.fromkeys([*keys, *([] if "HF_TOKEN" in given else ["HF_TOKEN"])]):
            reference = {"name": self.secret, "key": key, "optional": key not in keys}
            yield {"name": key, "valueFrom": {"secretKeyRef": reference}}
        yield from (
            {"name": name, "value": _with_references(text)}
            for name, text in given.items()
            if name not in keys
        )

    def _router(self, name: str) -> Iterator[Object]:
        """One router, since each would know only of the requests that it sent itself."""
        pods = {"selector": f"{_NAME_LABEL}={self.name}"}
        if self.prefill:
            pods = {"decode_selector": pods["selector"], "prefill_selector": f"{pods['selector']}-prefill"}
        settings = {
            "host": "0.0.0.0",
            "port": PORT,
            **_POLICIES[self.routing],
            "service_discovery_namespace": self.namespace,
            "service_discovery_port": PORT,
            **pods,
            "prometheus_host": "0.0.0.0",
            "prometheus_port": _ROUTER_METRICS_PORT,
        }
        switches = ["--service-discovery", *(["--vllm-pd-disaggregation"] if self.prefill else [])]
        container = {
            "name": "router",
            "image": ROUTER_IMAGE,
            "command": ["vllm-router"],
            "args": [
                *switches,
                *(w for k, v in settings.items() for w in (f"--{k.replace('_', '-')}", str(v))),
            ],
            "ports": [{"name": "http", "containerPort": PORT}],
            "resources": {"requests": {"cpu": "2", "memory": "4Gi"}},
            "readinessProbe": _probe("/readiness", 3),
            "livenessProbe": _probe("/liveness", 6),
            "lifecycle": _waiting(_LEAVING_S),
        }
        rbac = "rbac.authorization.k8s.io"
        yield self._object("v1", "ServiceAccount", name)
        rules = [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list", "watch"]}]
        yield self._object(f"{rbac}/v1", "Role", name, rules=rules)
        yield self._object(
            f"{rbac}/v1",
            "RoleBinding",
            name,
            roleRef={"apiGroup": rbac, "kind": "Role", "name": name},
            subjects=[{"kind": "ServiceAccount", "name": name, "namespace": self.namespace}],
        )
        pod = {"serviceAccountName": name, "containers": [container]}
        yield from self._workload(name, 1, pod, _ROUTER_METRICS_PORT)

    def _scaled_object(self, scaling: Scaling) -> Object:
        """It is paused at the fixed fleet's size if it missed the SLO when it was simulated."""
        names = self.main.line.flags.get("served_model_name") or self.main.line.model
        served = json.dumps(str(names[0] if isinstance(names, list) else names), ensure_ascii=False)
        window_s, target = max(TICK_S, round(scaling.scale_lag_s)), scaling.autoscaled_target_requests
        terms = [
            f"sum(avg_over_time(vllm:num_requests_{state}{{model_name={served}}}[{window_s}s]))"
            for state in ("running", "waiting")
        ]
        query = " + ".join([*terms, *([f"{self.spares * target:.6g}"] if self.spares else [])])
        at_once = [{"type": "Pods", "value": self.main.replicas, "periodSeconds": TICK_S}]
        behavior = {
            "scaleUp": {"stabilizationWindowSeconds": 0, "policies": at_once},
            "scaleDown": {"stabilizationWindowSeconds": HOLD_S, "policies": at_once},
        }
        # With no metrics, the autoscaler must not take the load for zero.
        trigger = {"serverAddress": self.prometheus_url, "query": query, "ignoreNullValues": "false"}
        spec = {
            "scaleTargetRef": {"name": self.name},
            "minReplicaCount": scaling.autoscaled_min_replicas or 1,
            "maxReplicaCount": self.main.replicas,
            "pollingInterval": TICK_S,
            "fallback": {"failureThreshold": 3, "replicas": self.main.replicas},
            "advanced": {"horizontalPodAutoscalerConfig": {"behavior": behavior}},
            "triggers": [
                {
                    "type": "prometheus",
                    "metricType": "AverageValue",
                    "metadata": trigger | {"threshold": f"{target:.6g}"},
                }
            ],
        }
        scaled = self._object("keda.sh/v1alpha1", "ScaledObject", self.name, spec=spec)
        if not scaling.autoscaled_meets_slo:
            scaled["metadata"]["annotations"]["autoscaling.keda.sh/paused-replicas"] = str(self.main.replicas)
        return scaled


def _on_kubernetes(line: ServeLine) -> ServeLine:
    """The line without its launcher, and without what it says of the host that it was written for."""
    flags, env = (
        {k: v for k, v in each.items() if k not in _OF_THE_OLD_HOST} for each in (line.flags, line.env)
    )
    return ServeLine(line.model, flags, env)


def _with_references(word: str) -> str:
    """Kubernetes fills in $(NAME), and reads $$ as one $."""
    return re.sub(
        f"{VARIABLE.pattern}|\\$", lambda each: f"$({each['name']})" if each["name"] else "$$", word
    )


def _probe(path: str, failures: int) -> Object:
    return {
        "httpGet": {"path": path, "port": "http"},
        "periodSeconds": _PROBE_S,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def _waiting(seconds: int) -> dict[str, Mapping[str, Mapping[str, Sequence[str]]]]:
    return {"preStop": {"exec": {"command": ["sleep", str(seconds)]}}}
