"""`explain` on the flight recorder's dumps. They are made up, in the shape of real ones of torch 2.8 and 2.16."""

import gzip
import json
import os
import pickle
import random
import tracemalloc

import pytest

from ptlaunch.cli import explain
from ptlaunch.explain.recorder import files
from ptlaunch.model.finding import LaunchError
from ptlaunch.report.console import render

FRAMES = [
    {"name": "all_reduce", "filename": "/usr/lib/python3/site-packages/torch/c10d.py", "line": 2},
    {"name": "step", "filename": "/app/train.py", "line": 44},
]


class Rank:
    """One rank's recorder. `groups` has the members of each, by name."""

    def __init__(self, rank, groups, backend="nccl"):
        self.rank, self.backend, self.entries = rank, backend, []
        self.groups = {name: members for name, members in groups.items() if rank in members}
        self.status = {name: {"collective": 0, "p2p": 0, "queued": -1, "ended": -1} for name in self.groups}

    def queues(self, group, name="all_reduce", times=1, ended=False, peer=None, state="scheduled"):
        status, members = self.status[group], self.groups[group]
        for _ in range(times):
            kind = "collective" if peer is None else "p2p"
            status[kind] += 1
            op_id = status["collective"] + status["p2p"] - 1
            status["queued"] = status[kind] if self.backend == "nccl" else op_id
            status["ended"] = status["queued"] if ended else status["ended"]
            arrow = "->" if name == "send" else "<-"
            ends = "" if peer is None else f" {members.index(self.rank)}{arrow}{members.index(peer)}"
            entry = {"pg_id": list(self.groups).index(group), "process_group": (group, "undefined"), "op_id": op_id}
            entry |= {"collective_seq_id": status["collective"], "p2p_seq_id": status["p2p"], "is_p2p": bool(ends)}
            entry |= {"profiling_name": f"{self.backend}:{name}{ends}", "frames": FRAMES}
            entry |= {"input_sizes": [[4]], "input_dtypes": ["Float"], "retired": ended}
            self.entries.append(entry | {"state": "completed" if ended else state})
        return self

    def dump(self, only_active=False, size=2000):
        statuses = [
            {"last_enqueued_collective": status["queued"], "last_completed_collective": status["ended"]}
            for status in self.status.values()
        ]
        return {
            "version": "2.9",
            "pg_config": {name: {"name": name, "ranks": str(list(ranks))} for name, ranks in self.groups.items()},
            "pg_status": {str(number): status for number, status in enumerate(statuses)},
            "entries": [entry for entry in self.entries[-size:] if not (only_active and entry["retired"])],
        }


def world(size, backend="nccl", **groups):
    groups = {"0": range(size)} | {name.removeprefix("g"): members for name, members in groups.items()}
    return [Rank(rank, groups, backend).queues("0", times=3, ended=True) for rank in range(size)]


@pytest.fixture
def explained(tmp_path, capsys):
    def explained(ranks, save=pickle.dumps, name="trace_{}", more=(), **options):
        for rank in ranks:
            (tmp_path / name.format(rank.rank)).parent.mkdir(exist_ok=True)
            (tmp_path / name.format(rank.rank)).write_bytes(save(rank.dump(**options)))
        code = explain.main([str(tmp_path), *more], None)
        out = capsys.readouterr().out
        assert (code == 0) == out.startswith(("ptlaunch: error[collective-stalled]", '{\n  "schema'))
        return out.removeprefix("ptlaunch: error[collective-stalled]: ").splitlines()

    return explained


def with_an_absent_rank(size=3, backend="nccl"):
    ranks = world(size, backend)
    for rank in ranks[:-1]:
        rank.queues("0")
    return ranks


def as_json(data, encoding="utf-8"):
    return json.dumps(data, indent=1, sort_keys=True).encode(encoding)


@pytest.mark.parametrize("backend", ["nccl", "nccl2", "nccl-lazy", "xccl", "gloo"])
@pytest.mark.parametrize("only_active", [False, True])
def test_an_absent_rank(explained, backend, only_active):
    lines = explained(with_an_absent_rank(backend=backend), only_active=only_active)
    assert lines[0] == "2 of 3 ranks waited in all_reduce for rank 2" and "at train.py:44 in step" in lines[-2]


@pytest.mark.parametrize(
    ("save", "name"),
    [
        (as_json, "rank{}.json"),
        (lambda data: as_json(data, "utf-16"), "{}.JSON"),
        (lambda data: as_json(data, "utf-8-sig"), "trace_rank_{}_job77.json"),
        (lambda data: gzip.compress(pickle.dumps(data, 2)), "nccl_trace_rank_{}.pkl.gz"),
        (pickle.dumps, "node{0}/_dump_{0}"),
        (pickle.dumps, "rank{0}/trace"),
    ],
)
def test_as_people_save_them(explained, tmp_path, save, name):
    (tmp_path / "slurm-12.out").write_text("a log\n")
    assert explained(with_an_absent_rank(), save, name)[0].endswith("for rank 2")


def test_a_healthy_job(explained):
    assert "no rank waits for another in the 3 dumps" in explained(world(3))[0]


def test_all_ranks_in_one_collective(explained):
    assert "no rank is absent" in explained([rank.queues("0") for rank in world(3)])[0]


def test_a_collective_that_timed_out_and_was_retired(explained):
    ranks = with_an_absent_rank()
    for rank in ranks[:2]:
        rank.entries[-1]["retired"] = True
    assert explained(ranks)[0].endswith("for rank 2")


def pipeline():
    """Two stages of two ranks. The first has sent its activations, and waits."""
    ranks = world(4, g1=[0, 1], g2=[2, 3], g3=[0, 2], g4=[1, 3])
    for rank, pair in zip(ranks[:2], "34", strict=True):
        rank.queues(pair, "recv", peer=rank.rank + 2).queues("1")
    return ranks


@pytest.mark.parametrize("only_active", [False, True])
def test_only_the_end_of_the_chain_is_named(explained, only_active):
    ranks = pipeline()
    ranks[2].queues("2")
    assert explained(ranks, only_active=only_active)[0] == "3 of 4 ranks waited in a collective for rank 3"


@pytest.mark.parametrize("only_active", [False, True])
@pytest.mark.parametrize("first", ["collective", "transfer"])
def test_a_rank_whose_gpu_is_behind(explained, only_active, first):
    ranks = pipeline()
    if first == "transfer":
        ranks[3].queues("4", "recv", peer=1)
    ranks[2].queues("2", times=4, ended=True).queues("2")
    ranks[3].queues("2", times=5)
    lines = explained(ranks, only_active=only_active)
    assert lines[0].endswith(" for rank 3") and "all_reduce 1 of process group 2, but its GPU is behind" in lines[1]


def test_a_gpu_that_has_not_begun(explained):
    ranks = [rank.queues("0", state="scheduled" if rank.rank == 1 else "started") for rank in world(3)]
    assert explained(ranks)[0].endswith("for rank 1")


def test_a_root_that_has_finished_its_broadcast_puts_nobody_behind(explained):
    root, *others = world(3)
    ranks = [root.queues("0", "broadcast", ended=True), *(rank.queues("0", "broadcast") for rank in others)]
    assert "no rank is absent" in explained([rank.queues("0") for rank in ranks])[0]


@pytest.mark.parametrize("backend", ["nccl", "nccl2"])
def test_a_rank_that_ran_ahead_and_lost_its_oldest_entries_puts_nobody_behind(explained, backend):
    logs, runs_ahead = world(2, backend)
    lines = explained([logs.queues("0"), runs_ahead.queues("0", times=50)], size=20)
    assert "for rank" not in lines[0]


@pytest.mark.parametrize("name", ["gather", "broadcast", "all_to_all"])
def test_a_member_that_could_finish_without_the_absent_rank_puts_nobody_behind(explained, name):
    waits, goes_on, absent = world(3)
    ranks = [waits.queues("0", name).queues("0"), goes_on.queues("0", name, ended=True).queues("0"), absent]
    assert explained(ranks, only_active=True)[0].endswith(" for rank 2")


def test_a_gpu_that_is_behind_in_a_broadcast_shows_in_the_next_collective(explained):
    behind, ahead = world(2)
    behind.queues("0", "broadcast").queues("0", times=2)
    ahead.queues("0", "broadcast", ended=True).queues("0", ended=True).queues("0")
    assert "all_reduce 5 of process group 0, but its GPU is behind" in explained([behind, ahead])[1]


@pytest.mark.parametrize(("later", "only_active"), [(3, False), (500, True)], ids=["while-it-runs", "an-earlier-run"])
def test_dumps_of_unlike_moments_blame_nobody(explained, later, only_active):
    early, late = world(2)
    ranks = [early.queues("0"), late.queues("0", times=later, ended=True).queues("0")]
    lines = explained(ranks, only_active=only_active)
    assert "not of one moment" in lines[0] and "trace_0 ends at collective 4" in lines[1]


def test_a_dump_without_its_entries_is_no_idle_rank(explained):
    lines = explained(with_an_absent_rank(), lambda data: pickle.dumps({x: data[x] for x in data if x != "entries"}))
    assert "no rank waits" not in lines[0] and "  there are no entries for ranks 0-1" in lines


def test_a_call_that_raised_is_not_waited_in(explained):
    ranks = [rank.queues("0").queues("0", ended=True) for rank in world(2, "nccl2")]
    assert "no rank waits" in explained(ranks)[0]


def test_transfers_that_may_be_one_batch_are_no_cycle(explained):
    ranks = world(3, "nccl2")
    for rank in ranks:
        rank.queues("0", "send", peer=(rank.rank + 1) % 3).queues("0", "recv", peer=(rank.rank - 1) % 3)
    assert "no rank is seen to be absent" in explained(ranks)[0]


def test_a_missing_dump_is_named_and_not_blamed(explained):
    lines = explained(with_an_absent_rank()[:2])
    assert "rank 2" not in lines[0] and "  there is no dump of rank 2" in lines


def test_a_missing_dump_does_not_hide_the_absent_rank(explained):
    lines = explained(with_an_absent_rank(4)[1:])
    assert lines[0].endswith("for rank 3") and "  there is no dump of rank 0" in lines


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_dump_that_was_cut_short_counts_as_missing(explained, tmp_path, pack):
    ranks = with_an_absent_rank(4)
    (tmp_path / "trace_0").write_bytes(pack(pickle.dumps(ranks[0].dump()))[:-12])
    lines = explained(ranks[1:])
    assert lines[0].endswith("for rank 3") and f"  cut short or damaged: {tmp_path}/trace_0" in lines


def test_json_has_the_rank_and_no_made_up_node(explained):
    cause = json.loads("".join(explained(with_an_absent_rank(), more=["--json"])))["cause"]
    assert cause["rank"] == 2 and cause.get("node_rank") is None and cause.get("host") is None


def refusal(*paths):
    with pytest.raises(LaunchError) as caught:
        explain.main(list(map(str, paths)), None)
    return render(caught.value.finding)


class Code:
    def __init__(self, path):
        self._path = str(path)

    def __reduce__(self):
        return os.mkdir, (self._path,)


def test_a_pickle_runs_no_code(tmp_path):
    (tmp_path / "trace_0").write_bytes(pickle.dumps({"entries": Code(tmp_path / "ran")}))
    assert "would run code" in refusal(tmp_path) and not (tmp_path / "ran").exists()


def test_a_pickle_that_asks_for_all_memory(explained, tmp_path):
    (tmp_path / "trace_0").write_bytes(b"\x80\x02]r\xff\xff\xff\x7f.")
    assert "damaged" in "".join(explained([]))


@pytest.mark.parametrize(
    ("names", "said"),
    [(["trace"], "does not end in its rank"), (["a_0", "b_0"], "second dump of rank 0"), (["a_7"], "of rank 7, which")],
)
def test_names_that_do_not_give_each_rank_once(tmp_path, names, said):
    for name in names:
        (tmp_path / name).write_bytes(pickle.dumps(world(2)[0].dump()))
    assert said in refusal(*(tmp_path / name for name in names))


def test_a_dump_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LARGEST", 2**20)
    (tmp_path / "trace_0").write_bytes(gzip.compress(pickle.dumps(bytes(2**21))))
    assert "larger than 1 MiB" in refusal(tmp_path)


def test_no_spoilt_field_gives_a_traceback(tmp_path, capsys):
    dice = random.Random(1)
    for _ in range(300):
        dumps = [json.loads(json.dumps(rank.dump())) for rank in pipeline()]
        holder = dice.choice(dumps)
        while isinstance(inner := holder[key := dice.choice(keys_of(holder))], dict | list) and inner:
            if dice.random() < 0.15:
                break
            holder = inner
        holder[key] = dice.choice([None, -1, 2**70, "\x1b[2J", [], {}, [[]], 1.5, "[9]"])
        for rank, dump in enumerate(dumps):
            (tmp_path / f"trace_{rank}").write_bytes(pickle.dumps(dump))
        try:
            explain.main([str(tmp_path)], None)
        except LaunchError as error:
            assert "trace_" in error.finding.message
        assert "\x1b" not in capsys.readouterr().out


def keys_of(holder):
    return list(holder) if isinstance(holder, dict) else range(len(holder))


def test_only_what_is_unfinished_is_kept(tmp_path, capsys):
    peaks = []
    for size in (4, 32):
        for rank in with_an_absent_rank(size):
            rank.entries[:0] = [dict(rank.entries[0]) for _ in range(1000)]
            (tmp_path / f"trace_{rank.rank}").write_bytes(pickle.dumps(rank.dump()))
        tracemalloc.start()
        explain.main([str(tmp_path)], None)
        peaks.append(tracemalloc.get_traced_memory()[1] - files.LARGEST)
        tracemalloc.stop()
    assert "for rank 31" in capsys.readouterr().out and peaks[1] < peaks[0] + 2**20
