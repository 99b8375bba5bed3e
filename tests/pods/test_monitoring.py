"""Events, stages and metrics of jobs with several nodes. With --no-probe, a worker that runs is taken to train."""

import re

import pytest

from tests.lab.monitoring import await_stages, events_in, get, named, scrape, stages
from tests.lab.pods import elastic, pytorchjob
from tests.lab.processes import until
from tests.lab.scripts import HOLD

LIGHT = ("--per-node", "--no-probe")
PORT = 19400


def last_line(node):
    return node.succeeds(quietly=False).err.splitlines()[-1]


@pytest.mark.quick
def test_nodes_share_a_file_and_each_ends_with_the_restarts(lab, script, touch, tmp_path):
    body = """
        say("up", attempt); wait_for(f"end{attempt}")
        if attempt < 2: sys.exit(1) if rank == 1 else wait_for("never")
    """
    nodes = lab.job(3, *LIGHT, "--max-restarts=2", "--events=events", script(body))
    for attempt in range(3):
        for node in nodes:
            node.says(f"^up {attempt}")
        touch(f"end{attempt}")
    for rank, node in enumerate(nodes):
        assert re.fullmatch(
            r"ptlaunch: the job succeeded after 2 restarts, and lost at least [\d.]+ s in recovering", last_line(node)
        )
        own = [event for event in events_in(tmp_path / "events") if event["node"] == rank]
        assert {(event["job"], event["host"]) for event in own} == {("bert", node.pod.name)}
        assert [event["ended"] for event in named(own, "attempt-ended")] == ["failed", "failed", "succeeded"]
        assert stages(own) == ["starting", "training", "recovering", "training", "recovering", "training"]


def test_a_lost_lead_and_its_replacement(lab, script, touch, tmp_path):
    body = 'signal.signal(signal.SIGTERM, lambda *_: (wait_for("saved"), sys.exit()))\n' + HOLD
    argv, path = (*LIGHT, "--max-restarts=1", f"--metrics-port={PORT}", script(body)), tmp_path / "events"
    lead_pod, member_pod = lab.job_pods(2)
    lead = lead_pod.run("ptlaunch", *argv, **pytorchjob(0, 2))
    member = member_pod.run("ptlaunch", "--events", path, *argv, **pytorchjob(1, 2))
    for node in (lead, member):
        node.says("^up 0")
    lead_pod.crash()
    member.says("the lead, bert-master-0, was lost")
    await_stages(path, "starting", "training", "recovering")
    touch("saved")
    until(lambda: get(PORT, "/healthz", member_pod.address) == (200, "forming\n"))
    until(member.report_path.exists)

    replacement = lab.pod("bert-master-0").run("ptlaunch", *argv, **pytorchjob(0, 2))
    for node in (replacement, member):
        node.says("^up 1")
    touch("finish")
    assert re.search(r"after 1 restart, and lost at least [\d.]+ s", last_line(member))
    assert re.search(r"after 1 restart, and lost at least [\d.]+ s", last_line(replacement))

    events = events_in(path)
    lost, ended, stage = events[events.index(named(events, "lead-lost")[0]) :][:3]
    assert (lost["attempt"], ended["attempt"], ended["ended"], ended["goes_on"]) == (0, 0, "node-lost", True)
    assert (stage["stage"], stage["attempt"]) == ("recovering", 1)
    assert [event["attempt"] for event in named(events, "attempt-ended")] == [0, 1]


def test_a_spare_waits_and_knows_the_attempt(lab, script, touch, tmp_path):
    path = script("if attempt == 0: sys.exit(1)\n" + HOLD)

    def join(index):
        options = (*LIGHT, "--max-restarts=1", f"--events=events{index}", f"--metrics-port={PORT}")
        return lab.pod(f"el-worker-{index}").run("ptlaunch", *options, path, **elastic("2:2"))

    nodes = [join(0), join(1)]
    nodes[0].says("^up 1")
    spare = join(2)
    until(lambda: get(PORT, "/healthz", spare.pod.address) == (200, "spare\n"))
    metrics = scrape(PORT, spare.pod.address)
    assert (metrics["ptlaunch_state", "spare"], metrics["ptlaunch_nodes",]) == (1, 0)
    touch("finish")
    for node in (*nodes, spare):
        assert "succeeded after 1 restart" in last_line(node)
    events = events_in(tmp_path / "events2")
    assert stages(events) == []
    assert (events[-1]["node"], events[-1]["attempt"]) == (None, 1)
