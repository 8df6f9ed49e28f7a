"""Step logs of vLLM's real scheduler and KV cache manager. It wrote tests/data/oracle, with seed 1.

    VLLM_VENV/bin/python tests/vllm/oracle.py --seed 1 --out FOLDER [--seeds N] [--async-scheduling]

It needs no weights, tokenizer, network or server.
"""

import argparse
import json
import os
import random
import tempfile
from collections import Counter, deque
from pathlib import Path

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

BASE = {
    "block_size": 16,
    "num_gpu_blocks": 2048,
    "max_model_len": 1024,
    "max_num_seqs": 64,
    "max_num_batched_tokens": 8192,
    "enable_chunked_prefill": True,
    "enable_prefix_caching": False,
    "long_prefill_token_threshold": 0,
    "scheduler_reserve_full_isl": True,
    "watermark": 0.0,
}
# name: (config changes, requests, largest arrival gap, own prompt range, output range, prefix lengths)
SCENARIOS = {
    "01_plain_batching": ({}, 20, 6, (4, 200), (1, 40), ()),
    "02_max_num_seqs": ({"max_num_seqs": 4}, 24, 3, (4, 200), (1, 40), ()),
    "03_chunked_prefill": ({"max_num_batched_tokens": 128}, 24, 5, (10, 700), (1, 40), ()),
    "04_chunked_prefill_off": (
        {"enable_chunked_prefill": False, "max_num_batched_tokens": 1024},
        24,
        1,
        (10, 900),
        (1, 40),
        (),
    ),
    "05_kv_preemption": (
        {"num_gpu_blocks": 41, "max_model_len": 512, "max_num_batched_tokens": 128},
        28,
        3,
        (10, 200),
        (20, 100),
        (),
    ),
    "06_prefix_caching": (
        {
            "enable_prefix_caching": True,
            "num_gpu_blocks": 80,
            "max_model_len": 512,
            "max_num_batched_tokens": 256,
        },
        40,
        10,
        (0, 120),
        (1, 16),
        (40, 64, 150, 256),
    ),
    "07_prefix_caching_preemption": (
        {
            "enable_prefix_caching": True,
            "num_gpu_blocks": 41,
            "max_model_len": 512,
            "max_num_batched_tokens": 128,
        },
        32,
        3,
        (0, 90),
        (20, 100),
        (40, 64, 130),
    ),
    "08_long_output_growth": (
        {
            "enable_prefix_caching": True,
            "num_gpu_blocks": 65,
            "max_model_len": 512,
            "max_num_batched_tokens": 256,
        },
        8,
        4,
        (4, 32),
        (200, 400),
        (),
    ),
    "09_extra_threshold_watermark": (
        {
            "long_prefill_token_threshold": 48,
            "watermark": 0.1,
            "num_gpu_blocks": 61,
            "scheduler_reserve_full_isl": False,
            "max_model_len": 512,
            "max_num_batched_tokens": 160,
        },
        20,
        4,
        (10, 380),
        (10, 80),
        (),
    ),
}
_TIGHT = {"enable_prefix_caching": True, "max_model_len": 512, "max_num_batched_tokens": 128}
# `acceptance` is the fixed pattern: how many drafts a step accepts.
_DRAFTS = {
    "num_speculative_tokens": 3,
    "num_lookahead_tokens": 3,
    "draft_slots": 1,
    "acceptance": [3, 0, 1, 3, 2, 0, 1],
}
_WINDOWS = {"cache_groups": [["full", 0, 1], ["sliding", 40, 1], ["sliding", 40, 1]]}
_STAGES = {"pipeline_parallel_size": 2, "pp_microbatch_min_tokens": 32}
SCENARIOS |= {
    name: (_TIGHT | changes, 24, 4, (0, 120), (20, 100), (40, 64, 150))
    for name, changes in {
        "10_sliding_window_hybrid": _WINDOWS | {"num_gpu_blocks": 90},
        "11_chunked_hybrid": {"cache_groups": [["full", 0, 1], ["chunked", 64, 1]], "num_gpu_blocks": 60},
        "12_speculative_decoding": _DRAFTS | {"num_gpu_blocks": 50},
        "13_speculative_hybrid": _DRAFTS | _WINDOWS | {"num_gpu_blocks": 90},
        "14_pipeline": _STAGES | {"num_gpu_blocks": 50},
        "15_unequal_blocks": {"cache_groups": [["full", 0, 2], ["sliding", 40, 1]], "num_gpu_blocks": 50},
        "16_dense_retention": _WINDOWS | {"num_gpu_blocks": 90, "sparse_retention": False},
    }.items()
}
_BLOCK_BYTES = 16 * 2 * 64 * 2  # tokens, keys and values, the head, 16 bits
_PRIORITY = {"priority_scheduling": True, "num_gpu_blocks": 50}
SCENARIOS |= {
    name: (_TIGHT | _PRIORITY | changes, 32, 3, (0, 120), (20, 100), (40, 64, 150))
    for name, changes in {
        "17_priority": {"enable_prefix_caching": False, "max_num_seqs": 6},
        "18_priority_prefix_caching": {},
        "19_priority_speculative": _DRAFTS,
    }.items()
}
# One request at a time, so that no hit depends on when a transfer ends. Here a transfer takes one step.
_OFFLOAD = {"num_gpu_blocks": 34, "max_num_seqs": 1, "num_cpu_blocks": 48}
SCENARIOS["20_offload"] = (_TIGHT | _OFFLOAD, 80, 0, (0, 120), (1, 8), (40, 64, 150, 200, 256, 300, 320))
SCENARIOS["21_offload_windows"] = (
    _TIGHT | _OFFLOAD | _WINDOWS | {"num_gpu_blocks": 70, "num_cpu_blocks": 130},
    *SCENARIOS["20_offload"][1:],
)


def make_requests(name, seed):
    _, count, gap, own, outputs, prefixes = SCENARIOS[name]
    rng, step, requests = random.Random(f"{name}/{seed}"), 0, []
    for i in range(count):
        group, shared, tail = None, 0, rng.randint(*own)
        if prefixes and rng.random() < 0.85:
            group = rng.randrange(len(prefixes))
            shared = prefixes[group]
            if rng.random() < 0.2:
                tail = 0  # the whole prompt is shared
        requests.append(
            {
                "id": f"r{i}",
                "arrival_step": step,
                "prompt_len": max(1, shared + tail),
                "output_len": rng.randint(*outputs),
                "prefix_group": group,
                "prefix_len": shared,
            }
        )
        if "priority" in name:
            requests[-1]["priority"] = rng.randint(-1, 2)
        step += rng.randint(0, gap) if gap else 20
    return requests


def token(index, spec, position):
    """Equal across requests only inside one group's shared prefix."""
    if position < spec["prefix_len"]:
        return 10 + spec["prefix_group"]
    return 1000 + index


def build_scheduler(config, model_dir):
    import torch
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.core.single_type_kv_cache_manager import (
        ChunkedLocalAttentionManager,
        FullAttentionManager,
        SlidingWindowManager,
    )
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
    from vllm.v1.structured_output import StructuredOutputManager

    args = {
        k: v
        for k, v in config.items()
        if k not in ("num_gpu_blocks", "sparse_retention", "num_cpu_blocks", *_PRIORITY, *_DRAFTS, *_WINDOWS)
    }
    if "num_cpu_blocks" in config:
        # With no tensors, as here, vLLM takes a block to be a page of every group. A real one is one page.
        pages = config["num_cpu_blocks"] * len(config.get("cache_groups", [()]))
        args["kv_offloading_size"] = pages * _BLOCK_BYTES / 2**30
    drafts = config.get("num_speculative_tokens")
    speculation = drafts and {"method": "draft_model", "model": model_dir, "num_speculative_tokens": drafts}
    vllm_config = EngineArgs(
        model=model_dir,
        skip_tokenizer_init=True,
        enforce_eager=True,
        speculative_config=speculation,
        scheduling_policy="priority" if config.get("priority_scheduling") else "fcfs",
        **args,
    ).create_engine_config()
    for key, value in args.items():  # vLLM must not have changed a setting silently
        holder = next(
            c
            for c in (
                vllm_config.cache_config,
                vllm_config.model_config,
                vllm_config.scheduler_config,
                vllm_config.parallel_config,
            )
            if hasattr(c, key)
        )
        assert getattr(holder, key) == value, key
    vllm_config.cache_config.num_gpu_blocks = config["num_gpu_blocks"]
    groups, layout = [], config.get("cache_groups", [["full", 0, 1]])
    for i, (kind, window, span) in enumerate(layout):
        spec = AttentionSpec(
            block_size=config["block_size"] * span, num_kv_heads=1, head_size=64 // span, dtype=torch.float16
        )
        manager, params = {
            "full": (FullAttentionManager, {}),
            "sliding": (SlidingWindowManager, {"sliding_window": window}),
            "chunked": (ChunkedLocalAttentionManager, {"attention_chunk_size": window}),
        }[kind]
        groups.append(KVCacheGroup.from_layers({f"layer{i}": manager.layer_config(spec, **params)}))
    kv_config = KVCacheConfig(
        num_blocks=config["num_gpu_blocks"],
        kv_cache_tensors=[],
        kv_cache_groups=groups,
        prefix_cache_retention_interval=vllm_config.cache_config.prefix_cache_retention_interval
        if config.get("sparse_retention", True)
        else None,
    )
    return vllm_config.scheduler_config.get_scheduler_cls()(
        vllm_config=vllm_config,
        kv_cache_config=kv_config,
        block_size=config["block_size"] * max(span for *_, span in layout),
        hash_block_size=config["block_size"],
        structured_output_manager=StructuredOutputManager(vllm_config),
    )


def transfers_done(jobs):
    """What the offloading worker reports."""
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
    from vllm.v1.outputs import KVConnectorOutput

    return KVConnectorOutput(
        finished_recving={job.req_id for job in jobs.load_jobs.values()},
        kv_connector_worker_meta=OffloadingWorkerMetadata(dict.fromkeys(jobs.load_jobs | jobs.store_jobs, 1)),
    )


def run(config, specs, model_dir):
    from vllm.sampling_params import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
    from vllm.v1.request import Request

    scheduler = build_scheduler(config, model_dir)
    init_none_hash(sha256)
    hasher = (
        get_request_block_hasher(config["block_size"], sha256) if config["enable_prefix_caching"] else None
    )
    index = {s["id"]: i for i, s in enumerate(specs)}
    result = {s["id"]: {"token_steps": [], "preemptions": 0, "admissions": []} for s in specs}
    todo, live, steps, in_flight = deque(specs), {}, [], deque()
    drafts, pattern, sampled_steps = (
        config.get("num_speculative_tokens", 0),
        config.get("acceptance"),
        Counter(),
    )
    while todo or scheduler.has_unfinished_requests():
        step = len(steps)
        assert step < 20000, "no progress"
        while todo and todo[0]["arrival_step"] <= step:
            s = todo.popleft()
            prompt = [token(index[s["id"]], s, p) for p in range(s["prompt_len"])]
            live[s["id"]] = Request(
                s["id"],
                prompt,
                SamplingParams(max_tokens=s["output_len"], ignore_eos=True),
                None,
                arrival_time=float(index[s["id"]]),
                priority=s.get("priority", 0),
                block_hasher=hasher,
            )
            scheduler.add_request(live[s["id"]])
        out = scheduler.schedule()
        for new in out.scheduled_new_reqs:  # first admissions and resumptions
            result[new.req_id]["admissions"].append([step, new.num_computed_tokens])
        ids = list(out.num_scheduled_tokens)
        steps.append(
            {
                "step": step,
                "scheduled": dict(out.num_scheduled_tokens),
                "preempted": sorted(out.preempted_req_ids or (), key=index.get),
                "free_blocks": scheduler.kv_cache_manager.block_pool.get_num_free_blocks(),
            }
        )
        sampled, admitted = [], {new.req_id for new in out.scheduled_new_reqs}
        for r in ids:
            count = int(not live[r].is_prefill_chunk)
            if r in out.scheduled_spec_decode_tokens and r not in admitted:  # else its drafts are dummies
                accepted = pattern[(index[r] * 7919 + sampled_steps[r]) % len(pattern)]
                count += min(accepted, len(out.scheduled_spec_decode_tokens[r]))
            sampled_steps[r] += count > 0
            sampled.append([1000 + index[r]] * count)
        output = ModelRunnerOutput(req_ids=ids, sampled_token_ids=sampled)
        if out.kv_connector_metadata is not None:
            output.kv_connector_output = transfers_done(out.kv_connector_metadata)
        in_flight.append((step, out, output))
        if len(in_flight) == scheduler.vllm_config.max_concurrent_batches:
            made_in, out, output = in_flight.popleft()
            for batch in scheduler.update_from_output(out, output).values():
                for item in batch.outputs:
                    result[item.request_id]["token_steps"] += [made_in] * len(item.new_token_ids)
            if drafts and not config["async_scheduling"]:
                scheduler.update_draft_token_ids(
                    DraftTokenIds(ids, [[1000 + index[r]] * drafts for r in ids])
                )
    for s in specs:
        result[s["id"]]["preemptions"] = live[s["id"]].num_preemptions
        assert len(result[s["id"]]["token_steps"]) == s["output_len"]
    return {"steps": steps, "requests": result}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--seeds", type=int, default=1, help="N seeds from --seed on; file names get the seed"
    )
    parser.add_argument("--only", default="", help="the scenarios whose names have this")
    parser.add_argument("--out", type=Path, default=Path("oracle"))
    parser.add_argument("--async-scheduling", action="store_true")
    args = parser.parse_args()
    import vllm

    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as model_dir:
        Path(model_dir, "config.json").write_text(
            json.dumps(
                {
                    "architectures": ["LlamaForCausalLM"],
                    "model_type": "llama",
                    "hidden_size": 64,
                    "intermediate_size": 64,
                    "num_attention_heads": 1,
                    "num_hidden_layers": 2,
                    "vocab_size": 4096,
                    "max_position_embeddings": 8192,
                    "dtype": "float16",
                }
            )
        )
        for seed in range(args.seed, args.seed + args.seeds):
            for name, (changes, *_) in SCENARIOS.items():
                if args.only not in name:
                    continue
                config = {**BASE, **changes, "async_scheduling": args.async_scheduling}
                specs = make_requests(name, seed)
                expected = run(config, specs, model_dir)
                if "offload" in name:
                    del expected["steps"]
                text = json.dumps(
                    {
                        "name": name,
                        "vllm_version": vllm.__version__,
                        "seed": seed,
                        "config": config,
                        "requests": specs,
                        "expected": expected,
                    },
                    separators=(",", ":"),
                )
                text = (
                    text.replace('{"step"', '\n{"step"').replace('{"id"', '\n{"id"').replace("]]},", "]]},\n")
                )
                (args.out / (f"{name}.json" if args.seeds == 1 else f"{name}.{seed}.json")).write_text(
                    text + "\n"
                )
                done = expected["requests"].values()
                print(
                    f"{name} seed={seed} bytes={len(text)}",
                    f"preemptions={sum(r['preemptions'] for r in done)}",
                    f"cached_tokens={sum(c for r in done for _, c in r['admissions'])}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
