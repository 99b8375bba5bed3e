"""Steps across nodes: what only one node sees, a lost lead, and a spare for a bad host."""

import pytest

from tests.lab import steps
from tests.lab.pods import elastic, pytorchjob
from tests.lab.steps import JOB, warning


def test_every_node_has_the_account_of_what_only_one_saw(lab):
    script = ("--step=0.2", "--save-every=10", "--save=1.5", "--fault=evaluate", "--pause=5")
    nodes = [node.succeeds() for node in lab.job(2, "--warm", JOB, *script)]
    for node in nodes:
        steps.assert_adds_up(node.report, **steps.truth(nodes[0].out), stalled=0)


def test_a_save_is_remembered_when_the_lead_is_lost(lab, touch, start):
    argv = ("--warm", "--max-restarts=1", "--events=events", JOB, "--save-every=10", "--resume=nothing", "--hold")
    lead, member = lab.job(2, *argv)
    lead.says("^took step-100 ")
    lead.pod.crash()
    replacement = lead.pod.run("ptlaunch", *argv, **pytorchjob(0, 2))
    assert warning(member, "not-resumed") == warning(replacement, "not-resumed")
    touch("finish")
    for node in (member, replacement):
        (loss,) = node.succeeds(quietly=False).report["losses"]
        assert (loss["code"], loss["host"]) == ("node-lost", "bert-master-0")
        assert node.report["seconds_by_use"]["redone"] > 0
    page = start("ptlaunch", "explain", "--html", "-", "events").succeeds().out
    assert "node 0 (bert-master-0) was lost" in page.partition("<h2>Attempts")[2].partition("<h2>Findings")[0]


@pytest.mark.parametrize(("fault", "code"), [("nan", "non-finite"), ("nudge", "replicas-diverged")])
def test_every_node_names_the_rank_whose_weights_are_ruined(lab, fault, code):
    nodes = lab.job(3, "--warm", "--check-numerics", JOB, f"--fault={fault}", "--at=9", "--step=0.1", "--steps=20")
    (text,) = {warning(node.succeeds(quietly=False), code) for node in nodes}
    assert "rank 2 (node 2, bert-worker-1)" in text and ".weight" in text


def test_a_spare_takes_the_place_of_a_host_that_fails_twice(lab, script, touch):
    body = """
        say("up", attempt, "as", rank); wait_for("go")
        sys.exit(1) if os.uname().nodename == "el-worker-1" else wait_for("finish")
    """
    argv, env = ("ptlaunch", "--max-restarts=2", script(body)), elastic("2:2")
    lead, bad = (lab.pod(f"el-worker-{number}").run(*argv, **env) for number in range(2))
    bad.says("^up 0")
    spare = lab.pod("el-worker-2").run(*argv, **env)
    spare.says("waiting as a spare")
    touch("go")
    spare.says("^up 2 as 1")
    bad.says("waiting as a spare")
    touch("finish")
    for node in (lead, bad, spare):
        assert "el-worker-1 was the cause twice in a row, so el-worker-2 takes its place" in node.succeeds(False).err
