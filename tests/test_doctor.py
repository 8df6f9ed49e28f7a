"""The local side of `tracefit doctor`. The store's side is in tests/store."""

import os
import subprocess
import sys

import pytest


def found(result):
    return {(each["check"], each["ok"], each["set_up"]) for each in result.json["findings"]}


def test_what_is_not_set_up_is_no_failure(cli, monkeypatch, store_path):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    assert found(cli("doctor", "--json")) == {
        (name, True, False) for name in ("store", "ssh", "keys", "prefect")
    }
    assert not store_path.exists()


def test_keys_are_named_and_never_shown(cli, monkeypatch):
    monkeypatch.setenv("RUNPOD_API_KEY", "rpa_planted")
    monkeypatch.setenv("HF_TOKEN", "hf_planted\nsecond line")
    result = cli("doctor", "--key", "NO_SUCH_KEY", status=1)
    assert "RUNPOD_API_KEY is set" in result.out and "planted" not in result.out + result.err
    assert result.out.count("PROBLEM") == 2 and "line break" in result.out and "NO_SUCH_KEY" in result.out


@pytest.mark.system
def test_prefect_is_asked_where_it_is_set(cli, prefect, server):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    assert ("prefect", True, True) in found(cli("doctor", "--json"))
    with temporary_settings({PREFECT_API_URL: "http://127.0.0.1:9/api"}):
        assert "Start it, or unset PREFECT_API_URL" in cli("doctor", status=1).out


def test_a_server_gets_one_small_request(cli, server, monkeypatch):
    server.api_key = "sk-planted"
    assert "--api-key-env" in cli("doctor", "--url", server.url, status=1).out
    monkeypatch.setenv("VLLM_API_KEY", server.api_key)
    assert "serves fake on 1 × vllm 0.35.0" in cli("doctor", "--url", server.url).out
    assert (len(server.trials), server.bodies) == (1, [])
    server.refusal = lambda *_: (500, "the engine is dead")
    assert "the engine is dead" in cli("doctor", "--url", server.url, status=1).out


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("home/profiles.toml", 'active = "ours"\n[profiles.ours]\nPREFECT_API_URL = "{}"'),
        (".env", "PREFECT_API_URL={}"),
        ("prefect.toml", '[api]\nurl = "{}"'),
        ("pyproject.toml", '[tool.prefect.api]\nurl = "{}"'),
        ("pyproject.toml", '[project]\ndependencies = ["prefect"]'),
    ],
)
def test_a_prefect_server_is_found_wherever_prefect_reads_it(tmp_path, name, text):
    (tmp_path / "home").mkdir()
    (tmp_path / name).write_text(text.format("http://127.0.0.1:9/api"))
    code = "import sys, tracefit.flows.prefect_server as s\n"
    code += "print(s.has_prefect_server(), 'prefect' in sys.modules)"
    env = os.environ | {"PREFECT_HOME": str(tmp_path / "home")}
    found = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=env, text=True)
    assert found.split() == [str("{}" in text)] * 2
