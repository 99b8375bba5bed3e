"""Steps, saves and the account of the time, with real optimizers on gloo."""

import json
import os
import re
import textwrap
from datetime import datetime

import pytest

from tests.lab import steps
from tests.lab.processes import until
from tests.lab.scripts import TORCH, line_of
from tests.lab.steps import JOB, warning

RESUMING = ("--save-every=10", "--fault=kill", "--at=28")
ALONE = TORCH + "net = torch.nn.Linear(4, 4)\ndef backward(): net(x).sum().backward()\n"


@pytest.fixture
def launch(start):
    def launch(*options, ranks=2, job=(), **env):
        return start("ptlaunch", "--warm", f"--nproc-per-node={ranks}", *options, JOB, *job, **env)

    return launch


def attempts(job):
    return [(attempt["first_step"], attempt["steps"]) for attempt in job.report["attempts"]]


def status(start, job):
    return json.loads(start("ptlaunch", "status", "--json", f"--pid={job.popen.pid}").succeeds().out)


@pytest.mark.quick
def test_the_account_of_a_job_that_saves_hangs_and_resumes(launch):
    script = ("--steps=60", "--step=0.2", "--save-every=20", "--save=1.5", "--fault=hang", "--at=36")
    job = launch("--max-restarts=1", "--stall-report=3", "--hang-timeout=8", job=script).succeeds(quietly=False)
    hung = job.report["attempts"][0]
    truth = steps.truth(job.out)
    steps.assert_adds_up(job.report, **truth, stalled=hung["duration"] - hung_after(hung), compiling=0)
    assert attempts(job) == [(0, 35), (20, 40)] and "not-resumed" not in job.warnings
    (loss,) = job.report["losses"]
    assert (loss["code"], loss["times"]) == ("collective-stalled", 1) and loss["seconds"] > 8 + truth["redone"] / 2
    lost = re.search(r"and lost (\d+) s: .*\d s in steps that were done again, \d+ s in stalls\n\Z", job.err)
    assert abs(int(lost[1]) - loss["seconds"]) <= 1


def test_a_job_that_restarts_and_then_fails_gives_its_loss_just_above_the_verdict(launch):
    job = launch("--max-restarts=1", job=("--step=0.1", "--save-every=15", "--fault=raise", "--faults=2"))
    verdict = job.fails(1, "worker-exception")
    above = job.err.removesuffix(verdict).splitlines()[-1]
    lost = re.fullmatch(r"ptlaunch: the job had 1 restart, and lost ([\d.]+) s: .* steps that were done again.*", above)
    assert lost, job
    assert abs(float(lost[1]) - sum(loss["seconds"] for loss in job.report["losses"])) <= 1


def hung_after(attempt):
    return steps.lifetime({"started_at": attempt["started_at"], "ended_at": attempt["cause"]["began_at"]})


@pytest.mark.parametrize(
    ("script", "first_steps", "is_known"),
    [
        ("--optimizer=fused", [0, 20], True),
        ("--optimizer=sgd --scheduler=step", [0, 20], True),
        ("--optimizer=sgd --scheduler=epoch", [None, None], True),
        ("--optimizer=momentum", [0, None], True),
        ("--resume=weights", [0, 0], True),
        ("--optimizer=sgd --resume=nothing", [None, None], False),
    ],
)
def test_what_is_redone_is_told_by_the_step_number_or_the_file_that_was_loaded(launch, script, first_steps, is_known):
    job = launch("--max-restarts=1", job=(*RESUMING, *script.split())).succeeds(quietly=False)
    assert [first for first, _ in attempts(job)] == first_steps and job.warnings == ["worker-signal"]
    seconds = job.report["seconds_by_use"]
    assert (0 < seconds["redone"] < seconds["useful"]) == is_known == ("at least" not in job.err)


@pytest.mark.quick
@pytest.mark.parametrize("script", ["--optimizer=adam", "--optimizer=momentum", "--optimizer=sgd --scheduler=step"])
def test_an_attempt_that_has_not_resumed(launch, script):
    job = launch("--max-restarts=1", job=(*RESUMING, "--resume=nothing", *script.split())).succeeds(quietly=False)
    assert "attempt 1 began at step 0, though attempt 0 had saved after step 20" in warning(job, "not-resumed")
    assert "27 steps will be done again" in job.err and job.report["seconds_by_use"]["redone"] > 27 * 0.02 - 0.1


SWEEP = """
    for fold in range(3):
        if os.path.exists(f"fold{fold}"): continue
        o = torch.optim.Adam(net.parameters())
        for step in range(20):
            backward(); o.step(); time.sleep(0.02)
            if (attempt, fold, step) == (0, 1, 10): sys.exit(1)
        torch.save(net.state_dict(), f"fold{fold}")
"""
ADVERSARIES = """
    first, second = (torch.optim.Adam([weight]) for weight in net.parameters())
    for step in range(30):
        backward(); first.step(); time.sleep(0.02)
        if step > 9: second.step()
        if step == 20: torch.save(net.state_dict(), "saved")
    sys.exit(1 - attempt)
"""


ONE_OPTIMIZER = "o = torch.optim.Adam(net.parameters()); fresh = o.state_dict()\n" + textwrap.dedent(SWEEP).replace(
    "o = torch.optim.Adam(net.parameters())", "o.load_state_dict(fresh)"
)
WARMED_UP = "backward(); torch.optim.SGD(net.parameters()).step()\n" + textwrap.dedent(ADVERSARIES)


@pytest.mark.parametrize(
    ("body", "begins_again"),
    [(SWEEP, False), (ONE_OPTIMIZER, False), (ADVERSARIES, True), (WARMED_UP, True)],
    ids=["sweep", "sweep with one optimizer", "adversaries", "warmed up"],
)
def test_an_optimizer_that_takes_over_is_told_from_one_that_joins(start, script, body, begins_again):
    job = start("ptlaunch", "--max-restarts=1", script(body, ALONE)).succeeds(quietly=False)
    assert ("not-resumed" in job.warnings) == bool(job.report["seconds_by_use"]["redone"]) == begins_again


def test_the_step_number_is_that_of_the_optimizer_that_has_made_the_most(start, script):
    body = """
        late, early = ones = [torch.optim.Adam([weight]) for weight in net.parameters()]
        for o, steps in zip(ones, (20, 80)):
            (weight,) = o.param_groups[0]["params"]
            o.state[weight] = {name: weight.data * 0 for name in ("exp_avg", "exp_avg_sq")}
            o.state[weight]["step"] = torch.tensor(float(steps))
        for _ in range(5): backward(); late.step(); early.step()
    """
    assert attempts(start("ptlaunch", script(body, ALONE)).succeeds()) == [(80, 5)]


def test_a_job_that_never_saved_may_begin_again(launch):
    job = launch("--max-restarts=1", job=RESUMING[1:]).succeeds(quietly=False)
    assert job.warnings == ["worker-signal"] and job.report["seconds_by_use"]["redone"] > 0


def test_status_has_each_ranks_steps(launch, start, touch):
    job = launch("--max-restarts=1", job=(*RESUMING, "--hold"))
    job.says("^took step-45 ")
    first, second = until(lambda: [rank for rank in status(start, job)["ranks"] if (rank["steps"] or 0) > 40][-2:])
    assert first["steps"] == first["steps_in_attempt"] + 20 and first["step_seconds"] >= 0.02
    assert first["save_age_seconds"] >= 0 and second["save_age_seconds"] is None
    table = start("ptlaunch", "status", f"--pid={job.popen.pid}").succeeds().out
    assert re.search(r"STEPS +STEP +SAVED.*\n0 .* s +\d+ +[\d.]+ m?s +[\d.]+ s ago", table)
    touch("finish")
    job.succeeds(quietly=False)


TWO_OPTIMIZERS = """
    ones = [torch.optim.Adam([weight]) for weight in net.parameters()]
    for _ in range(7): backward(); [o.step() for o in ones]
"""
A_SUBCLASS = """
    class Own(torch.optim.SGD):
        def step(self): super().step()
    torch.optim.SGD([x]); o = Own(net.parameters())
    for _ in range(7): o.step()
"""


@pytest.mark.parametrize(
    ("body", "made"),
    [
        (TWO_OPTIMIZERS, 7),
        (A_SUBCLASS, 7),
        ("for _ in range(3):\n o = torch.optim.Adam(net.parameters())\n for _ in range(4): backward(); o.step()", 12),
        ("o = torch.optim.LBFGS(net.parameters())\nfor _ in range(2): o.step(lambda: (backward(), x.sum())[1])", 2),
        ("for _ in range(7): backward()", None),
    ],
    ids=["two optimizers", "a subclass", "one after another", "a closure", "none"],
)
def test_what_counts_as_a_step(start, script, body, made):
    job = start("ptlaunch", script(body, ALONE)).succeeds()
    assert attempts(job)[0][1] == made and bool(job.report["seconds_by_use"]["useful"]) <= bool(made)


def test_the_empty_step_of_a_distributed_checkpoint_is_none(start, script):
    body = """
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
        o = torch.optim.Adam(net.parameters())
        for state in get_optimizer_state_dict(net, o)["state"].values(): state["step"].fill_(800)
        for _ in range(5): backward(); o.step()
    """
    assert attempts(start("ptlaunch", script(body, ALONE)).succeeds()) == [(800, 5)]


COMPILED = """
    from torch._dynamo.utils import counters
    dist.init_process_group("gloo"); torch.manual_seed(rank)
    graphs = []
    def backend(graph, inputs): graphs.append(len(graph.graph.nodes)); return graph.forward
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    o = torch.optim.Adam(model.parameters())
    def compiled(part, function): return torch.compile(function, backend=backend) if part in sys.argv else function
    forward, step = compiled("model", model), compiled("optimizer", o.step)
    def train(inputs): forward(inputs).sum().backward(); step(); o.zero_grad()
    whole = compiled("whole", train)
    for _ in range(6): whole(torch.rand(4))
    torch.save(model.module.state_dict(), f"weights{rank}")
    weights = model.module.weight.tolist()
    say("compiled", rank, graphs, sum(counters["graph_break"].values()), dict(counters["stats"]), weights)
    del model, forward, whole; gc.collect(); dist.barrier(); dist.destroy_process_group()
"""


@pytest.mark.parametrize("way", ["model", "optimizer", "whole"])
def test_torch_compile_has_the_same_graphs_breaks_and_results(start, script, way):
    argv = ("--standalone", "--nproc-per-node=2", script(COMPILED, TORCH), way)
    plain = sorted(start("torchrun", *argv).succeeds().says("^compiled .*", 2))
    job = start("ptlaunch", "--check-numerics", *argv).succeeds()
    assert sorted(job.says("^compiled .*", 2)) == plain
    assert attempts(job) == [(0, 6)] or way != "model"


def test_compiling_is_told_from_starting(start, script):
    body = """
        def slow(graph, inputs): time.sleep(6); return graph.forward
        model, o = torch.compile(net, backend=slow), torch.optim.Adam(net.parameters())
        began = time.monotonic(); model(x); say("took", time.monotonic() - began)
        for _ in range(40): model(x).sum().backward(); o.step(); time.sleep(0.1)
    """
    job = start("ptlaunch", script(body, ALONE)).succeeds()
    assert 5 < job.report["seconds_by_use"]["compiling"] < float(job.says(r"^took (\S+)")[0]) + 1.5


def test_a_signal_handlers_exception_inside_a_hook_reaches_the_script(start, script):
    body = """
        class Awkward(dict):
            def __bool__(self): signal.raise_signal(signal.SIGALRM)
        def alarm(*_): raise TimeoutError("the script's own")
        signal.signal(signal.SIGALRM, alarm)
        o = torch.optim.SGD(net.parameters()); o.state = Awkward(); o.step()
    """
    start("ptlaunch", script(body, ALONE)).fails(1, "worker-exception", "the script's own")


def test_an_optimizer_that_the_probe_cannot_read_trains_on(start, script):
    body = "o = torch.optim.SGD(net.parameters()); o.state = {1: None}\nfor _ in range(5): backward(); o.step()"
    start("ptlaunch", "--check-numerics", script(body, ALONE)).succeeds()


def test_the_probe_keeps_no_model_alive(start, script):
    body = """
        import weakref
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(net)
        o = torch.optim.Adam(net.parameters()); scheduler = torch.optim.lr_scheduler.StepLR(o, 1)
        for _ in range(2): model(x).sum().backward(); o.step(); scheduler.step()
        kept = [weakref.ref(one) for one in (model, o, scheduler, net.weight)]
        del model, o, scheduler, net; gc.collect()
        assert [one() for one in kept] == [None] * 4
        dist.barrier(); dist.destroy_process_group()
    """
    start("ptlaunch", "--check-numerics", "--nproc-per-node=2", script(body, ALONE)).succeeds()


@pytest.mark.quick
@pytest.mark.parametrize(("fault", "code"), [("hang", "collective-stalled"), ("hang-all", "no-progress")])
def test_a_stall_among_regular_steps_is_told_early_and_fails_no_liveness_probe(launch, start, fault, code):
    job = launch(job=(f"--fault={fault}", "--save-every=12"))
    text = warning(job, code)
    assert int(re.search(r"(?:waited|worked for) (\d+) s", text)[1]) < 60
    assert line_of(JOB, "# hangs") in text and "the last step was 24, and steps took" in text
    assert start("ptlaunch", "status", "--check", f"--pid={job.popen.pid}").succeeds().out == "running\n"
    assert [finding["code"] for finding in status(start, job)["findings"]] == [code]


def test_a_stall_in_a_job_with_no_collectives_lasts_from_one_step_to_the_next(start, script, touch):
    body = """
        o = torch.optim.Adam(net.parameters())
        def train(steps):
            for _ in range(steps): backward(); o.step(); time.sleep(0.1)
        train(100); say("stops", time.time()); os.close(os.open("pipe", os.O_RDONLY)); say("goes", time.time())
        train(10); wait_for("finish")
    """
    path = script(body, ALONE)
    os.mkfifo(path.with_name("pipe"))
    job = start("ptlaunch", path)
    warning(job, "no-progress")
    path.with_name("pipe").write_text("")
    job.says("progress has resumed")
    touch("finish")
    stops, goes = map(float, job.succeeds(quietly=False).says(r"^(?:stops|goes) (\S+)", 2))
    began = datetime.fromisoformat(job.report["findings"][0]["began_at"].replace("Z", "+00:00"))
    assert abs(began.timestamp() - stops) < 4 and job.report["seconds_by_use"]["stalled"] > goes - stops - 3


def test_a_script_that_was_edited_excuses_no_hang(start, script):
    body = """
        o = torch.optim.Adam(net.parameters())
        for _ in range(40): backward(); o.step(); time.sleep(0.05)
        open(__file__, "w").write("with no_grad():\\n for x in y:\\n" + "  model(x)\\n" * 99)
        time.sleep(600)
    """
    assert int(re.search(r"for (\d+) s", warning(start("ptlaunch", script(body, ALONE)), "no-progress"))[1]) < 50


def test_a_hang_without_gradients_is_no_evaluation(launch):
    text = warning(launch(job=("--fault=hang-without-gradients",)), "collective-stalled")
    assert int(re.search(r"waited (\d+) s", text)[1]) < 60 and line_of(JOB, "# stands") in text


@pytest.mark.parametrize(
    ("fault", "options", "use"),
    [
        ("evaluate", (), "useful"),
        ("score", (), "useful"),
        ("judge", (), "useful"),
        ("save", (), "saving"),
        ("child", (), "unknown"),
        ("hang", ("--stall-report=60",), "stalled"),
    ],
)
def test_pauses_that_are_not_told_early(launch, fault, options, use):
    job = launch(*options, job=(f"--fault={fault}", "--pause=18")).succeeds()
    assert job.report["seconds_by_use"][use] > 15


def test_max_repeats_ends_a_job_that_gets_no_further(launch):
    job = launch("--max-restarts=9", "--max-repeats=2", job=("--save-every=10", "--fault=raise", "--faults=9"))
    job.fails(1, "worker-exception", "same failure in each of the 2 attempts, after step 24", "--max-repeats (2) ended")


def test_max_repeats_spares_a_job_that_gets_further(launch):
    script = ("--save-every=10", "--fault=raise", "--faults=3", "--at", "15", "25", "35")
    job = launch("--max-restarts=2", "--max-repeats=2", job=script)
    assert "--max-repeats" not in job.fails(1, "worker-exception", "each of the 3 attempts, after steps 14, 24, 34")


@pytest.mark.parametrize("options", [("--no-probe", "--check-numerics"), ("--no-roll-call", "--max-repeats=2")])
def test_an_option_that_could_not_work_is_refused(start, script, options):
    start("ptlaunch", *options, script("pass")).fails(78, "bad-setting", options[0], options[1].partition("=")[0])
