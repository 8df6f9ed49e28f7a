"""The client's prompts, pacing and clock, without a network."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracefit.replay.client import pacing
from tracefit.replay.client.connections import Clock
from tracefit.replay.client.messages import Request, Settings
from tracefit.replay.client.prompts import Bodies
from tracefit.replay.runs.server_metrics import parse_gpus, parse_metrics


def settings(**changes):
    return Settings(url="http://127.0.0.1/v1/completions", body={}, length_fields=["max_tokens"], **changes)


def prompt(request_id, tokens, hashes=None, **changes):
    data = Bodies(settings(hash_block_size=16, **changes), {}).build(
        Request(request_id, tokens, 1, hash_ids=hashes)
    )
    return json.loads(data.partition(b"\r\n\r\n")[2])["prompt"]


@given(st.integers(1, 3000), st.lists(st.integers(-(2**63), 2**63 - 1), max_size=8))
def test_a_prompt_has_its_exact_length_in_ordinary_ids(tokens, hashes):
    ids = prompt(7, tokens, hashes)
    assert len(ids) == tokens
    assert 1000 <= min(ids) <= max(ids) <= 9999


def test_prompts_share_exactly_the_blocks_that_the_trace_says():
    first, second = prompt(0, 48, [1, 2, 3]), prompt(1, 48, [1, 2, 4])
    assert first[:32] == second[:32]
    assert first[32:36] != second[32:36]
    assert prompt(0, 48)[:4] != prompt(1, 48)[:4]


def test_hashes_that_differ_only_in_high_bits_give_different_prompts():
    assert prompt(0, 16, [5])[:4] != prompt(1, 16, [5 + 2**32])[:4]


@pytest.mark.parametrize("tokens", [3, 21])
def test_a_partial_block_is_the_start_of_the_full_one(tokens):
    assert prompt(0, tokens, [1, 2]) == prompt(1, 32, [1, 2])[:tokens]


def test_a_salt_changes_only_the_start_of_a_seeded_prompt():
    first, second = prompt(0, 100, salt="a"), prompt(0, 100, salt="b")
    assert first[:8] != second[:8]
    assert first[8:] == second[8:] != prompt(0, 100, seed=1)[8:]


def paced(arrivals, service_us, turns=None, **changes):
    """Each request's (arrival, send) against a server that takes `service_us[id]`."""
    requests = (Request(i, 1, 1, arrival_us=t, turns=turns) for i, t in enumerate(arrivals))
    pacer = pacing.Pacer(settings(**changes), 0, requests, lambda _: b"body")
    now, running, seen = 0, [], {}
    while not pacer.finished:
        for job in pacer.release(now):
            assert job.due_us == now
            seen[job.request.request_id] = (job.arrival_us, now)
            running.append((now + service_us[job.request.request_id], job))
        now = min([pacer.next_due_us(), *(end for end, _ in running)])
        for end, job in [each for each in running if each[0] == now]:
            running.remove((end, job))
            pacer.ended(job, end)
    return [seen[i] for i in sorted(seen)]


def test_in_a_closed_loop_a_request_arrives_when_a_slot_frees():
    assert paced([0] * 4, [10, 30, 5, 5], slots=[2]) == [(0, 0), (0, 0), (10, 10), (15, 15)]


def test_a_cap_delays_the_send_and_not_the_arrival():
    assert paced([0, 1, 2, 50], [10] * 4, max_in_flight=1) == [(0, 0), (1, 10), (2, 20), (50, 50)]


def test_a_gate_waits_for_a_full_batch_the_slowest_reply_or_its_time_out():
    sends = paced([0, 5, 6, 7, 300], [10, 40, 1, 1, 1], gate=2, gate_timeout_us=100)
    assert sends == [(0, 5), (5, 5), (6, 45), (7, 45), (300, 400)]


def test_a_turn_waits_for_the_reply_and_the_think_time():
    assert paced([0], [10, 10], turns=[Request(1, 1, 1, think_us=7)]) == [(0, 0), (17, 17)]


def test_bodies_are_built_ahead_within_a_bound():
    built = []
    requests = (Request(i, 1, 1, arrival_us=1000) for i in range(500))
    pacer = pacing.Pacer(settings(), 0, requests, lambda request: built.append(request) or bytes(1 << 20))
    while pacer.prepare_one(0):
        pass
    assert len(built) == 64


def test_stamps_are_not_trusted_around_a_step_of_the_wall_clock(monkeypatch):
    clock, real = Clock(), time.time_ns
    before = clock.wall_zero_ns()
    monkeypatch.setattr(time, "time_ns", lambda: real() - 3600 * 10**9)
    assert [clock.wall_zero_ns(), clock.wall_zero_ns()] == [None, None]
    assert clock.wall_zero_ns() - before == pytest.approx(-3600e9, abs=1e6)


def test_the_client_imports_only_httptools_and_msgspec():
    code = (
        "import sys; before = set(sys.modules); import tracefit.replay.client.__main__;"
        "print(*sorted({m.partition('.')[0] for m in set(sys.modules) - before} - sys.stdlib_module_names))"
    )
    found = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name for name in found if not name.startswith(("_", "cython", "typing_extensions"))} == {
        "httptools",
        "msgspec",
        "tracefit",
    }


def test_metrics_are_read_under_new_and_old_names():
    page = (Path(__file__).parents[1] / "data/wire/v0.35.0-standin/metrics_during.prom").read_text()
    expected = {
        "running": 6,
        "waiting": 15,
        "kv_usage": 1,
        "preemptions_total": 4,
        "prefix_queries_total": 3822,
        "prefix_hits_total": 736,
        "generated_total": 1004,
        "prompted_total": 3822,
    }
    assert parse_metrics(page) == expected
    assert (
        parse_metrics(
            page.replace("vllm:kv_cache", "vllm:gpu_cache").replace("vllm:prefix", "vllm:gpu_prefix")
        )
        == expected
    )
    assert parse_metrics("<html>no metrics here</html>") == {}


def test_gpus_are_summed_and_a_missing_figure_stays_missing():
    figures = parse_gpus("90, 1000, 60, 1980, [N/A]\n70, 3000, 71, 1400, [N/A]\n")
    assert figures == {
        "gpu_utilization": 0.8,
        "gpu_memory_mib": 4000,
        "gpu_temperature_c": 71,
        "gpu_clock_mhz": 1400,
    }
