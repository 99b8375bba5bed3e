"""What counts as moving and as working, and what the recorder's entries mean."""

import json
from dataclasses import replace

import pytest

from ptlaunch.diagnosis import dumps
from ptlaunch.diagnosis.stall import work
from ptlaunch.diagnosis.stall.progress import Progress
from ptlaunch.model.frames import Frame
from ptlaunch.model.host import TorchBuild
from ptlaunch.model.ranks import Group, Operation
from ptlaunch.model.readings import Look, Reading
from ptlaunch.model.settings import Settings
from ptlaunch.model.usage import ThreadUsage, Usage
from ptlaunch.plan import recorder as recorder_setting
from ptlaunch.probe.entries import unfinished
from tests.lab.processes import ROOT

STACK = (Frame("train.py", 9, "main"),)
WAITING = Look(
    STACK, groups=(Group("0", 5, nccl=True, timeout=20),), unfinished=(Operation("0", "all_reduce", 5, True),)
)


def test_a_rank_that_moves_is_not_looked_at_and_one_that_computes_only_now_and_then():
    progress = Progress(0)
    progress.take(Reading((4,), main_cpu=0.0), 0)
    assert progress.wants_a_look(0)
    progress.take(Reading((4,), main_cpu=0.0, look=WAITING), 0)
    progress.take(Reading((1,), main_cpu=0.0), 1)
    assert not progress.wants_a_look(1)
    progress.take(Reading((1,), main_cpu=1.0), 2)
    assert not progress.wants_a_look(2) and progress.wants_a_look(10)
    progress.take(Reading((1,), main_cpu=1.0), 3)
    assert progress.wants_a_look(3) and progress.moved_at == 1


def test_transfers_show_only_in_the_recorder_and_its_first_reading_is_no_move():
    progress = Progress(0)
    for now, digest, moved_at in ((1, None, 1), (2, 70, 1), (3, 71, 3), (4, 71, 3)):
        progress.take(Reading((1,), digest), now)
        assert progress.moved_at == moved_at


def test_what_a_close_look_found_holds_until_the_rank_moves():
    progress = Progress(0)
    progress.take(Reading((5,), look=replace(WAITING, callee="item")), 1)
    progress.take(Reading((5,), look=replace(WAITING, unfinished=None)), 2)
    assert (progress.sample.phase, progress.sample.doing) == ("collective", "gpu-wait")
    progress.take(Reading((6,)), 3)
    assert (progress.sample.phase, progress.sample.unfinished, progress.sample.groups[0].started) == ("running", (), 6)


def test_a_loop_of_short_waits_is_not_one_long_wait():
    progress = Progress(0)
    for now, has_run, same_place in ((1, True, 0), (2, False, 1), (3, False, 2), (4, True, 0)):
        progress.take(Reading((5,), look=replace(WAITING, has_run=has_run)), now)
        assert progress.stillness.same_place == same_place


def test_a_wait_for_the_gpu_is_work_once_it_ends_and_a_loop_of_sleeps_is_not():
    progress = Progress(0)
    looks = (("item", True, 0), ("item", False, 0), ("item", True, 3), ("sleep", True, 4), ("sleep", True, 4))
    for now, (callee, has_run, worked_at) in enumerate(looks, start=1):
        progress.take(Reading((5,), look=replace(WAITING, unfinished=(), callee=callee, has_run=has_run)), now)
        assert progress.gpu_worked_at == worked_at


def test_a_long_wait_is_remembered_through_an_abort_and_forgotten_in_training():
    progress = Progress(0)
    progress.take(Reading((5,), look=WAITING), 0)
    for now, long_waits, timed_out in ((9, 0, False), (10, 1, False), (19, 1, True)):
        progress.tick(now)
        assert (progress.long_waits, progress.timed_out) == (long_waits, timed_out)
    progress.take(Reading((6,)), 21)
    progress.tick(40)
    assert progress.long_waits == 1 and progress.timed_out
    for step in range(200):
        progress.take(Reading((7 + step,)), 41 + step)
        assert (progress.timed_out, progress.stillness.waited_long) == (step < 2, step < 119)


def used(cpu=0.0, wakeups=0, file_bytes=0, socket_bytes=0, **thread):
    """Over ten seconds, by one thread."""
    return Usage(10, cpu, {1: ThreadUsage(cpu, wakeups, **thread)}, file_bytes, {7: socket_bytes})


BEFORE = replace(used(), time=0)


@pytest.mark.parametrize(
    ("after", "is_work"),
    [
        (used(cpu=0.02, wakeups=100), False),
        (used(cpu=0.5, wakeups=10_000), False),
        (used(file_bytes=300), False),
        (used(cpu=0.2, wakeups=20), True),
        (used(cpu=0.015, wakeups=10, role="main"), True),
        (used(cpu=0.015, wakeups=10), False),
        (used(cpu=0.5, wakeups=10, role="probe"), False),
        (used(cpu=0.001, wakeups=10, is_receiving=True), True),
        (used(cpu=5, wakeups=100_000), True),
        (replace(used(), cpu=0.5), True),
        (used(file_bytes=10_000), True),
        (used(socket_bytes=10_000), True),
        (used(file_bytes=-1), True),
    ],
    ids=[
        "watchdog",
        "polling",
        "log-line",
        "bursts",
        "light-steps",
        "heartbeat",
        "probe",
        "unix-socket",
        "ping-pong",
        "ended-child",
        "file",
        "socket",
        "child-left",
    ],
)
def test_work_and_idle_polling(after, is_work):
    assert work.worked(BEFORE, after) == is_work


def test_one_byte_is_work_where_training_could_go_unseen():
    assert work.worked(BEFORE, used(file_bytes=1), any_byte_counts=True)
    assert not work.worked(BEFORE, used(), any_byte_counts=True)


def test_time_in_which_the_node_was_frozen_is_not_rest():
    rest = work.Rest()
    for time, idle in ((0, 0), (10, 10), (500, 0), (510, 10)):
        rest.take(replace(BEFORE, time=time), False, longest_gap=15)
        assert rest.idle == idle


def test_a_driver_that_stops_answering_does_not_make_its_gpu_idle():
    rest = work.Rest()
    for time, busy, gpu_idle in ((0, None, None), (10, True, 0), (20, False, 10), (30, None, 0)):
        rest.take(replace(BEFORE, time=time), False, longest_gap=15)
        rest.take_gpu(busy)
        assert rest.gpu_idle == gpu_idle


@pytest.mark.parametrize(("alarms", "wakes_soon"), [((20, 20), True), ((600, 600), False), ((5, 15), False)])
def test_only_one_sleep_that_is_about_to_end_is_waited_out(alarms, wakes_soon):
    rest = work.Rest()
    for time, alarm in zip((0, 10), alarms, strict=True):
        rest.take(replace(used(alarm=alarm), time=time), False, longest_gap=15)
    assert rest.wakes_soon == wakes_soon


@pytest.mark.parametrize(
    ("alarm_by_time", "wakes_soon"),
    [
        ({0: 9, 8: 9, 9.001: None}, True),
        ({0: 9, 8: 9, 9.001: None, 12: None}, False),
        ({0: 9, 5: None}, False),
        ({0: None, 1: 9, 8: 9}, True),
        ({0: None, 1: None, 8: 9}, False),
        ({0: None, 5: 5.5, 10: 10.5}, False),
    ],
    ids=["just-woken", "woken-to-no-work", "cut-short", "about-to-sleep", "begun-later", "polling"],
)
def test_a_reading_may_fall_at_either_end_of_a_sleep(alarm_by_time, wakes_soon):
    rest = work.Rest()
    for time, alarm in alarm_by_time.items():
        rest.take(replace(used(alarm=alarm), time=time), False, longest_gap=15)
    assert rest.wakes_soon == wakes_soon


@pytest.mark.parametrize(
    ("probe", "others", "is_held"),
    [
        (ThreadUsage(0, 90), [ThreadUsage(0.5, 0)], True),
        (ThreadUsage(0, 90), [ThreadUsage(0, 0), ThreadUsage(0.5, 0)], True),
        (ThreadUsage(0, 90), [ThreadUsage(0.01, 90)] * 50, False),
        (ThreadUsage(0, 1), [ThreadUsage(0.5, 0)], False),
    ],
    ids=["computes-in-c", "sleeps-beside-a-native-thread", "many-take-turns", "long-switch-interval"],
)
def test_the_stack_signal_is_sent_only_if_no_frame_can_change(probe, others, is_held):
    assert work.gil_is_held({}, dict(enumerate([probe, *others])), 0, 0.5) == is_held


def test_the_unfinished_operations_of_a_recorded_dump():
    """A batch of transfers has ended, though its entries do not say so. Another has not, nor has what follows it."""
    entries = map(json.loads, (ROOT / "tests/fixtures/recorder.jsonl").read_text().splitlines())
    found = [(o["group"], o["name"], o["sends_to"], o["receives_from"]) for o in unfinished(list(entries), {})]
    assert found == [
        ("0", "batch_isend_irecv", [1], [2]),
        ("1", "send", [1], []),
        ("1", "recv", [], [1]),
        ("0", "all_gather_into_tensor", [], []),
        ("1", "broadcast", [], []),
    ]


@pytest.mark.parametrize(
    ("version", "environ", "settings", "variable"),
    [
        ("2.4.1+cu121", {}, {}, "TORCH_NCCL_TRACE_BUFFER_SIZE"),
        ("2.8.0a0+5228986c39.nv25.06", {}, {}, "TORCH_FR_BUFFER_SIZE"),
        ("2.10.0", {}, {}, "TORCH_FR_BUFFER_SIZE"),
        ("2.13.0+cpu", {}, {}, None),
        ("2.8.0", {"TORCH_NCCL_TRACE_BUFFER_SIZE": "0"}, {}, None),
        ("2.8.0", {"TORCH_FR_BUFFER_SIZE": "50"}, {}, None),
        ("2.8.0", {}, {"no_probe": True}, None),
    ],
)
def test_the_recorder_is_turned_on_where_torch_leaves_it_off(version, environ, settings, variable):
    torch = TorchBuild(version, "cuda", frozenset())
    assert recorder_setting.variable_to_set(Settings(**settings), torch, environ) == variable


def test_a_crash_of_the_crash_handler_hides_neither_the_signal_nor_the_stack():
    abort = 'Fatal Python error: Aborted\n\nThread 0x1 (most recent call first):\n  File "a.py", line 3 in f\n'
    crash = dumps.crash(abort + "Fatal Python error: Segmentation fault\n\n")
    assert crash == dumps.crash(abort) and crash.in_native_thread and crash.stack[0].line == 3
    assert [crash.true_status(status) for status in (-11, 139, -9, 1)] == [-6, 134, -9, 1]
    assert dumps.crash(abort + abort.replace("Aborted", "Segmentation fault")).true_status(-11) == -11
