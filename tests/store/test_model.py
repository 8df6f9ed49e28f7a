"""Two stores and a remote, through a seeded mix of everything, against a plain model.

The model of a store is what it last took from the remote, and the changes that it has made since.
"""

import os
import random
from contextlib import suppress
from dataclasses import dataclass, field

import pytest

from tests.made_runs import request, stored_run
from tests.store.conftest import DAMAGE, prompt_at, write_log
from tests.store.kills import killed_at
from tracefit.analysis.store import open_store, upkeep
from tracefit.analysis.store.damage import DamageError, require_runs
from tracefit.analysis.store.loading import load_trace
from tracefit.analysis.store.remote import Remote, SyncState
from tracefit.analysis.store.syncing import sync
from tracefit.analysis.store.traces import ingest
from tracefit.analysis.store.upkeep import examine
from tracefit.replay.core.errors import InputError

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("no_views_file")]
SEEDS = range(int(os.environ.get("TRACEFIT_MODEL_SEEDS", 3)))
STEPS = 40


@dataclass(frozen=True)
class Content:
    trace: frozenset = frozenset()  # the second of each request
    runs: frozenset = frozenset()

    def after(self, changes):
        trace, runs = self.trace, self.runs
        for kind, value in changes:
            trace = {"append": trace | value, "replace": value, "keep only": trace & value}.get(kind, trace)
            runs = {"run": runs | value, "delete": runs - value}.get(kind, runs)
        return Content(trace, runs)


@dataclass
class Model:
    base: Content = Content()
    changes: list = field(default_factory=list)
    logs: list = field(default_factory=list)
    damaged: bool = False

    @property
    def content(self):
        return self.base.after(self.changes)


class World:
    def __init__(self, folder, rng):
        self.folder, self.rng, self.url = folder / "world", rng, str(folder / "world" / "remote")
        self.remote, self.models = Content(), {"a": Model(), "b": Model()}
        self.since_deletions = []  # who deleted the trace, and what the other store has added since

    def store(self, name):
        return open_store(self.folder / name)

    def found(self, name):
        store = self.store(name)
        runs = frozenset(store.query("SELECT run_id FROM runs WHERE status = 'complete'")["run_id"])
        require_runs(store, runs)
        tokens = dict(store.query("SELECT run_id, count(*) FROM tokens GROUP BY ALL").rows())
        assert {run_id: tokens.get(run_id) for run_id in runs} == dict.fromkeys(runs, 3)
        if not store.parts("traces"):
            return Content(runs=runs)
        requests = load_trace(store, "prod").requests
        seconds = (requests["arrived_at"].dt.epoch("s") % 86_400).to_list()
        assert requests["request_id"].is_unique().all()
        assert requests["prompt_tokens"].to_list() == [prompt_at(second) for second in sorted(set(seconds))]
        in_sql = store.query("SELECT request_id, prompt_tokens FROM trace_requests ORDER BY arrival_s")
        assert in_sql.equals(requests.select(in_sql.columns))
        assert store.query("SELECT requests FROM traces").item() == len(seconds)
        return Content(frozenset(seconds), runs)

    def attempt(self, name, work, change=None):
        """Do the work, which may be killed. It must have made all of its change or none."""
        model = self.models[name]
        killed = not model.damaged and self.rng.random() < 0.3
        step = self.rng.randrange(25) if killed else 10**9
        if killed_at(step, self.folder, work) and self.found(name) == model.content:
            return
        model.changes += [change] if change else []

    def ingest(self, name, how):
        model, first = self.models[name], self.rng.randrange(60)
        seconds = frozenset(self.rng.sample(range(first, first + 12), 6))
        log = write_log(self.folder.parent / f"{self.rng.random()}.csv", sorted(seconds))
        model.logs.append(log)
        value = seconds - model.content.trace if how == "append" else seconds
        self.attempt(
            name, lambda: ingest(self.store(name), [log], "prod", if_exists=how), value and (how, value)
        )
        for deleter, added in self.since_deletions:
            if deleter != name and (how, value) in model.changes:
                added |= value

    def append(self, name):
        self.ingest(name, "append")

    def replace(self, name):
        self.ingest(name, "replace")

    def run(self, name):
        model, ids = self.models[name], []
        self.attempt(name, lambda: ids.append(stored_run(self.store(name), [request(0, [1, 2, 3])])))
        if ids[0] in self.store(name).query("SELECT run_id FROM runs WHERE status = 'complete'")["run_id"]:
            model.changes.append(("run", frozenset(ids)))

    def compact(self, name):
        self.attempt(name, lambda: upkeep.compact(self.store(name)))

    def delete_run(self, name):
        if runs := sorted(self.models[name].content.runs):
            gone = [self.rng.choice(runs)]
            self.attempt(
                name, lambda: upkeep.delete_runs(self.store(name), gone), ("delete", frozenset(gone))
            )

    def delete_trace(self, name):
        model = self.models[name]
        if model.content.trace and not model.damaged:
            upkeep.delete_trace(self.store(name), "prod")
            model.changes = [change for change in model.changes if change[0] not in ("append", "replace")]
            if model.base.trace:  # a deletion spares what another store adds after it
                self.since_deletions.append((name, added := set()))
                model.changes.append(("keep only", added))

    def sync(self, name):
        model, before = self.models[name], Remote(self.url).latest()
        everything, step = (
            self.rng.random() < 0.7,
            self.rng.randrange(150) if self.rng.random() < 0.4 else 10**9,
        )
        try:
            killed_at(step, self.folder, lambda: sync(self.store(name), self.url, everything=everything))
        finally:
            if Remote(self.url).latest() > before:
                self.remote = self.remote.after(model.changes)
                model.base, model.changes = self.remote, []
            else:
                store, there = (
                    self.store(name),
                    {part.name for part in Remote(self.url).snapshot(before).parts},
                )
                here = {part.name for part in store.parts()}
                if there - SyncState.read(store.generation()).replaced <= here:  # it has merged, and not sent
                    model.base = self.remote
                if here == there:
                    model.changes = []

    def damage(self, name):
        if not self.models[name].damaged:
            store = self.store(name)
            generation = store.generation()
            files = [generation / part.name for part in store.parts()] * 3 + [generation / "manifest"]
            files += [
                *sorted(generation.glob("copies/*"))[:1],
                *generation.glob("requests.*/0-schema.parquet"),
            ]
            file = self.rng.choice(files)
            if file.exists() and file.stat().st_size > 200 and not SyncState.read(generation).unfetched:
                DAMAGE[self.rng.choice(sorted(DAMAGE))](file)
                self.models[name].damaged = True

    def repair(self, name):
        """As the messages say: ingest the logs again. A run whose tokens are lost can only go."""
        model, store = self.models[name], self.store(name)
        if examine(store) and model.content.trace:
            for log in model.logs:
                with suppress(InputError):
                    ingest(store, [log], "prod")
        for run_id in store.query("SELECT run_id FROM runs")["run_id"]:
            if any(run_id in problem for problem in examine(store)):
                upkeep.delete_runs(store, [run_id])
                model.changes.append(("delete", frozenset([run_id])))
        assert examine(store) == []
        model.damaged = False


ACTIONS = {
    "append": 6,
    "replace": 1,
    "run": 4,
    "compact": 3,
    "delete_run": 1.5,
    "delete_trace": 0.5,
    "sync": 6,
    "damage": 3,
}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_store_equals_the_model_or_says_what_is_damaged(tmp_path, seed):
    world = World(tmp_path, rng := random.Random(seed))
    for name in world.models:
        world.store(name)
    for _ in range(STEPS):
        name, (action,) = rng.choice("ab"), rng.choices([*ACTIONS], [*ACTIONS.values()])
        model = world.models[name]
        action = "repair" if model.damaged and rng.random() < 0.4 else action
        print(name, action)
        try:
            getattr(world, action)(name)
            assert world.found(name) == model.content
        except DamageError as refusal:
            assert model.damaged and action != "repair", refusal
            assert "damaged" in str(refusal)
    for name in "ab":
        world.repair(name)
    for name in "aba":
        sync(world.store(name), world.url)
        world.remote, world.models[name].changes = world.remote.after(world.models[name].changes), []
    sync(world.store("analyst"), world.url, push=False) if Remote(world.url).latest() else None
    assert world.found("a") == world.found("b") == world.found("analyst") == world.remote
