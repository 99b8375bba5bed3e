"""--metrics-port on one node, and what a real Prometheus makes of it."""

import contextlib
import json
import shutil
import socket
import subprocess
from urllib.parse import quote

import pytest
import yaml
from prometheus_client import generate_latest

from ptlaunch.model.ranks import Pace
from ptlaunch.model.vitals import Vitals
from ptlaunch.report.metrics import Snapshot
from tests.conftest import unavailable
from tests.lab import scripts, steps
from tests.lab.monitoring import await_stages, events_in, free_port, get, named, samples, scrape
from tests.lab.processes import ROOT, patched, until

ALERTS = ROOT / "examples/prometheus/alerts.yaml"
TELLS_OF_IMPORT = 'import atexit, sys; atexit.register(lambda: print("imported", "prometheus_client" in sys.modules))'
TELLS_OF_LOOK_UPS = """
import sys
def hook(event, arguments):
    if event in ("socket.gethostbyaddr", "socket.gethostbyname", "socket.getnameinfo"): print(event, flush=True)
sys.addaudithook(hook)
"""
JUNK = [
    b"\x16\x03\x01\x02\x00\xff\n\n",
    b"\r\n",
    b"GET\r\n\r\n",
    b"POST /metrics HTTP/1.1\r\n\r\n",
    b"GET /" + b"a" * 99,
]


@pytest.fixture
def promtool():
    if not (shutil.which("prometheus") and shutil.which("promtool")):
        unavailable("needs Debian's prometheus package")

    def promtool(*argv, text=""):
        result = subprocess.run(["promtool", *argv], input=text, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr

    return promtool


def listening_ports(process):
    return {line.laddr.port for line in process.net_connections("tcp") if line.status == "LISTEN"}


def test_it_is_off_by_default_and_a_services_address_is_no_setting(start, script, touch):
    job = start(
        *patched(TELLS_OF_IMPORT), "--per-node", script(scripts.HOLD), PTLAUNCH_METRICS_PORT="tcp://192.0.2.1:80"
    )
    job.says("^up")
    assert listening_ports(job.main) == set()
    touch("finish")
    assert job.succeeds().out.endswith("imported False\n")


def test_a_port_in_use_is_only_a_warning(start, script):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        job = start("ptlaunch", "--per-node", f"--metrics-port={holder.getsockname()[1]}", script("pass"))
        assert job.succeeds(quietly=False).warnings == ["bad-setting"]
    assert "Address already in use; the job goes on" in job.err


def test_the_job_keeps_its_own_port(start, script):
    port = free_port()
    body = 'import socket; socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"])))'
    job = start("ptlaunch", "--per-node", f"--metrics-port={port}", f"--master-port={port}", script(body))
    assert "the job itself needs that port" in job.succeeds(quietly=False).err


def test_a_missing_library_is_only_a_warning(start, script):
    launcher = patched('import sys; sys.modules["prometheus_client"] = None')
    job = start(*launcher, "--per-node", f"--metrics-port={free_port()}", script("pass"))
    assert "prometheus-client is not installed" in job.succeeds(quietly=False).err


def test_exec_says_that_it_serves_nothing(start, script, tmp_path):
    job = start("ptlaunch", "--exec", f"--metrics-port={free_port()}", "--events=events", script("pass"))
    job.says("nothing serves --metrics-port=")
    assert named(events_in(tmp_path / "events"), "started")


@pytest.mark.quick
def test_the_port_bears_idle_clients_junk_and_an_odd_name(start, script, touch):
    port = free_port()
    name = b'a"} 1\nforged{x="\\\xff'
    body = 'say("up", attempt); wait_for("finish") if attempt else sys.exit(1)'
    options = ("--per-node", "--no-probe", "--max-restarts=3", f"--metrics-port={port}", b"--rdzv-id=" + name)
    job = start(*patched(TELLS_OF_LOOK_UPS), *options, script(body))
    job.says("^up 1")
    until(lambda: scrape(port)["ptlaunch_attempts_total",] == 2)
    assert listening_ports(job.main) == {port}
    assert not any(port in listening_ports(process) for process in job.descendants())

    with contextlib.ExitStack() as clients:

        def connect():
            return clients.enter_context(socket.create_connection(("127.0.0.1", port), timeout=5))

        idle = [connect() for _ in range(60)]
        assert idle[0].recv(1) == b""  # it has made room, long before its time-out
        for junk in JUNK:
            connect().sendall(junk)
        too_long = connect()
        too_long.sendall(b"GET /healthz HTTP/1.1\r\nX: " + b"a" * 20_000 + b"\r\n\r\n")
        with contextlib.suppress(ConnectionResetError):
            assert too_long.recv(1) == b""
        assert get(port, "/healthz") == (200, "running\n")
        assert get(port, "/")[0] == 404
        metrics = scrape(port)
        touch("finish")
        job.succeeds(quietly=False)

    assert [key[2] for key in metrics if key[0] == "ptlaunch_info"] == [r'a"} 1\nforged{x="\\udcff']
    assert all(key[0].startswith("ptlaunch_") for key in metrics)
    assert [metrics[f"ptlaunch_{name}",] for name in ("nodes", "restarts_total", "restarts_left")] == [1, 1, 2]
    assert [metrics["ptlaunch_findings_total", code] for code in ("worker-exit", "node-lost")] == [1, 0]
    assert ("ptlaunch_since_progress_seconds",) not in metrics  # with no probe, nobody knows
    assert job.out == "up 0\nup 1\n"
    assert job.warnings == ["worker-exit"] and "127.0.0.1" not in job.err


def test_healthz_fails_while_the_loop_is_stuck(start, script, touch):
    stuck_on_cue = """
import os, time
from ptlaunch.agent import metrics_server, monitor
metrics_server._STALE, tick = 2.0, monitor.Monitor.tick
def stuck_tick(self):
    while os.path.exists("stuck") and not os.path.exists("free"): time.sleep(0.02)
    tick(self)
monitor.Monitor.tick = stuck_tick
"""
    port = free_port()
    start(*patched(stuck_on_cue), "--per-node", f"--metrics-port={port}", script(scripts.HOLD)).says("^up")
    touch("stuck")
    until(lambda: get(port, "/healthz") == (503, "the launcher does not answer\n"))
    touch("free")
    until(lambda: get(port, "/healthz") == (200, "running\n"))


def start_prometheus(start, folder, targets):
    """With the example's rules, but none of their patience. Gives a function that lists a query's jobs."""
    rules = yaml.safe_load(ALERTS.read_text())
    for rule in rules["groups"][0]["rules"]:
        rule["for"] = "1s"
    (folder / "rules.yaml").write_text(yaml.safe_dump(rules))
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [{"job_name": "training", "static_configs": [{"targets": targets}]}],
    }
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    port = free_port()
    start(
        "prometheus",
        "--config.file=prometheus.yaml",
        "--storage.tsdb.path=data",
        f"--web.listen-address=127.0.0.1:{port}",
    )
    until(lambda: (get(port, "/-/ready") or [None])[0] == 200)

    def names(query):
        results = json.loads(get(port, f"/api/v1/query?query={quote(query)}")[1])["data"]["result"]
        return sorted(result["metric"]["name"] for result in results)

    return names


def test_prometheus_alerts_for_a_stall_and_not_for_its_healthy_twin(start, script, touch, promtool, tmp_path):
    body = """
        done = torch.zeros(1)
        while not done:
            if rank == 1 and os.path.exists("stall-" + os.environ["TORCHELASTIC_RUN_ID"]): wait_for("resume")
            done = torch.tensor([float(os.path.exists("finish"))]); dist.all_reduce(done); time.sleep(0.1)
        dist.destroy_process_group()
    """
    path, ports = script(body, scripts.GROUP), {"stuck": free_port(), "twin": free_port()}
    options = ("--warm", "--nproc-per-node=2", "--stall-report=5")
    jobs = [
        start("ptlaunch", *options, f"--rdzv-id={name}", f"--events={name}", f"--metrics-port={port}", path)
        for name, port in ports.items()
    ]
    names = start_prometheus(start, tmp_path, [f"127.0.0.1:{port}" for port in ports.values()])
    for name in ports:
        await_stages(tmp_path / name, "starting", "training")
    until(lambda: names("ptlaunch_info") == ["stuck", "twin"])

    touch("stall-stuck")
    until(lambda: names('ALERTS{alertname="TrainingStalled", alertstate="firing"}') == ["stuck"])
    assert [get(port, "/healthz") for port in ports.values()] == [(503, "stalled\n"), (200, "running\n")]
    text = get(ports["stuck"], "/metrics")[1]
    promtool("check", "metrics", text=text)
    since_progress = ("ptlaunch_since_progress_seconds",)
    assert samples(text)[since_progress] >= 5 > scrape(ports["twin"])[since_progress]

    touch("resume")
    await_stages(tmp_path / "stuck", "starting", "training", "waiting", "training")
    until(lambda: get(ports["stuck"], "/healthz")[0] == 200)
    assert (
        names('last_over_time(ALERTS{alertname="TrainingStalled"}[1h]) and on (name) ptlaunch_info{name="twin"}') == []
    )
    assert [event["code"] for event in named(events_in(tmp_path / "stuck"), "finding-ended")] == ["collective-stalled"]
    touch("finish")
    assert [job.succeeds(quietly=False).warnings for job in jobs] == [["collective-stalled"], []]


@pytest.mark.parametrize(
    ("alert", "series", "trouble", "harmless"),
    [
        ("TrainingStalled", 'ptlaunch_state{state="stalled",', "1x20", "0x9 1x10"),
        ("TrainingNotForming", 'ptlaunch_state{state="forming",', "1x20", "0x15 1x4"),
        ("TrainingRestartsOften", "ptlaunch_restarts_total{", "0x5 1x5 2x8", "5x9 6x10"),
        ("TrainingStraggler", 'ptlaunch_slow{code="straggler",', "1x20", "1x15 0x4"),
        ("TrainingSlowInput", 'ptlaunch_slow{code="slow-input",', "1x20", "1x15 0x4"),
        ("TrainingSlowdown", 'ptlaunch_slow{code="slowdown",', "1x20", "1x15 0x4"),
    ],
)
def test_each_rule_gives_one_alert_for_a_job_in_trouble(promtool, tmp_path, alert, series, trouble, harmless):
    """The values are a minute apart."""
    inputs = []
    for instance, name, values in (("a", "ill", trouble), ("b", "ill", trouble), ("c", "well", harmless)):
        labels = f'job="training", instance="{instance}"'
        inputs.append({"series": f"{series}{labels}}}", "values": values})
        inputs.append({"series": f'ptlaunch_info{{name="{name}", {labels}}}', "values": "1x20"})
    check = {
        "expr": 'count by (alertname, name) (ALERTS{alertstate="firing"})',
        "eval_time": "20m",
        "exp_samples": [{"labels": f'{{alertname="{alert}", name="ill"}}', "value": 1}],
    }
    case = {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}
    (tmp_path / "cases.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [case]}))
    promtool("test", "rules", tmp_path / "cases.yaml")


@pytest.mark.quick
def test_promtool_accepts_the_rules_and_the_metrics_of_ranks(promtool):
    promtool("check", "rules", "--lint-fatal", ALERTS)
    vitals = Vitals("running", still=0.5, paces=((8, Pace(2.5, waiting=0.25, loading=0.125)), (9, Pace())))
    text = generate_latest(
        Snapshot(
            vitals,
            {"name": "bert"},
            {"training": 1.0},
            {"straggler": 1},
            {"straggler": True, "slow-input": False, "slowdown": False},
        )
    ).decode()
    promtool("check", "metrics", text=text)
    metrics = samples(text)
    assert {key[1:]: value for key, value in metrics.items() if "per_second" in key[0]} == {("8",): 2.5}
    shares = [metrics["ptlaunch_rank_time_ratio", activity, "8"] for activity in ("working", "waiting", "loading")]
    assert shares == [0.625, 0.25, 0.125]
    assert [metrics["ptlaunch_slow", code] for code in ("straggler", "slow-input", "slowdown")] == [1, 0, 0]


def test_each_ranks_steps_are_served(start):
    port = free_port()
    start("ptlaunch", f"--metrics-port={port}", steps.JOB, "--save-every=10", "--hold").says("^took step-60 ")
    found = until(lambda: ("ptlaunch_rank_save_age_seconds", "0") in (found := scrape(port)) and found)
    assert found["ptlaunch_rank_steps", "0"] >= 10 and found["ptlaunch_rank_step_seconds", "0"] >= 0.02
