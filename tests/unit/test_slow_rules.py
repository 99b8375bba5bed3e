import json
import random
from dataclasses import replace

import pytest

from ptlaunch.diagnosis.slow import evidence, lags, profiles, stack_samples, steps
from ptlaunch.diagnosis.slow.suspicions import JobWindow
from ptlaunch.host import cgroups
from ptlaunch.model import codec
from ptlaunch.model.finding import Finding
from ptlaunch.model.frames import Frame
from ptlaunch.model.job import JobView
from ptlaunch.model.pace import Profile, Profiles, RankWindow, StackSample
from ptlaunch.model.ranks import Group, Pace, RankView
from ptlaunch.model.readings import RawStackSample
from ptlaunch.model.training import Training
from ptlaunch.report import profile, tables
from ptlaunch.rollcall.member.common_time import CommonTime
from tests.lab import paces
from tests.lab.paces import EXTRA, LOAD, WORK, Job, stack

BEGINS, ENDS = 103, 303


def steady(step=0.2, seed=0, noise=0.03):
    chance = random.Random(seed)
    return lambda: [(WORK, step * max(0.2, chance.gauss(1, noise)))]


def with_trouble(work, frames, seconds, who=lambda rank, step: True):
    def plan(rank, step, time):
        return work() + ([(frames, seconds)] if BEGINS <= time < ENDS and who(rank, step) else [])

    return plan


def is_told_in_time(job, code):
    assert job.story == [code, f"end of {code}"]
    (found_at, _), (ended_at, _) = job.said
    return BEGINS < found_at <= BEGINS + 60 and ENDS < ended_at <= ENDS + 60


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("step", [0.05, 0.5, 2.0])
def test_a_rank_that_is_a_fifth_slower_is_told_once_within_a_minute_and_so_is_its_end(step, seed):
    job = Job(4, with_trouble(steady(step, seed), EXTRA, step / 5, lambda rank, _: rank == 2), seed).run(400)
    assert is_told_in_time(job, "straggler")
    finding = job.said[0][1].finding
    assert finding.rank == 2 and "train.py:5 in dawdle" in finding.evidence[0]


@pytest.mark.parametrize(("frames", "is_named"), [((WORK[0], *EXTRA), True), (WORK, False)], ids=["own-call", "same"])
def test_time_in_a_helper_that_all_run_names_the_call_that_only_the_straggler_makes(frames, is_named):
    job = Job(2, with_trouble(steady(), frames, 0.1, lambda rank, _: rank == 1)).run(200)
    spends, then, *_ = job.said[0][1].finding.evidence
    assert "train.py:2 in forward" in spends and then.startswith("it gets there from") == is_named
    assert ("train.py:5 in dawdle" in then) == is_named


def test_a_slow_node_of_a_large_job_is_one_finding():
    job = Job(128, with_trouble(steady(1.0), EXTRA, 0.4, lambda rank, _: 40 <= rank < 48)).run(300)
    assert job.story == ["straggler"]
    finding = job.said[0][1].finding
    assert 40 <= finding.rank < 48 and "about as late: ranks 4" in finding.evidence[-1]


def test_very_long_steps_get_a_longer_look():
    job = Job(2, lambda rank, step, time: [(WORK, 7.0), (EXTRA, 2.0 * rank)]).run(200)
    assert job.story == ["straggler"]


def test_slow_input_explains_the_slowdown_that_it_causes():
    assert is_told_in_time(Job(4, with_trouble(steady(), LOAD, 0.6)).run(400), "slow-input")


def test_slow_input_ends_though_loading_always_takes_a_sixth_of_the_time():
    plan = with_trouble(lambda: [(LOAD, 0.04), (WORK, 0.2)], LOAD, 1.0)
    assert Job(2, plan).run(370).story == ["slow-input", "end of slow-input"]


@pytest.mark.parametrize(("step", "extra"), [(0.02, 2.0), (0.2, 0.2), (2.0, 2.0)])
def test_a_slowdown(step, extra):
    assert is_told_in_time(Job(2, with_trouble(steady(step), EXTRA, extra)).run(400), "slowdown")


def test_a_slowdown_that_creeps():
    assert Job(2, lambda rank, step, time: [(WORK, 0.2 + time / 2000)]).run(1200).story == ["slowdown"]


TWINS = {
    "checkpoints": with_trouble(steady(), EXTRA, 4.0, lambda rank, step: rank == 0 and step % 20 == 0),
    "long-checkpoints": with_trouble(steady(), EXTRA, 45.0, lambda rank, step: rank == 0 and step % 100 == 0),
    "checkpoints-by-all": with_trouble(steady(), EXTRA, 8.0, lambda rank, step: step % 30 == 0),
    "saves-often": with_trouble(steady(), stack("save_state"), 0.3, lambda rank, step: rank == 0 and step % 3 == 0),
    "all-evaluate": with_trouble(steady(), stack("evaluate"), 1.0),
    "warm-up": lambda rank, step, time: [(WORK, 0.2), (EXTRA, (0.2 + 0.2 * rank) * (time < 30))],
    "buffer-fills": lambda rank, step, time: [(LOAD, 90.0 * (step == 0)), (WORK, 0.2)],
    "noise": with_trouble(steady(noise=0.4), EXTRA, 0.0),
    "a-little-late": with_trouble(steady(), EXTRA, 0.008, lambda rank, _: rank == 1),
    "steps-as-long-as-a-window": lambda *_: [(WORK, 8.0)],
}


@pytest.mark.parametrize("plan", TWINS.values(), ids=TWINS)
def test_healthy_twins(plan):
    assert Job(4, plan).run(600).story == []


@pytest.mark.parametrize("seed", range(4))
def test_long_steps_of_uneven_length_make_no_straggler(seed):
    assert Job(2, with_trouble(steady(0.8, seed, noise=0.3), EXTRA, 0.0), seed).run(600).story == []


@pytest.mark.parametrize("seed", range(4))
def test_a_checkpoint_that_the_profile_cuts_short_makes_no_straggler(seed):
    plan = with_trouble(steady(0.8, seed), EXTRA, 3.75, lambda rank, step: rank == 0 and step % 11 == 0)
    assert Job(2, plan, seed).run(300).story == []


def test_a_straggler_shows_through_uneven_steps():
    plan = with_trouble(steady(0.2, noise=0.3), EXTRA, 0.1, lambda rank, _: rank == 1)
    assert is_told_in_time(Job(2, plan).run(400), "straggler")


def test_the_slowest_stage_of_a_pipeline_is_no_straggler():
    plan = with_trouble(steady(), EXTRA, 0.06, lambda rank, _: rank == 1)
    assert [Job(2, plan, transfers=sends).run(200).story for sends in (True, False)] == [[], ["straggler"]]


def test_what_overlaps_a_busy_gpu_costs_nothing():
    plan = with_trouble(steady(), LOAD, 0.1)
    assert [Job(2, plan, nccl=True, gpu_percent=busy).run(200).story for busy in (100, 60)] == [[], ["slow-input"]]


@pytest.mark.parametrize(("extra", "story"), [(0.04, []), (0.2, ["straggler"])])
def test_a_rank_that_waits_for_a_core_is_told_of_only_if_that_costs_much(extra, story):
    plan = with_trouble(steady(), EXTRA, extra, lambda rank, _: rank == 1)
    assert Job(2, plan, starved={1: extra / (0.2 + extra)}).run(200).story == story


def test_a_suspicion_that_is_never_confirmed_is_seldom_looked_into():
    job = Job(2, lambda rank, step, time: [(WORK, 0.5), (stack("save"), 0.2 * rank)]).run(3600)
    assert job.story == [] and 5 <= job.profiles_taken <= 12


def test_the_rules_memory_stays_flat():
    """`make bench-slow ARGS=month` has all of a month's windows."""
    early, late = paces.memory_after([1000, 4000])
    assert late < 1.25 * early


def test_a_rank_that_is_late_only_because_it_waits_is_not_the_last():
    """Rank 1 holds up rank 0 in their own group, and so both are late in their other groups."""
    means = {0: {"tensor-a": 5.2, "data-a": 1.0}, 1: {"tensor-a": 5.0, "data-b": 1.0}}
    means |= {2: {"tensor-b": 5.2, "data-a": 1.3}, 3: {"tensor-b": 5.2, "data-b": 1.2}}
    ranks = {
        rank: RankWindow(rank, 1, 0, 0, groups=tuple(own), mean_counts=tuple(own.values()), operations=(9, 9))
        for rank, own in means.items()
    }
    assert {rank: lag.is_last for rank, lag in lags.find(JobWindow(ranks)).items()} == {0: False, 1: True}


def test_buckets_and_layers_are_not_steps():
    forward = (Frame("/lib/torch/nn/modules/module.py", 1, "_call_impl"), *WORK)
    backward = (Frame("/lib/torch/autograd/__init__.py", 1, "backward"), *WORK)
    one_step = [forward] * 20 + [backward] * 40
    seen = [StackSample(index / 10, (index,), frames) for index, frames in enumerate(one_step * 5)]
    assert steps.divide(seen).count == 4 and steps.divide(seen).ordinary_rate == pytest.approx(10)


@pytest.mark.parametrize(
    ("frame", "is_aside"),
    [
        (Frame("/site-packages/torch/serialization.py", 1, "save"), True),
        (Frame("/site-packages/transformers/trainer.py", 1, "evaluation_loop"), True),
        (Frame("/job/train.py", 1, "checkpoint"), True),
        (Frame("/site-packages/torch/utils/checkpoint.py", 1, "checkpoint"), False),
        (Frame("/job/train.py", 1, "train_and_evaluate"), False),
        (Frame("/job/train.py", 1, "retrieval"), False),
    ],
)
def test_what_counts_as_saving_or_evaluating(frame, is_aside):
    assert stack_samples.is_aside((frame,)) == is_aside


@pytest.mark.parametrize(
    ("frames", "callee", "nccl", "asleep", "activity"),
    [
        (["9 _engine_run_backward in /lib/torch/autograd/graph.py"], None, False, True, "waiting"),
        (["9 _engine_run_backward in /lib/torch/autograd/graph.py"], None, False, False, "working"),
        (["9 _engine_run_backward in /lib/torch/autograd/graph.py"], None, True, True, "working"),
        (["9 <module> in /a job in here/train.py"], "item", True, False, "waiting"),
        (["9 <module> in /job/train.py"], "item", False, False, "working"),
        (["9 __next__ in /lib/torch/utils/data/dataloader.py"], None, True, False, "loading"),
        (["9 <module> in /lib/torch/utils/data/x.py", "1 <module> in /lib/torch/__init__.py"], None, 0, 0, "working"),
    ],
)
def test_activities(frames, callee, nccl, asleep, activity):
    seen = stack_samples.read(RawStackSample((1,), tuple(frames), callee), [Group("0", 1, nccl=nccl)], asleep, 0)
    assert seen.activity == activity and frames[0].endswith(f"{seen.stack[0].function} in {seen.stack[0].file}")


def test_nodes_agree_on_a_moment_whatever_their_clocks_say():
    lead, member = CommonTime(10), CommonTime(10)
    lead.measured(50, 50, 50)
    for sent, there, back in [(50, 0.3, 0.001), (60, 0.001, 0.001), (70, 0.001, 0.2)]:
        member.measured(sent + 9000, sent + there, sent + 9000 + there + back)
    assert member.moment_of(777) - 9000 == pytest.approx(lead.moment_of(777), abs=0.002)
    member.measured(9080, 60.005, 9080.01)  # the lead was frozen for 20 s
    assert member.moment_of(777) - 9020 == pytest.approx(lead.moment_of(777), abs=member.error)


def test_a_profile_of_endless_variety_keeps_its_size_and_every_sample():
    deep = [tuple(Frame(f"/job/{'é' * 200}{n}.py", depth, "f") for depth in range(60)) for n in range(3000)]
    packer = profiles.Packer(100_000)
    packed = packer.fill(Profile(0, 0, "host"), [StackSample(0, (), frames) for frames in deep], [])
    assert profiles.samples(packed) == 3000 and len(codec.dumps(Profiles(1, packer.frames, (packed,)))) < 110_000


def profiled(stacks_by_rank):
    parts = []
    for rank, stacks in enumerate(stacks_by_rank):
        packer = profiles.Packer(100_000)
        packed = packer.fill(Profile(rank, rank, "host"), [StackSample(0, (), frames) for frames in stacks], [])
        parts.append(Profiles(1, packer.frames, (packed,)))
    return profiles.join(parts, 1, ["quiet-host"])


def test_a_profile_of_many_ranks_names_only_the_one_that_differs():
    chance = random.Random(0)
    ranks = [chance.choices([WORK, LOAD], [9, 1], k=500) for _ in range(512)]
    ranks[77] = [EXTRA] * 100 + ranks[77][:400]
    shown = profile.text(profiled(ranks))
    differences = shown[shown.index("how the ranks differ:") + 2 : -1]
    assert len(shown) < 15 and all(row.startswith("rank 77 ") for row in differences) and "dawdle" in differences[0]
    assert shown[-1] == "no answer from quiet-host"


def test_speedscope_has_the_outermost_frame_first():
    saved = json.loads(profile.speedscope(profiled([[WORK], [LOAD, LOAD, EXTRA]])))
    second, frames = saved["profiles"][1], saved["shared"]["frames"]
    assert [frames[index]["line"] for index in second["samples"][0]] == [1, 4]
    assert second["weights"] == pytest.approx([2 / 3, 1 / 3])


def test_status_of_512_ranks_shows_the_odd_ones():
    ranks = [RankView(n, n // 8, "host", 1, 512, "running", pace=Pace(5.0, 0.3 + n % 5 / 100)) for n in range(512)]
    ranks[300] = replace(ranks[300], pace=Pace(5.0, 0.0, 0.4))
    lines = tables.status(JobView("running", 0, ranks=tuple(ranks), findings=(Finding("straggler", "", "", rank=9),)))
    assert [line.split()[0] for line in lines if line[:1].isdigit()] == ["9", "300", "0"]
    assert "and 509 more ranks, which --json has" in lines


@pytest.mark.parametrize(("line", "folder"), [("0::/pod", "pod"), ("3:cpu,cpuacct:/pod", "cpu,cpuacct/pod")])
def test_cpu_throttling_in_both_versions_of_cgroups(tmp_path, line, folder):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(line)
    (stat := tmp_path / "sys/fs/cgroup" / folder / "cpu.stat").parent.mkdir(parents=True)
    stat.write_text("usage_usec 1\nnr_periods 100\nnr_throttled 90\n")
    before = cgroups.cpu_throttling(tmp_path)
    stat.write_text("usage_usec 2\nnr_periods 200\nnr_throttled 115\n")
    assert cgroups.cpu_throttling(tmp_path).share_since(before) == 0.25


def uneven_steps_of_two_seconds(seed, slower):
    chance = random.Random(seed)
    return lambda rank, *_: [(WORK, chance.uniform(1.4, 2.6)), (EXTRA, 2 * slower * (rank == 1))]


@pytest.mark.parametrize("size", [2, 4])
def test_steps_that_vary_by_a_third_make_no_straggler_in_thirty_runs(size):
    assert not any(Job(size, uneven_steps_of_two_seconds(seed, 0), seed).run(600).story for seed in range(30))


@pytest.mark.parametrize("seed", range(4))
def test_a_rank_that_is_a_fifth_slower_still_shows_through_them(seed):
    job = Job(4, uneven_steps_of_two_seconds(seed, 0.2), seed).run(600)
    assert job.story == ["straggler"] and job.said[0][1].finding.rank == 1


def test_a_slowness_is_given_in_steps():
    slow = Finding("straggler", "", "", cost=0.25)
    (line,) = evidence.with_steps(slow, Training(40, 800, step_seconds=2.0)).evidence
    assert line == "at step 840, steps take 2.00 s, of which this costs 0.50 s"
