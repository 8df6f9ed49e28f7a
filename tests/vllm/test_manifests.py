"""The manifests' commands start real vLLM and the real router, which finds it through Kubernetes."""

from contextlib import ExitStack, suppress

import httpx
import pytest

from tests.cluster.test_manifests import container_of, objects_in
from tests.services import free_port, kubernetes, prometheus
from tests.vllm.conftest import ENV, MODEL
from tests.waiting import wait_for
from tracefit.replay.servers.process import guarded

pytestmark = pytest.mark.vllm

KEY = "sk-planted-0123456789abcdef"
NAME = "smollm2-135m-instruct"


def test_a_replay_passes_through_and_the_autoscaler_sees_its_requests(
    cli, trace_file, vllm_venv, programs, tmp_path, monkeypatch
):
    log = trace_file([(i / 4, 100, 10) for i in range(40)])
    line = f"vllm serve {MODEL} --served-model-name chat --max-model-len 2048 --enforce-eager --api-key {KEY}"
    pinned = ("-tp", 1, "--max-num-seqs", 2, "--max-num-batched-tokens", 2048, "--replicas", 2)
    cli(
        "plan",
        log,
        "--serve",
        line,
        "--gpu",
        "L4",
        *pinned,
        "--ttft-ms",
        2000,
        "--hourly",
        "--scale-lag-s",
        15,
    )
    cli("manifests", "--out", tmp_path / "deploy")
    objects, vllm_port, router_port = objects_in(tmp_path / "deploy"), free_port(), free_port()

    def start(stack, folder, name, port, env, ready):
        """The container's command, with this machine's address and ports, and its Secret filled in."""
        container = container_of(objects, name)
        here = {"0.0.0.0": "127.0.0.1", "8000": vllm_port, "29000": free_port(), "$(VLLM_API_KEY)": KEY}
        program, *words = (str(here.get(word, word)) for word in container["command"] + container["args"])
        words[words.index("--port") + 1] = str(port)
        process = stack.enter_context(guarded([str(folder / program), *words], env))

        def answers():
            assert process.wait(0.2) is None, process.output()
            with suppress(httpx.TransportError):
                paths = (container[probe]["httpGet"]["path"] for probe in ready)
                return all(httpx.get(f"http://127.0.0.1:{port}{path}").is_success for path in paths)

        wait_for(answers, 300)

    with ExitStack() as stack:
        api, probes = stack.enter_context(kubernetes(tmp_path / "api")), ("readinessProbe", "livenessProbe")
        start(stack, vllm_venv / "bin", NAME, vllm_port, ENV | {"STANDIN_A_MS": "20"}, probes)
        # No kubelet runs here, so the test reports the pod as one would.
        template = objects["Deployment", NAME]["spec"]["template"]
        metadata = template["metadata"] | {"name": f"{NAME}-0", "namespace": "default"}
        pod = api.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]})
        status = {
            "phase": "Running",
            "podIP": "127.0.0.1",
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        merging = {"Content-Type": "application/merge-patch+json"}
        api.client.patch(f"{pod}/status", json={"status": status}, headers=merging).raise_for_status()
        start(stack, programs, f"{NAME}-router", router_port, {"KUBECONFIG": str(api.kubeconfig)}, probes)

        url = f"http://127.0.0.1:{router_port}"
        monkeypatch.setenv("VLLM_API_KEY", KEY)
        run = cli("replay", log, "--url", url, "--speed", 4, "--json").json
        assert (run["requests"], run["failed"], run["output_tokens"]) == (40, 0, 400)

        # Two long requests run, and three wait behind them.
        client = stack.enter_context(httpx.Client(headers={"Authorization": f"Bearer {KEY}"}, timeout=120))
        body = {"model": "chat", "prompt": "a", "max_tokens": 2000, "ignore_eos": True, "stream": True}
        for _ in range(5):
            stack.enter_context(client.stream("POST", f"{url}/v1/completions", json=body)).raise_for_status()
        wait_for(
            lambda: (
                'waiting{engine="0",model_name="chat"} 3.0'
                in httpx.get(f"http://127.0.0.1:{vllm_port}/metrics").text
            )
        )
        address = stack.enter_context(prometheus(tmp_path, scrape=f"127.0.0.1:{vllm_port}"))
        query = {"query": objects["ScaledObject", NAME]["spec"]["triggers"][0]["metadata"]["query"]}
        (found,) = wait_for(
            lambda: httpx.get(f"{address}/api/v1/query", params=query).json()["data"]["result"]
        )
        assert float(found["value"][1]) == 5
