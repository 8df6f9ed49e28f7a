"""A slow, plain model of vLLM's scheduler that shares no code with ours. It reproduces the oracle's logs."""

from collections import deque
from types import SimpleNamespace


class Cache:
    def __init__(self, config):
        self.size, self.caching = config["block_size"], config["enable_prefix_caching"]
        self.uncached_first = config.get("reuses_uncached_first", True)
        self.free = deque(range(1, config["num_gpu_blocks"]))
        self.holders = dict.fromkeys(self.free, 0)
        self.label, self.copies = {}, {}

    def key(self, r, i):
        return (r.prefix_group, i) if (i + 1) * self.size <= r.prefix_len else (r.id, i)

    def blocks_for(self, tokens):
        return -(-tokens // self.size)

    def hits(self, r):
        found, most = [], (r.prompt_len + r.generated - 1) // self.size if self.caching else 0
        while len(found) < most and self.copies.get(self.key(r, len(found))):
            found.append(self.copies[self.key(r, len(found))][0])
        return found

    def hold(self, r, hits):
        for block in hits:
            if not self.holders[block]:
                self.free.remove(block)
            self.holders[block] += 1
        r.blocks, r.done, r.labelled = hits, len(hits) * self.size, len(hits)

    def publish(self, r, tokens):
        full = min(tokens, r.prompt_len + r.seen) // self.size if self.caching else 0
        for i in range(r.labelled, full):
            self.label[r.blocks[i]] = self.key(r, i)
            self.copies.setdefault(self.key(r, i), []).append(r.blocks[i])
        r.labelled = max(r.labelled, full)

    def grow(self, r, tokens):
        while len(r.blocks) * self.size < tokens:
            block = self.free.popleft()
            if block in self.label:
                self.copies[self.label.pop(block)].remove(block)
            self.holders[block] = 1
            r.blocks.append(block)
        self.publish(r, tokens)

    def release(self, r):
        for block in reversed(r.blocks):
            self.holders[block] -= 1
            if not self.holders[block]:
                to_front = block not in self.label and self.uncached_first
                (self.free.appendleft if to_front else self.free.append)(block)
        r.blocks, r.done, r.labelled = [], 0, 0


def reference_log(config, specs):
    """The `expected` part of an oracle file."""
    cache, lag = Cache(config), config["async_scheduling"]
    reserve = int(config["watermark"] * config["num_gpu_blocks"])
    # generated: tokens whose step was scheduled; seen: tokens that the scheduler has been handed back
    requests = [
        SimpleNamespace(
            **spec,
            blocks=[],
            done=0,
            generated=0,
            seen=0,
            labelled=0,
            token_steps=[],
            preemptions=0,
            admissions=[],
        )
        for spec in specs
    ]
    todo, waiting, running, steps, in_flight = deque(requests), deque(), [], [], deque()
    while todo or waiting or running:
        step, plan, victims, budget = len(steps), {}, [], config["max_num_batched_tokens"]
        while todo and todo[0].arrival_step <= step:
            waiting.append(todo.popleft())
        capped = config["enable_chunked_prefill"] and len(running) + len(waiting) > 1
        cap = (capped and config["long_prefill_token_threshold"]) or 10**9

        for r in running:
            if not budget:
                break
            if r.generated == r.output_len:
                continue
            n = min(r.prompt_len + r.generated - r.done, cap, budget)
            while r not in victims and cache.blocks_for(r.done + n) - len(r.blocks) > len(cache.free):
                victim = running.pop()
                cache.release(victim)
                victim.preemptions += 1
                waiting.appendleft(victim)
                victims.append(victim)
            if r in victims:
                break
            cache.grow(r, r.done + n)
            plan[r.id], budget = n, budget - n

        while waiting and not victims and budget and len(running) < config["max_num_seqs"]:
            r = waiting[0]
            known, hits = r.prompt_len + r.generated, cache.hits(r)
            start = len(hits) * cache.size
            n = min(known - start, cap)
            if n > budget and not config["enable_chunked_prefill"]:
                break
            n = min(n, budget)
            must_fit = known if config["scheduler_reserve_full_isl"] else start + n
            need = cache.blocks_for(must_fit) - len(hits) + sum(not cache.holders[block] for block in hits)
            if need + (reserve if running else 0) > len(cache.free):
                break
            cache.hold(r, hits)
            cache.grow(r, start + n)
            running.append(waiting.popleft())
            r.admissions.append([step, start])
            plan[r.id], budget = n, budget - n

        preempted = [r.id for r in requests if r in victims]
        steps.append(
            {"step": step, "scheduled": plan, "free_blocks": len(cache.free), "preempted": preempted}
        )
        emitting = []
        for r in running:
            r.done += plan.get(r.id, 0)
            if r.id in plan and r.done == r.prompt_len + r.generated:
                r.generated += 1
                r.token_steps.append(step)
                emitting.append(r)
        in_flight.append(emitting)
        for r in in_flight.popleft() if len(in_flight) > lag else ():
            r.seen += 1
            if lag and r in running:
                cache.publish(r, r.done - plan.get(r.id, 0))
            if r.seen == r.output_len:
                (running if r in running else waiting).remove(r)
                cache.release(r)

    outcomes = {
        r.id: {"token_steps": r.token_steps, "preemptions": r.preemptions, "admissions": r.admissions}
        for r in requests
    }
    return {"steps": steps, "requests": outcomes}
