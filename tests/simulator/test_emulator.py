"""The emulator as its own process, with the official OpenAI client and with ours."""

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.simulator.drive import emulator
from tests.waiting import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's own completions route is

FLAGS = ("--model", "llama-3.1-8b", "--gpu", "H100", "--step-ms", 5, "--token-ms", 0.01, "--max-num-seqs", 4)
LIMITS = ("--max-model-len", 2048)


@pytest.fixture(scope="module")
def url():
    with emulator(*FLAGS, *LIMITS) as address:
        yield address


@pytest.fixture
def client(url):
    with openai.OpenAI(
        base_url=f"{url}/v1",
        api_key="none",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    ) as opened:
        yield opened


def metric(url, name):
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False).text)
    return sum(
        sample.value for family in families for sample in family.samples if sample.name == f"vllm:{name}"
    )


def test_the_openai_client_gets_completions(client):
    (card,) = client.models.list().data
    assert (card.id, card.owned_by) == ("llama-3.1-8b", "tracefit-emulator")
    reply = client.completions.create(model=card.id, prompt=[5] * 40, max_tokens=7)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.choices[0].finish_reason) == (
        40,
        7,
        "length",
    )
    assert (
        len(list(client.completions.create(model=card.id, prompt="Hello there", max_tokens=9, stream=True)))
        == 9
    )


def test_the_openai_client_gets_chat(client):
    ask = {
        "model": "llama-3.1-8b",
        "messages": [{"role": "user", "content": "Hi"}],
        "max_completion_tokens": 5,
    }
    assert client.chat.completions.create(**ask).choices[0].message.content == " the" * 5
    chunks = list(client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True}))
    assert chunks[0].choices[0].delta.role == "assistant"
    assert (len(chunks), chunks[-1].choices, chunks[-1].usage.completion_tokens) == (7, [], 5)


def test_errors_have_vllms_statuses(client, url):
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="other", prompt="x")
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048"):
        client.completions.create(model="llama-3.1-8b", prompt=[1] * 2048)
    assert httpx.post(f"{url}/v1/completions", content=b"{", trust_env=False).status_code == 400
    assert httpx.get(f"{url}/health", trust_env=False).status_code == 200


def test_a_repeated_prompt_hits_the_prefix_cache_unless_salted(client, url):
    def cached(**more):
        reply = client.completions.create(
            model="llama-3.1-8b", prompt=list(range(200)), max_tokens=1, extra_body=more
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    before = metric(url, "prefix_cache_hits_total")
    assert [cached(), cached(), cached(cache_salt="other")] == [0, 192, 0]
    assert metric(url, "prefix_cache_hits_total") - before == 192


def test_hanging_up_aborts_the_request(client, url):
    before = metric(url, "generation_tokens_total")
    with client.completions.create(model="llama-3.1-8b", prompt="x", max_tokens=2000, stream=True) as stream:
        next(iter(stream))
        assert metric(url, "num_requests_running") == 1
    wait_for(lambda: metric(url, "num_requests_running") == 0)
    assert metric(url, "generation_tokens_total") - before < 2000


@pytest.mark.system
def test_a_replay_is_labelled_and_stands_beside_its_simulation(cli, sql, url, trace_file):
    trace = trace_file([(0, 100 + 10 * i, 60) for i in range(12)])
    row = cli("replay", trace, "--url", url, "--concurrency", 6, "--json").json
    assert (row["source"], row["failed"], row["gpu"]) == ("emulated", 0, "H100-SXM")
    same = cli("simulate", trace, *FLAGS, *LIMITS, "--concurrency", 6, "--json").json
    cli(
        "simulate", trace, *FLAGS[:-1], 2, *LIMITS, "--concurrency", 6
    )  # another config is no prediction of it
    cli("simulate", trace, *FLAGS[:3], "H200", *FLAGS[4:], *LIMITS, "--concurrency", 6)
    (pair,) = sql("FROM predicted_vs_measured WHERE metric = 'e2e_mean_ms'")
    assert (pair["run_id"], pair["simulated_run_id"], pair["basis"]) == (
        row["run_id"],
        same["run_id"],
        "given step time",
    )
    assert (pair["measured"], pair["predicted"]) == (row["e2e_mean_ms"], same["e2e_mean_ms"])
    assert abs(pair["error_pct"]) < 20  # the host is shared; six slots would be 25% faster


def test_it_serves_only_on_loopback_and_only_one_replica(cli):
    assert "127.0.0.1 only" in cli("emulate", *FLAGS, "--host", "example.invalid", status=2).err
    assert "one server" in cli("emulate", *FLAGS, "--replicas", 2, status=2).err
