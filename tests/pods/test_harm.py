"""Pauses, cuts and signals at the worst moments, on several nodes."""

import signal

import pytest

from tests.lab import scripts
from tests.lab.pods import pytorchjob
from tests.lab.processes import patched


def all_up(nodes):
    for node in nodes:
        node.says("^up")


def test_a_cut_at_the_very_end_fails_no_finished_node(lab, script, touch):
    lead, member = lab.job(2, "--per-node", script('say("up")\nif rank == 0: wait_for("finish")'))
    member.says("have finished")
    member.pod.unplug()
    touch("finish")
    lead.says(r"the job is over; waiting for node 1 \(bert-worker-0\)")
    member.pod.plug_in()
    for node in (member, lead):
        assert [attempt["ended"] for attempt in node.succeeds().report["attempts"]] == ["succeeded"]
    assert "gone on without" not in member.err


@pytest.mark.quick
def test_a_launcher_that_is_paused_while_its_workers_finish_is_waited_for(lab, script, touch):
    lead, member = lab.job(2, "--per-node", "--node-timeout=3", script(scripts.HOLD))
    all_up([lead, member])
    member.main.suspend()
    touch("finish")
    lead.says("have finished")  # after 5 s
    member.main.resume()
    lead.succeeds(), member.succeeds()


def test_a_job_that_is_frozen_whole_goes_on(lab, script, start, touch):
    nodes = lab.job(2, "--hang-timeout=4", "--node-timeout=4", script(scripts.LOOP, scripts.GROUP))
    steps = len(nodes[0].says("^step"))
    processes = [process for node in nodes for process in (node.main, *node.descendants())]
    for process in processes:
        process.suspend()
    start("sleep", "7").wait()  # the freeze is the fault
    for process in processes:
        process.resume()
    nodes[0].says("^step", steps + 4)
    touch("finish")
    for node in nodes:
        node.succeeds()


@pytest.mark.parametrize("victim", [0, 1], ids=["lead", "member"])
def test_sigterm_between_attempts_is_relayed(lab, script, victim):
    nodes = lab.job(3, "--per-node", "--max-restarts=3", script(scripts.HOLD), KUBERNETES_SERVICE_HOST=None)
    all_up(nodes)
    nodes.pop().pod.crash()
    for node in nodes:
        node.says(r"warning\[missing-nodes\]")
    nodes[victim].signal(signal.SIGTERM)
    for node in nodes:
        node.fails(143, "terminated", f"node {victim} ")


def test_a_failed_save_is_in_every_nodes_verdict(lab, script):
    body = "def save(*_): sys.exit(1 / (rank - 1) and 0)\nsignal.signal(15, save)\n" + scripts.HOLD
    nodes = lab.job(2, "--per-node", script(body), KUBERNETES_SERVICE_HOST=None)
    all_up(nodes)
    nodes[0].signal(signal.SIGTERM)
    assert len({node.fails(143, "terminated", "while stopping, rank 1 ", "ZeroDivisionError") for node in nodes}) == 1


@pytest.mark.parametrize("victim", [0, 1], ids=["lead", "member"])
def test_an_internal_error_is_every_nodes_verdict(lab, script, touch, victim):
    bug = "import os; from ptlaunch.rollcall.member.member import Member as M; plain = M.tick\n"
    bug += "M.tick = lambda *args: 1 / 0 if os.path.exists('break') else plain(*args)"
    path, env = script(scripts.HOLD), {"KUBERNETES_SERVICE_HOST": None}
    nodes = [
        pod.run(*patched(bug if rank == victim else ""), "--per-node", path, **pytorchjob(rank, 2) | env)
        for rank, pod in enumerate(lab.job_pods(2))
    ]
    all_up(nodes)
    touch("break")
    assert len({node.fails(204, "internal-error", nodes[victim].pod.name) for node in nodes}) == 1


def test_unlike_time_outs_are_warned_of_on_every_node(lab, script):
    path, env = script("pass"), {"KUBERNETES_SERVICE_HOST": None}
    nodes = [
        pod.run("ptlaunch", "--per-node", *options, path, **pytorchjob(rank, 2) | env)
        for rank, (pod, options) in enumerate(zip(lab.job_pods(2), ([], ["--hang-timeout=10m"]), strict=True))
    ]
    for node in nodes:
        assert "--hang-timeout is 600 s on bert-worker-0, and off on the lead" in node.succeeds(quietly=False).err
