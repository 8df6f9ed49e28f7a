"""Among several stores and remotes, no row is lost, doubled, brought back or joined to another."""

import gzip
import json
import os
import random
import shutil
from collections import defaultdict
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.made_runs import made_run, request
from tests.store.conftest import DAMAGE, MARCH_1, write_log
from tracefit.analysis.store import open_store
from tracefit.analysis.store.runs import Label, save_run
from tracefit.analysis.store.traces import resolve_workload
from tracefit.replay.workload.options import Selection

pytestmark = pytest.mark.usefixtures("no_views_file")
system = pytest.mark.system
FORMAT_2 = Path(__file__).parents[1] / "data" / "format-2"
JOINED = """
SELECT run_id, count(*) AS requests, count(*) FILTER (q.prompt_tokens = t.prompt_tokens) AS own
FROM requests AS q JOIN runs AS r USING (run_id)
LEFT JOIN trace_rows(false) AS t
    ON (t.trace, t.version, t.request_id) = (r.trace, r.trace_version, q.request_id)
GROUP BY run_id
"""
OBVIOUS = """
SELECT run_id, count(*) AS joined, count(*) FILTER (q.prompt_tokens = t.prompt_tokens) AS own
FROM requests AS q JOIN runs USING (run_id) JOIN trace_demand AS t USING (trace, request_id)
GROUP BY run_id
"""


class Member:
    """One store of a team, used through its commands."""

    def __init__(self, cli, folder, name):
        self.cli, self.folder, self.root = cli, folder, folder / name

    def __call__(self, *words, status=0):
        return self.cli(*words, "--store", self.root, status=status)

    def sql(self, query):
        return [tuple(row.values()) for row in self("sql", query, "--json").json]

    def ingest(self, seconds, *how, name="prod", cancelled=()):
        log = write_log(self.folder / f"{min(seconds)}.csv", sorted([*seconds, *cancelled]), cancelled)
        self("ingest", log, "--name", name, *how)

    def sync(self, *remotes):
        for remote in remotes:
            self("sync", self.folder / remote)

    def seconds(self, view="trace_requests"):
        query = f"SELECT floor(epoch(arrived_at))::BIGINT - {MARCH_1} FROM {view} ORDER BY 1"
        return [second for (second,) in self.sql(query)]

    def prepared_run(self, trace="prod", **selection):
        workload = resolve_workload(open_store(self.root), trace, Selection(**selection))
        rows = workload.requests.select("request_id", "prompt_tokens").to_dicts()
        run = made_run(
            [request(i, [i + 1], prompt_tokens=row["prompt_tokens"]) for i, row in enumerate(rows)]
        )
        (tables,) = run.batches
        requests = tables.requests.with_columns(workload.requests["request_id"])
        return replace(run, workload=workload, batches=[replace(tables, requests=requests)])

    def run(self, trace="prod", **label):
        return save_run(open_store(self.root), self.prepared_run(trace), Label(**label))

    def experiment(self, name, execution):
        record = {"experiment": name, "execution": execution, "started_at": datetime.now(UTC)}
        open_store(self.root).append_row("experiments", record)
        return self.run(experiment=name, execution=execution)


@pytest.fixture
def team(cli, tmp_path):
    return [Member(cli, tmp_path, name) for name in "abc"]


@pytest.fixture
def pair(team):
    """Two stores that have the same two versions of prod, through the remote `shared`."""
    a, b, _ = team
    a.ingest([1, 2, 3]), a.ingest([4, 5], "--append"), a.sync("shared"), b.sync("shared")
    return a, b


def stray(member, how):
    if how == "a second remote":
        member.sync("backup")
    else:
        (state,) = member.root.glob("parts/*/remote.json.gz")
        state.write_bytes(state.read_bytes()[:20])


STRAYING = ["a second remote", pytest.param("a truncated state", marks=system)]


@pytest.mark.parametrize("how", STRAYING)
def test_a_deleted_trace_stays_deleted_whatever_the_other_store_has_met(pair, how):
    a, b = pair
    b("delete", "trace", "prod"), b.sync("shared")
    stray(a, how)
    a.sync("shared", "backup"), b.sync("backup", "shared")
    assert a.seconds("trace_version_requests") == b.seconds("trace_version_requests") == []


@system
@pytest.mark.parametrize("how", STRAYING)
def test_a_compaction_elsewhere_neither_blocks_nor_doubles(pair, how):
    a, b = pair
    b("compact"), b.sync("shared")
    stray(a, how)
    a.ingest([6], "--append"), a.sync("shared"), b.sync("shared")
    assert a.seconds() == b.seconds() == [1, 2, 3, 4, 5, 6]


@system
def test_deleted_runs_plans_and_experiments_stay_deleted(pair):
    a, b = pair
    kept, gone = a.run(), a.run()
    a.experiment("old", 1)
    open_store(a.root).append_row("plans", {"plan_id": "p", "trace": "prod", "trace_version": 2})
    a.sync("shared", "backup"), b.sync("shared"), a("compact")
    for words in (("run", gone), ("plan", "p"), ("experiment", "old")):
        b("delete", *words)
    again = b.experiment("old", 1)
    b.sync("shared"), a.sync("backup", "shared", "backup"), b.sync("backup")
    for member in (a, b):
        assert sorted(member.sql(JOINED)) == sorted([(kept, 5, 5), (again, 5, 5)])
        assert member.sql("SELECT experiment, execution FROM parts.experiments") == [("old", 1)]
        assert member.sql("FROM plans") == []


@pytest.mark.parametrize("run_arrives", ["last", pytest.param("first", marks=system)])
def test_a_run_keeps_its_requests_when_another_log_takes_its_traces_name(pair, run_arrives):
    a, b = pair
    run_id = b.run()
    a("delete", "trace", "prod"), a.ingest([11, 12, 13, 14, 15, 16])
    for member in (a, b, a) if run_arrives == "last" else (b, a, b):
        member.sync("shared")
    for member in (a, b):
        assert member.sql(JOINED) == [(run_id, 5, 5)]
        assert member.seconds() == [11, 12, 13, 14, 15, 16]
        assert member.sql("SELECT trace FROM traces") == [("prod",)]
        assert member.sql("FROM runs JOIN trace_requests USING (trace)") == []
    a("delete", "run", run_id), a.sync("shared"), b.sync("shared")
    assert b.seconds("trace_version_requests") == [11, 12, 13, 14, 15, 16]


def test_runs_on_two_stores_clashing_appends_both_join_to_their_own_requests(pair):
    a, b = pair
    a.ingest([10, 30], "--append", cancelled=[31]), b.ingest([0, 20, 30], "--append", cancelled=[21, 31])
    expected = sorted([(a.run(), 8, 8), (b.run(), 10, 10)])
    a.sync("shared"), b.sync("shared"), a.sync("shared")
    a.ingest([7], "--append")
    for member in (a, b):
        assert sorted(member.sql(OBVIOUS)) == sorted(member.sql(JOINED)) == expected
    assert b.seconds() == [0, 1, 2, 3, 4, 5, 10, 20, 30]
    assert b.seconds("trace_demand WHERE outcome = 'cancelled'") == [21, 31]
    assert b.sql("SELECT requests, unserved, output_tokens FROM traces") == [(9, 2, 63)]


@system
@pytest.mark.parametrize("first", ["replace", "append"])
def test_a_replacement_that_meets_an_append_joins_no_run_to_other_requests(pair, first):
    a, b = pair
    a.ingest([11, 12, 13], "--replace", cancelled=[10]), b.ingest([6, 7], "--append")
    replaced, appended = a.run(), b.run()
    for member in (a, b, a) if first == "replace" else (b, a, b):
        member.sync("shared")
    for member in (a, b):
        assert sorted(member.sql(JOINED)) == sorted([(replaced, 4, 4), (appended, 7, 7)])
        # An append that comes second is added to the replacement.
        still_there = [(appended, 2, 2)] if first == "replace" else []
        assert sorted(member.sql(OBVIOUS)) == sorted([(replaced, 4, 4), *still_there])


@system
def test_a_run_with_growth_names_no_version_and_still_joins_to_its_own_requests(pair):
    a, b = pair
    a.ingest([10, 11], "--append"), b.ingest([20, 21], "--append")
    run_id = save_run(open_store(b.root), b.prepared_run(growth=2))
    a.sync("shared"), b.sync("shared")
    assert b.sql(OBVIOUS) == [(run_id, 7, 7)]
    assert b.sql("SELECT count(DISTINCT request_id) = count(*) AND count(*) > 7 FROM requests") == [(True,)]


@system
def test_a_sync_waits_for_a_run_whose_ids_it_would_change_and_a_later_run_is_not_misjoined(pair):
    a, b = pair
    a.ingest([10, 11], "--append"), b.ingest([20, 21], "--append"), a.sync("shared")
    running, waiting = b.prepared_run(), b.prepared_run()

    def with_a_sync(batches):
        assert "when the run has ended" in b("sync", b.folder / "shared", status=1).err
        yield from batches

    run_id = save_run(open_store(b.root), replace(running, batches=with_a_sync(running.batches)))
    b.sync("shared")
    late = save_run(open_store(b.root), waiting)
    assert b.sql(OBVIOUS) == [(run_id, 7, 7)]
    assert sorted(b.sql(JOINED)) == sorted([(run_id, 7, 7), (late, 7, 0)])


@system
def test_an_accepted_loss_keeps_outcomes_and_ids_and_a_lost_trace_joins_to_no_other(team):
    a = team[0]
    a.ingest([1, 2], cancelled=[3]), a.ingest([11, 12, 13], "--append", cancelled=[14, 15])
    run_id = a.run()

    def lose_the_first_part():
        store = open_store(a.root)
        part = min(store.parts("trace_requests"), key=lambda part: part.spans[0].version)
        (store.generation() / part.name).unlink()
        a("doctor", "--accept-loss")

    lose_the_first_part()
    assert a.sql("SELECT requests, unserved, output_tokens, span_s FROM traces") == [(3, 2, 21, 2)]
    a.ingest([20, 21, 22], "--append")
    assert a.sql(OBVIOUS) == [(run_id, 5, 5)]
    for part in open_store(a.root).generation().glob("trace_requests*/2*"):
        part.unlink()
    a("doctor", "--accept-loss"), a.ingest([31, 32])
    assert a.sql(OBVIOUS) == []


@system
def test_a_deletion_takes_what_the_remote_had_by_then_and_nothing_later(pair):
    a, b = pair
    a.ingest([6], "--append"), b("delete", "trace", "prod"), a.ingest([7], "--append")
    a.sync("shared"), b.sync("shared"), a.sync("shared")
    assert a.seconds("trace_version_requests") == b.seconds() == [7]


@system
def test_a_log_that_two_stores_ingested_is_one_trace_and_is_deleted_as_one(team):
    a, b, _ = team
    a.ingest([1, 2]), a.ingest([3], "--append"), b.ingest([1, 2]), b.ingest([4], "--append")
    b.sync("backup"), a.sync("shared"), b.sync("shared")
    assert b.seconds() == [1, 2, 3, 4]
    b("delete", "trace", "prod"), b.sync("backup")
    assert b.seconds() == []


@system
def test_two_remotes_that_had_two_replacements_in_either_order_come_to_agree(pair):
    a, b = pair
    a.ingest([11], "--replace"), b.ingest([12], "--replace")
    a.sync("shared"), b.sync("backup"), a.sync("backup"), b.sync("shared")
    a.sync("shared", "backup"), b.sync("backup", "shared")
    agreed = a.seconds()
    assert agreed in ([11], [12])
    for remote in ("shared", "backup"):
        assert b("sync", b.folder / remote, "--json").json["sent"] == 0
        assert b.seconds() == agreed


@pytest.mark.parametrize(
    "how", ["deleted", *(pytest.param(h, marks=system) for h in ("flipped", "truncated"))]
)
def test_a_part_that_the_remote_lost_is_sent_again(team, tmp_path, how):
    a, b, _ = team
    a.ingest([1, 2, 3]), a.sync("shared")
    DAMAGE[how](*tmp_path.glob("shared/parts/trace_requests*/*"))
    b("sync", tmp_path / "shared", status=1)
    a.sync("shared"), b.sync("shared")
    assert b.seconds() == [1, 2, 3]


@system
def test_a_good_copy_is_not_given_up_for_a_compacted_one_that_is_damaged(pair, tmp_path):
    a, b = pair
    b("compact"), b.sync("shared")
    (merged,) = open_store(b.root).parts("trace_requests")
    DAMAGE["flipped"](tmp_path / "shared" / "parts" / merged.name)
    a.sync("shared")
    assert a.seconds() == [1, 2, 3, 4, 5]


@system
@pytest.mark.parametrize("deleted_by", ["another store", "this store"])
def test_a_deletion_from_before_they_were_recorded_still_holds(team, tmp_path, deleted_by):
    """The state and the snapshots are written as release b0e9d49 left them after deleting the plan."""
    a = team[0]
    generation = next(shutil.copytree(FORMAT_2 / "store", a.root).glob("parts/*"))
    shutil.copytree(generation, tmp_path / "shared" / "parts")
    first = next(shutil.copytree(FORMAT_2 / "snapshots", tmp_path / "shared" / "snapshots").iterdir())
    snapshot = json.loads(gzip.decompress(first.read_bytes()))
    names = [part[0] for part in snapshot["parts"]]
    state = {"url": str(tmp_path / "shared"), "origin": snapshot["origin"], "number": 1, "base": names}
    state |= {"derived": [], "deletions": []}
    if deleted_by == "another store":
        snapshot["parts"] = [part for part in snapshot["parts"] if not part[0].startswith("plan")]
        first.with_name("000000002.json.gz").write_bytes(gzip.compress(json.dumps(snapshot).encode()))
    else:
        state["replaced"] = [name for name in names if name.startswith("plan")]
        state["deletions"] = [{"table": "plans", "where": "plan_id IS NOT NULL"}]
        for file in [*generation.glob("plan*/2*"), *generation.glob("copies/plan*")]:
            file.unlink()
        lines = (generation / "manifest").read_bytes().split(b"\n")
        (generation / "manifest").write_bytes(b"\n".join(line for line in lines if b'"plan' not in line))
    (generation / "remote.json.gz").write_bytes(gzip.compress(json.dumps(state).encode()))
    shutil.copytree(FORMAT_2 / "store", team[1].root)
    team[1].sync("backup"), a("compact"), a.sync("shared", "backup")
    assert a.sql("FROM plans") == []
    stated = json.loads((FORMAT_2 / "expected.json").read_text())["views"]
    for view in ("runs", "requests", "trace_version_requests", "experiments", "comparison_history"):
        assert a.sql(f"SELECT count(*) FROM {view}") == [(stated[view]["rows"],)]


@pytest.mark.parametrize(
    "url",
    [
        "s3://KEY:hunter2@bucket/x",
        "s3://KEY:a/hunter2@bucket",
        "gs://bucket/x?sig=hunter2",
        "az://k:hunter2@c",
    ],
)
def test_a_url_with_a_secret_is_refused_without_showing_or_storing_it(cli, store, url):
    for words in (("sync", url), ("export", "--out", url, "--format", "duckdb")):
        refusal = cli(*words, status=2)
        assert "in the environment" in refusal.err and "hunter2" not in refusal.out + refusal.err
    assert not list(store.root.glob("parts/*/remote.json.gz"))


class World:
    """The model: each store and remote knows a set of events, and a sync gives both the union."""

    def __init__(self, team, rng):
        self.team, self.rng, self.events, self.knows = team, rng, [], defaultdict(set)
        self.unused = rng.sample(range(1, 2000), 600)

    def happened(self, member, *event):
        self.knows[member].add(len(self.events))
        self.events.append(event)

    def known(self, member, kind):
        return [(i, *self.events[i][1:]) for i in sorted(self.knows[member]) if self.events[i][0] == kind]

    def runs(self, member):
        gone = {run_id for _, run_id in self.known(member, "delete run")}
        return {run_id: count for _, run_id, count in self.known(member, "run") if run_id not in gone}

    def append(self, member):
        name, seconds = self.rng.choice(["prod", "test"]), sorted(self.unused.pop() for _ in range(3))
        member.ingest(seconds[1:], "--append", name=name, cancelled=seconds[:1])
        self.happened(member, "append", name, seconds)

    def run(self, member):
        for name, count in member.sql("SELECT trace, requests + unserved FROM traces WHERE trace = 'prod'"):
            self.happened(member, "run", member.run(name), count)

    def delete_run(self, member):
        for run_id in list(self.runs(member))[:1]:
            member("delete", "run", run_id)
            self.happened(member, "delete run", run_id)

    def delete_trace(self, member):
        unused = member.sql("SELECT trace FROM traces EXCEPT SELECT trace FROM runs ORDER BY 1")
        for (name,) in unused[:1]:
            member("delete", "trace", name)
            self.happened(member, "delete trace", name, {*self.knows[member]})

    def compact(self, member):
        member("compact")

    def sync(self, member, remote=None):
        remote = remote or self.rng.choice(["shared", "backup"])
        member.sync(remote)
        self.knows[member] |= self.knows[remote]
        self.knows[remote] = {*self.knows[member]}

    def check(self, member):
        """An append that came before a deletion, which had not seen it, may stay or go."""
        must, may = set(), set()
        for number, name, seconds in self.known(member, "append"):
            later = [seen for i, of, seen in self.known(member, "delete trace") if of == name and i > number]
            if not any(number in seen for seen in later):
                (may if later else must).update(seconds)
        found = member.seconds("trace_demand")
        assert must <= set(found) <= must | may and len(found) == len(set(found))
        assert sorted(member.sql(JOINED)) == sorted((run_id, n, n) for run_id, n in self.runs(member).items())
        # Only a deletion may part a run from the latest version, and nothing may join it to other requests.
        joined = member.sql(OBVIOUS)
        assert all(count == own for _, count, own in joined)
        if all(name != "prod" for _, name, _ in self.known(member, "delete trace")):
            assert {run_id: own for run_id, _, own in joined} == self.runs(member)
        stated = member.sql(
            "SELECT coalesce(sum(requests), 0)::INT, coalesce(sum(unserved), 0)::INT FROM traces"
        )
        assert stated == [(len(found) // 3 * 2, len(found) // 3)]
        return found


@system
@pytest.mark.parametrize("seed", range(int(os.environ.get("TRACEFIT_MODEL_SEEDS", 2))))
def test_three_stores_and_two_remotes_never_lose_double_or_revive_a_row(team, seed):
    world = World(team, rng := random.Random(seed))
    actions = {"append": 5, "run": 4, "delete_run": 1, "delete_trace": 2, "compact": 2, "sync": 9}
    for member in team:
        world.append(member)
    for action in rng.choices([*actions], [*actions.values()], k=30):
        member = rng.choice(team)
        print(member.root.name, action)
        getattr(world, action)(member)
        world.check(member)
    a, b, c = team
    for member, remote in zip((b, c, a, a, a, b, c), ["shared", "backup"] * 4, strict=False):
        world.sync(member, remote)
    assert world.check(a) == world.check(b) == world.check(c)
    for remote in ("shared", "backup"):
        a("sync", a.folder / remote)
    assert [a("sync", a.folder / each, "--json").json["sent"] for each in ("shared", "backup")] == [0, 0]
    a("doctor")
