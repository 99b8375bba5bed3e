"""The real lead against real members, through seeded messages, signals, losses and pauses."""

import random
import signal
from dataclasses import replace

import pytest

from ptlaunch.model import events
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.job import Failure
from ptlaunch.rollcall import messages as m
from ptlaunch.rollcall.member.member import VERDICT_WAIT, Member
from ptlaunch.rollcall.member.states import State
from tests.lab.simulation import CLOSED, STEP, Job, failure

SHAPES = [(1, 1), (2, 2), (3, 3), (1, 3), (2, 4)]
LIMITS = {"node_timeout": 8, "join_timeout": 40, "shutdown_timeout": 6, "rejoin_delay": 0}


def formed(low=3, high=3, seed=0, **settings):
    return Job(random.Random(seed), low, high, **LIMITS | settings).form()


def codes(job):
    return [node.outcome.exit_code for node in job.nodes if node.outcome]


def fail(node, code=1):
    node.workers.failures = (failure(node.workers.assignment.node_rank, "cause", code),)


def reset(node):
    if node.connection:
        node.connection.up.clear()
        node.connection.up.append(CLOSED)
        node.connection.down.clear()
        node.connection.down.append(CLOSED)


def ask(node, **what):
    node.later.append(lambda: node.send(m.Ask(len(node.views), **{"stacks": False} | what)))


def disturb(job):
    """Something that a healthy job must survive."""
    dice, node = job.dice, job.dice.choice(job.nodes)
    match dice.choice(["pause", "freeze all", "cut", "reset", "storm"]):
        case "pause":
            node.paused_until = job.time + dice.choice([1, 5, 30, 100])
        case "freeze all":
            until = job.time + dice.choice([5, 30, 100])
            for each in job.nodes:
                each.frozen_until = until + dice.random()
        case "cut":
            node.cut_until = job.time + dice.uniform(0.5, 3)
        case "reset":
            reset(node)
        case "storm":
            for each in job.nodes * 10:
                ask(each, stacks=dice.random() < 0.3)
    job.run_until(lambda: all(node.is_awake and node.is_reachable for node in job.living))


def harm(job):
    dice, node = job.dice, job.dice.choice(job.living)
    rank = int(node.name.removeprefix("host"))
    if job.has_health_checks and dice.random() < 0.3:
        node.break_gpu()
    match dice.choice(["fail", "fail", "signal", "crash", "crash", "split", "freeze", "reset", "newcomer"]):
        case "fail" if node.workers and node.workers.state == "running":
            fail(node, dice.choice([1, 1, 1, 143, 127]))
        case "signal":
            node.signal(dice.choice([signal.SIGTERM, signal.SIGINT]))
        case "crash":
            node.exit()
            job.run(dice.choice([0, 1, 5]))
            if dice.random() < 0.2 and job.living:
                dice.choice(job.living).signal()
            if dice.random() < 0.8:
                job.add(rank, leads=bool(node.lead))
        case "split":
            node.cut_until = job.time + dice.choice([5, 12, 30])
        case "freeze":
            node.frozen_until = job.time + dice.choice([5, 12, 30])
        case "reset":
            reset(node)
        case "newcomer" if job.shape[0] < job.shape[1]:
            job.add(len(job.nodes))


def run_through_harm(seed):
    dice = random.Random(seed)
    ways = {"no_network_check": seed % 7 == 0, "has_health_checks": seed % 2 == 1, "survive_eviction": seed % 5 == 4}
    job = Job(dice, *dice.choice(SHAPES), **LIMITS, max_restarts=dice.choice([0, 1, 50]), **ways)
    for rank in range(1, job.shape[1]):
        job.add(rank)
    for _ in range(dice.randint(1, 8)):
        job.run(dice.choice([0, 0.25, 0.5, 1, 2, 4, 4, 10]))
        for node in job.living:
            node.save_time = dice.choice([0, 1, 4, 100])
            node.clearing_time = dice.choice([0, 0, 3])
        if job.living:
            harm(job)
    job.run(dice.choice([0, 5]))
    job.finish()
    return job


@pytest.mark.parametrize("seed", range(60))
def test_a_healthy_job_is_never_harmed(seed):
    limits = {"hang_timeout": 10, "stall_report": 6, "join_timeout": 200}
    job = formed(*SHAPES[seed % len(SHAPES)], seed, has_health_checks=seed % 2 == 1, **limits)
    for _ in range(4):
        disturb(job)
        job.run(4)
    job.may_finish = True
    job.run(job.dice.choice([0, 0.25, 0.5]))
    disturb(job)
    job.finish()
    assert codes(job) == [0] * len(job.nodes)
    for node in job.nodes:
        assert len(node.assignments) == 1 and not node.stops
        assert [record.ended for record in node.member.job_history.attempts] == ["succeeded"]
        assert not [event for event in node.events if isinstance(event, events.Found | events.LeftBehind)]


@pytest.mark.parametrize("seed", range(300))
def test_any_job_comes_to_a_sound_end(seed):
    job = run_through_harm(seed)
    leads = [node.lead.membership for node in job.nodes if node.lead]
    has_succeeded = any(lead.verdict and lead.verdict.exit_code == 0 for lead in leads)
    for node in (node for node in job.nodes if node.outcome):
        history = node.member.job_history.attempts
        assert bool(node.outcome.cause) == bool(node.outcome.exit_code)
        assert node.outcome.exit_code or has_succeeded
        assert [record.attempt for record in history] == sorted({record.attempt for record in history})
        assert node.member.job_history.restarts <= job.settings.max_restarts * len(leads)
        for assignment in node.assignments:
            assert job.shape[0] <= assignment.nnodes <= job.shape[1] and (assignment.node_rank == 0) == bool(node.lead)
            assert node.identity.node_rank in (None, assignment.node_rank)
        if node.signalled_at is not None and node.signalled_at < node.finished_at:
            assert node.outcome.exit_code != 0
            assert node.finished_at - node.signalled_at <= job.settings.shutdown_timeout + VERDICT_WAIT + 2 * STEP


def test_the_seeds_reach_every_state(monkeypatch):
    reached, tick = set(), Member.tick
    monkeypatch.setattr(Member, "tick", lambda self, now: reached.add(self.state) or tick(self, now))
    assert any(run_through_harm(seed) and reached == set(State) for seed in range(300)), set(State) - reached


def test_a_node_whose_attempt_ended_while_it_was_away_joins_again():
    job = formed(1, 2)
    node = job.nodes[1]
    node.frozen_until = job.time + 30
    job.run(29)
    reset(node)
    job.run(10)
    assert events.LeftBehind() in node.events and [assignment.attempt for assignment in node.assignments] == [0, 2]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_signal_between_attempts_is_relayed(victim):
    job = formed(max_restarts=3)
    job.nodes[2].exit()
    job.run_until(lambda: all(node.member.state is State.JOINING for node in job.living))
    job.nodes[victim].signal()
    job.run(3)
    assert codes(job) == [143, 143] and {node.outcome.cause.node_rank for node in job.nodes[:2]} == {victim}


@pytest.mark.parametrize("victims", [[1], [0], [0, 2]], ids=str)
@pytest.mark.parametrize("dies_while_saving", [False, True])
def test_an_eviction_lets_all_save_and_costs_no_restart(victims, dies_while_saving):
    job = formed(survive_eviction=True)
    for node in job.nodes:
        node.save_time = 4
    workers = job.nodes[3 - len(victims)].workers
    for rank in victims:
        job.nodes[rank].signal()
    job.run(3)
    assert workers.signals == [signal.SIGTERM] and workers.state == "running"
    for rank in victims * dies_while_saving:
        job.nodes[rank].exit()
    job.run(15)
    assert codes(job) == [143] * len(victims) * (not dies_while_saving)
    new = [job.add(rank, leads=rank == 0) for rank in victims]
    job.finish()
    for node in (*new, job.nodes[3 - len(victims)]):
        assert [record.ended for record in node.member.job_history.attempts] == ["node-left", "succeeded"]
        assert node.outcome.exit_code == node.member.job_history.restarts == 0


def test_a_second_eviction_while_the_job_waits_for_the_first():
    job = formed(survive_eviction=True)
    for rank in (1, 2):
        job.nodes[rank].signal()
        job.run(5)
    job.add(1), job.add(2)
    job.finish()
    assert codes(job) == [0, 143, 143, 0, 0]


@pytest.mark.parametrize(
    ("size", "signals", "expected"),
    [
        (3, {1: 2}, [130] * 3),
        (3, dict.fromkeys(range(3), 15), [143] * 3),
        (1, {0: 15}, [143]),
        (3, {1: 15}, [200, 143, 200]),
    ],
    ids=["ctrl-c", "the-job-is-deleted", "one-node", "no-replacement-comes"],
)
def test_what_ends_a_job_that_survives_evictions(size, signals, expected):
    job = formed(size, size, survive_eviction=True)
    for rank, number in signals.items():
        job.nodes[rank].signal(number)
    job.run(50 if 200 in expected else 3)
    assert codes(job) == expected


def test_a_newcomer_stops_a_running_job_only_once_it_has_imported():
    job = Job(random.Random(0), 1, 2, **LIMITS)
    job.run_until(lambda: job.host.workers)
    newcomer = job.add(1)
    newcomer.member.importing(True, newcomer.now)
    job.run(60)
    assert not job.host.stops
    newcomer.member.importing(False, newcomer.now)
    job.run(5)
    assert [assignment.nnodes for assignment in job.host.assignments] == [1, 2]


def test_a_signal_before_the_first_attempt_leaves_room_for_a_replacement():
    job = Job(random.Random(0), 3, 3, **LIMITS)
    first = job.add(1)
    job.run(2)
    first.signal()
    job.run(2)
    job.add(1), job.add(2)
    job.finish()
    assert codes(job) == [0, 143, 0, 0]


@pytest.mark.parametrize("restarts", [0, 1], ids=["giving-up", "cut-off"])
def test_a_signal_while_the_lead_is_lost_lets_the_workers_end_and_then_exits(restarts):
    job = formed(2, 2, max_restarts=restarts)
    node = job.nodes[1]
    node.save_time = 3
    job.host.exit()
    job.run_until(lambda: node.member.state is (State.CUT_OFF if restarts else State.GIVING_UP))
    workers = node.workers
    node.signal()
    job.run(1)
    assert node.member.state is State.GIVING_UP and workers.state == "running"
    job.run(3)
    assert workers.signals == [signal.SIGTERM] and workers.state == "stopped" and codes(job) == [143]


def test_workers_that_are_saving_keep_their_time_when_the_lead_is_lost():
    job = formed(2, 2, shutdown_timeout=30, max_restarts=1)
    node = job.nodes[1]
    node.save_time = 20
    node.signal()
    job.run(1)
    job.host.exit()
    job.run(15)
    assert node.member.state is State.GIVING_UP and node.workers.state == "running"
    job.run(5)
    assert codes(job) == [143]


@pytest.mark.parametrize(("code", "goes_on"), [(1, True), (143, True), (127, False)])
@pytest.mark.parametrize("loses_lead", [False, True])
def test_lead_and_member_agree_on_whether_a_failure_is_retried(code, goes_on, loses_lead):
    job = formed(2, 2, max_restarts=1)
    node = job.nodes[1]
    node.save_time = 3
    fail(node, code)
    job.run_until(lambda: node.member.state is State.STOPPING)
    if loses_lead:
        job.host.exit()
        job.add(0, leads=True)
    job.finish()
    assert node.outcome.exit_code == (0 if goes_on else code)
    assert (node.member.job_history.attempts[0].ended, node.member.job_history.restarts) == ("failed", int(goes_on))


@pytest.mark.parametrize(("cut", "code"), [(6, 0), (25, 0), (60, 202)])
def test_the_lead_waits_for_a_finished_node_to_hear_the_verdict_until_it_is_lost(cut, code):
    job = formed(2, 2, node_timeout=30, join_timeout=100)
    job.nodes[1].workers.state = "done"
    job.host.workers.collective_at = None
    job.run(STEP * 2)
    job.nodes[1].cut_until = job.time + cut
    job.host.workers.state = "done"
    job.finish()
    assert codes(job) == [0, code]


def test_a_spare_outlasts_the_join_time_out_but_not_a_lost_lead():
    job = formed(1, 2)
    spare = job.add(2)
    job.run(3 * job.settings.join_timeout)
    assert spare.member.state is State.SPARE
    job.host.exit()
    job.finish()
    assert spare.outcome.exit_code == 200


def test_an_elastic_job_goes_on_without_a_node_whose_worker_cannot_be_killed():
    job = formed(1, 3, max_restarts=1)
    node, finding = job.nodes[2], Finding("unkillable-process", "rank 2 has not ended", "", severity="warning")
    node.clearing_time, node.workers.unkillable = 100, finding
    fail(job.nodes[1])
    job.run(60)
    assert [assignment.nnodes for assignment in job.host.assignments] == [3, 2] and events.Found(
        finding
    ) in job.host.events
    job.run(60)
    assert [assignment.nnodes for assignment in job.host.assignments] == [3, 2, 3]


def test_a_fixed_job_names_the_worker_that_cannot_be_killed_when_it_gives_up():
    job = formed(max_restarts=1)
    node = job.nodes[2]
    node.clearing_time, node.workers.unkillable = 1000, Finding("unkillable-process", "rank 2 has not ended", "")
    fail(job.nodes[1])
    job.finish()
    assert {(node.outcome.exit_code, node.outcome.cause.code) for node in job.nodes} == {(200, "unkillable-process")}


def test_the_lead_leaves_at_once_when_all_have_heard():
    job = formed()
    job.may_finish = True
    job.run(2)
    assert not job.living


def test_a_storm_of_status_requests_shares_one_survey_and_all_are_answered():
    job = formed(100, 100)
    for node in job.nodes:
        ask(node)
    job.run(1.5)
    assert {(len(node.surveys), len(node.views)) for node in job.nodes} == {(1, 1)}
    job.run(2)
    for node in job.nodes:
        ask(node, only_state=True)
    job.run(1.5)
    assert {(len(node.surveys), len(node.views)) for node in job.nodes} == {(1, 2)}
    ask(job.nodes[7])
    job.run(1.5)
    assert len(job.nodes[0].surveys) == 2


def test_unlike_time_outs_are_warned_of_once_and_cost_no_node():
    job = Job(random.Random(0), 3, 3, node_timeout=2)
    for rank in (1, 2):
        job.add(rank, settings=replace(job.settings, node_timeout=60))
    job.run(3)
    for node in job.nodes:
        node.workers.collective_at = None
    job.train = lambda: None  # no collective vouches for them
    job.run(30)
    (warning,) = job.host.lead.membership.warnings
    assert warning.evidence[0].startswith("--node-timeout is 60 s on host") and "2 s on the lead" in warning.evidence[0]
    assert all(node.member.state is State.RUNNING for node in job.nodes)
    assert [sum(isinstance(event, events.Found) for event in node.events) for node in job.nodes] == [1, 1, 1]


@pytest.mark.parametrize("is_signalled", [True, False])
def test_the_verdict_of_a_new_lead_waits_for_workers_that_are_still_saving(is_signalled):
    job = formed(2, 2, shutdown_timeout=30, max_restarts=1)
    node = job.nodes[1]
    node.save_time = 4
    workers = node.workers
    job.host.exit()
    job.run_until(lambda: node.member.state is State.CUT_OFF)
    new_lead = job.add(0, leads=True)
    job.run(1)
    (node if is_signalled else new_lead).signal()
    job.run(1.5)
    assert new_lead.outcome and not node.outcome and workers.state == "running"
    job.run(3)
    assert workers.signals == [signal.SIGTERM] and codes(job) == [143, 143]
    assert node.outcome.cause == new_lead.outcome.cause


def test_a_node_that_is_lost_while_saving_is_in_the_verdict():
    job = formed(2, 2, shutdown_timeout=30)
    job.nodes[1].save_time = 20
    job.host.signal()
    job.run(2)
    job.nodes[1].exit()
    job.finish()
    assert job.host.outcome.exit_code == 143
    assert job.host.outcome.cause.evidence[0].startswith("while stopping, node 1 (host1) was lost")


def test_a_spare_takes_a_faulty_nodes_place_unless_it_is_faulty_too():
    job = formed(2, 3, has_health_checks=True)
    sick, sound = job.add(3), job.add(4)
    job.run(3)
    for node in (sick, job.nodes[1]):
        node.break_gpu()
    fail(job.nodes[2])
    job.run_until(lambda: sound.assignments)
    assert codes(job) == [201, 201] and not sick.assignments and sound.assignments[0].nnodes == 3
    assert job.host.member.job_history.restarts == 0


@pytest.mark.parametrize(("restarts", "ended"), [(0, 3), (1, 1)])
def test_a_fixed_job_waits_for_a_replacement_only_with_idle_timearts_left(restarts, ended):
    job = formed(has_health_checks=True, max_restarts=restarts)
    job.nodes[1].break_gpu()
    fail(job.nodes[0])
    job.run(10)
    assert codes(job) == [201] * ended
    assert {node.outcome.cause.message for node in job.nodes if node.outcome} == {"host1 is faulty"}


def test_a_node_is_checked_again_if_the_job_is_slow_to_form_again():
    job = formed(has_health_checks=True, max_restarts=2)
    fail(job.nodes[0])
    job.run_until(lambda: all(len(node.assignments) == 2 for node in job.nodes))
    assert [order.after_a_failure for order in job.nodes[1].checked] == [False, True]
    job.nodes[2].clearing_time = 20
    fail(job.nodes[0])
    job.run_until(lambda: len(job.nodes[1].assignments) == 3)
    assert [order.after_a_failure for order in job.nodes[1].checked] == [False, True, True, False]


def test_a_slow_health_check_may_outlast_the_join_timeout():
    job = Job(random.Random(0), 2, 2, has_health_checks=True, **LIMITS)
    slow = job.add(1)
    send, answers = slow.send, []
    slow.send = lambda message: answers.append(message) if isinstance(message, m.HealthChecked) else send(message)
    job.run(3 * LIMITS["join_timeout"])
    assert not codes(job) and not slow.assignments
    send(answers[0])
    job.finish()
    assert codes(job) == [0, 0]


@pytest.mark.parametrize("loses_lead", [False, True])
def test_a_node_keeps_more_attempts_than_a_lead_passes_on(monkeypatch, loses_lead):
    monkeypatch.setattr(m, "MOST_ATTEMPTS", 2)
    job = formed(max_restarts=50)
    lead, witness, _ = job.nodes
    for attempt in range(1, 5):
        fail(witness)
        job.run_until(lambda attempt=attempt: witness.workers and witness.workers.assignment.attempt == attempt)
    if loses_lead:
        lead.exit()
        job.add(0, leads=True)
    else:
        reset(witness)
    job.run(20)
    assert witness.member.state is State.RUNNING
    assert [record.attempt for record in witness.member.job_history.attempts] == list(range(5 if loses_lead else 4))


@pytest.mark.parametrize(("on_the_lead", "on_the_last"), [(False, True), (True, False), (True, True)])
def test_surviving_evictions_on_only_some_nodes_is_warned_of_at_a_fixed_size(on_the_lead, on_the_last):
    job = Job(random.Random(0), 3, 3, survive_eviction=on_the_lead)
    job.add(1)
    job.add(2, settings=replace(job.settings, survive_eviction=on_the_last))
    job.run(3)
    evidence = [warning.evidence for warning in job.host.lead.membership.warnings]
    without = "node 2 (host2)" if on_the_lead else "node 0 (host0), node 1 (host1)"
    assert evidence == ([] if on_the_lead == on_the_last else [(f"without it: {without}",)])


def test_an_elastic_job_outlives_evictions_anyway_and_gets_no_such_warning():
    job = Job(random.Random(0), 1, 2, survive_eviction=True)
    job.add(1, settings=replace(job.settings, survive_eviction=False))
    job.run(3)
    assert len(job.host.lead.membership.attempt.members) == 2 and not job.host.lead.membership.warnings


def fail_and_restart(job, node):
    number = job.host.assignments[-1].attempt
    rank = node.workers.assignment.node_rank
    cause = Finding("worker-signal", f"rank {rank} crashed", "", rank=rank, node_rank=rank, host=node.name)
    node.workers.failures = (Failure(Outcome(139, cause), "cause"),)
    job.run_until(lambda: job.host.outcome or job.host.assignments[-1].attempt > number)
    job.run(2)


@pytest.mark.parametrize(
    ("culprits", "members"),
    [([1, 1], [0, 3, 2]), ([1], [0, 1, 2]), ([1, 2, 1], [0, 1, 2]), ([0, 0], [0, 1, 2]), ([1, 1, 2, 2], [0, 3, 4])],
)
def test_a_spare_takes_the_place_of_a_node_that_is_the_cause_twice_in_a_row(culprits, members):
    job = formed(2, 3, max_restarts=9)
    job.nodes.sort(key=lambda node: node.assignments[0].node_rank)
    for rank in (3, 4):
        job.add(rank)
        job.run(3)
    for culprit in culprits:
        fail_and_restart(job, job.nodes[culprit])
    training = sorted((node for node in job.nodes if node.workers), key=lambda node: node.workers.assignment.node_rank)
    assert list(map(job.nodes.index, training)) == members
    assert all(node.member.state is State.SPARE for node in job.nodes if node not in training)
    job.finish()
    assert codes(job) == [0] * 5


@pytest.mark.parametrize(("window", "apart", "code"), [(100, 150, 0), (100, 20, 139), (None, 150, 139)])
def test_old_failures_leave_the_budget(window, apart, code):
    job = formed(max_restarts=1, restart_window=window)
    for _ in range(3):
        if not job.host.outcome:
            fail_and_restart(job, job.nodes[1])
            job.run(apart)
    job.finish()
    assert codes(job) == [code] * 3


@pytest.mark.parametrize(("seconds", "is_judged"), [(0.75, False), (5, True)])
def test_an_odd_init_is_judged_only_if_it_lasts(seconds, is_judged):
    job = formed()
    for _ in range(3):
        job.nodes[1].workers.odd_init = True
        job.run(seconds)
        job.nodes[1].workers.odd_init = False
        job.run(3)
    assert bool(job.nodes[1].surveys) == is_judged
