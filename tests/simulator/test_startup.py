"""Whether vLLM starts, against lines and logs from its bug reports, whose numbers are given."""

import pytest

GIB = 2**30
V4 = "deepseek-ai--DeepSeek-V4-Flash"
QWEN_27B, QWEN_235B = "Qwen--Qwen3.5-27B", "Qwen--Qwen3-235B-A22B-FP8"
GEMMA_4 = "nvidia--Gemma-4-31B-IT-NVFP4"
OSS_27508 = "--gpu H100 --vllm-version 0.11.0 --gpu-memory-utilization 0.95 --max-num-batched-tokens 1024"
V4_44376 = (
    "--gpu H200 --vllm-version 0.22.0 -tp 2 -ep --block-size 256 --kv-cache-dtype fp8 "
    f"--max-num-batched-tokens 16384 --kv-cache-memory-bytes {int(5.44 * GIB)}"
)


@pytest.fixture
def kv(cli, request):
    def answer(model, words):
        if "--" in model:
            model = request.getfixturevalue("shared") / "gpu" / "configs" / f"{model}_config.json"
        return cli("kv", "--model", model, *words.split(), "--json").json

    return answer


@pytest.mark.parametrize(
    ("model", "line", "cause", "remedy"),
    [
        (QWEN_27B, "--gpu H100", "max_num_seqs (1,024) is above", "--max-num-seqs 256"),  # 49064
        (QWEN_27B, "--gpu H100", "Set --max-num-seqs", "--enforce-eager"),
        (GEMMA_4, "--gpu B200 --max-num-batched-tokens 2048", "2,496", "--language-model-only"),
        (GEMMA_4, "--gpu B200 --max-num-batched-tokens 2048", "2,496", "--limit-mm-per-prompt.video 0"),
        ("gpt-oss-120b", OSS_27508, "max_model_len", "--max-model-len 32768"),
        ("gpt-oss-120b", "--gpu H100 --vllm-version 0.10.1", "do not fit", "-tp 2"),  # 23278
        (V4, f"{V4_44376} --max-model-len 30000", "max_model_len", "--max-model-len 13000"),
        (QWEN_235B, "--gpu H200 -tp 8 --vllm-version 0.10.2", "no multiple of 128", "-ep"),  # 25292, 17569
        ("llama-3.1-8b", "--gpu H100 --block-size 7", "blocks of 7", "--block-size 32"),
        ("gpt-oss-20b", "--gpu H100 --dtype half", "float16", "--dtype auto"),
        ("llama-3.1-8b", "--gpu H100 -q fp8 --kv-cache-dtype fp8_e5m2", "fp8_e5m2", "--kv-cache-dtype fp8"),
    ],
)
def test_a_line_that_did_not_start_does_not_fit_until_it_is_put_right(kv, model, line, cause, remedy):
    refused = kv(model, f"{line} --shape 100/100")
    assert (refused["fits"], refused["starts"]) == (False, False)
    assert cause in refused["message"]
    assert kv(model, f"{line} {remedy} --shape 100/100")["fits"]


def test_gpt_oss_has_the_weights_and_the_cache_that_vllm_logged(kv):
    memory = kv("gpt-oss-120b", OSS_27508)["memory_gib"]
    assert (memory["weights"], memory["cache"]) == pytest.approx((65.97, 1.71), abs=0.25)


def test_deepseek_v4_keeps_room_for_the_tokens_in_flight(kv):
    assert kv(V4, f"{V4_44376} --max-model-len auto")["max_model_len"] == pytest.approx(13_528, rel=0.03)
    line = (  # 51454
        "--gpu B200 --vllm-version 0.25.0 -dp 8 -ep --block-size 256 --gpu-memory-utilization 0.95 "
        "--kv-cache-dtype fp8 --max-num-batched-tokens 8192 --max-num-seqs 256"
    )
    assert kv(V4, line)["kv_tokens"] / 2**20 == pytest.approx(19.6, rel=0.05)


def test_the_default_budget_grows_to_hold_a_video(kv):
    assert kv(GEMMA_4, "--gpu A100 --max-model-len 8192")["starts"]


def test_adapters_take_their_room_from_the_cache(kv):
    """PEFT counts 41,943,040 parameters in an adapter of rank 16 on all of Llama 3 8B's matrices."""
    plain, adapted = (
        kv("llama-3.1-8b", f"--gpu H100 {words}")["memory_gib"]["cache"]
        for words in ("", "--enable-lora --max-loras 8 --max-lora-rank 64 --lora-modules a=org/a")
    )
    assert plain - adapted == pytest.approx(8 * 4 * 41_943_040 * 2 / GIB, rel=0.01)
