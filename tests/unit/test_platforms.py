import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptlaunch import platforms
from ptlaunch.model.finding import LaunchError
from ptlaunch.model.host import Gpus, HostFacts, TorchBuild
from ptlaunch.model.plan import Scan
from ptlaunch.plan import build, settings, topology
from ptlaunch.platforms.environment import Environment
from ptlaunch.platforms.slurm import expand_counts, expand_hosts
from ptlaunch.report import documents
from ptlaunch.report.console import render

CASES = json.loads((Path(__file__).parents[1] / "fixtures/platform-cases.json").read_text())
K8S = {"KUBERNETES_SERVICE_HOST": "192.0.2.1"}
NOWHERE = Path("/nonexistent")


class AllFiles:
    cwd = "/"
    which = exists = staticmethod(str)


def make_plan(env, hostname="host", options=None, root=NOWHERE, argv=("train.py",), scan=None, **facts):
    merged = settings.merge(options or {}, env)
    shape = topology.resolve(merged, platforms.detect(Environment(env, hostname, root)))
    torch = TorchBuild("2.13.0", "cuda", frozenset({"--tee", "--log-dir"}))
    usual = {
        "torch": torch,
        "gpus": Gpus(),
        "cpus": 8,
        "cpu_quota": None,
        "shm_bytes": None,
        "interfaces": ("lo", "eth0"),
    }
    host = HostFacts(hostname, "python", **usual | facts)
    return build.build(merged, shape, host, argv, env, AllFiles(), "python", scan or Scan())


def resolved(*args, **keywords):
    plan = make_plan(*args, **keywords)
    if plan.fault:
        raise LaunchError.of(plan.fault)
    return documents.plan_values(plan)[0]


@pytest.mark.parametrize(("host", "warns"), [("localhost", True), ("127.0.1.1", True), ("n3", False)])
def test_a_loopback_endpoint_in_a_job_of_several_hosts(host, warns):
    plan = make_plan(STEP, options={"rdzv_backend": "c10d", "rdzv_endpoint": f"{host}:15213"})
    assert any("each node waits for itself" in warning.message for warning in plan.warnings) == warns


def refusal(*args, **keywords):
    with pytest.raises(LaunchError) as caught:
        resolved(*args, **keywords)
    assert caught.value.outcome.exit_code == 78
    return render(caught.value.finding)


@pytest.mark.parametrize("spoil", [str, " {}\r\n".format, "'{}'".format], ids=["clean", "whitespace", "quoted"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_reference_case(case, spoil):
    env = {name: spoil(value) for name, value in case["env"].items()}
    if "error" in case["expect"]:
        assert case["expect"]["error"] in refusal(env, case["hostname"])
        return
    values = resolved(env, case["hostname"])
    assert {key: values[key] for key in case["expect"]} == case["expect"]
    assert case["platform"] in (values["platform"], "user-error")


def shape(values):
    return values["nnodes_max"], values["node_rank"], values["master_addr"]


def batch(index, **more):
    return {
        "AWS_BATCH_JOB_NUM_NODES": "3",
        "AWS_BATCH_JOB_MAIN_NODE_INDEX": "1",
        "AWS_BATCH_JOB_NODE_INDEX": index,
        **more,
    }


MAIN = {"AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS": "192.0.2.5"}
STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": "n[3-4]", "SLURM_NODEID": "1"}
TASKS = STEP | {"SLURM_STEP_TASKS_PER_NODE": "3,1", "SLURM_PROCID": "3", "SLURM_LOCALID": "0"}
SPEC = {"cluster": {"workerpool0": ["a:2222"], "workerpool1": ["b:2222", "c:2222"], "workerpool2": ["r:2222"]}}


@pytest.mark.parametrize(
    ("env", "hostname", "expected"),
    [
        (batch("1"), "x", (3, 0, "localhost")),
        (batch("0", **MAIN), "x", (3, 1, "192.0.2.5")),
        (batch("2", **MAIN), "x", (3, 2, "192.0.2.5")),
        (STEP | {"SLURM_JOB_NUM_NODES": "4", "SLURM_JOB_NODELIST": "n[1-4]"}, "n4", (2, 1, "n3")),
        (STEP | {"WORLD_SIZE": "16", "RANK": "0", "MASTER_ADDR": "N3-IB"}, "n4", (2, 1, "n3-ib")),
        (STEP | {"PMI_RANK": "1", "PMI_SIZE": "2"}, "n4", (2, 1, "n3")),
        (TASKS, "n4", (4, 3, "n3")),
        (
            {
                "OMPI_COMM_WORLD_RANK": "1",
                "OMPI_COMM_WORLD_SIZE": "2",
                "OMPI_COMM_WORLD_LOCAL_RANK": "1",
                "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
            }
            | K8S,
            "x",
            (2, 1, "127.0.0.1"),
        ),
        (K8S | {"PET_NNODES": "3", "MASTER_ADDR": "web-5.web"}, "web-7", (3, 2, "web-5.web")),
        (K8S | {"LWS_LEADER_ADDRESS": "t-0.t.ml", "LWS_GROUP_SIZE": "4"}, "t-0-2", (4, 2, "t-0.t.ml")),
        (K8S | {"LWS_LEADER_ADDRESS": "t-0.t.ml", "LWS_GROUP_SIZE": "4"}, "t-0", (4, 0, "t-0.t.ml")),
        (
            K8S | {"VC_A_HOSTS": "j-a-0.j,j-a-1.j", "VC_MASTER_HOSTS": "j-master-0.j", "VC_TASK_INDEX": "1"},
            "j-a-1",
            (3, 2, "j-master-0.j"),
        ),
        ({"CLUSTER_SPEC": json.dumps(SPEC | {"task": {"type": "workerpool1", "index": 1}})}, "x", (3, 2, "a")),
        ({"SKYPILOT_NODE_IPS": "192.0.2.1\r\n192.0.2.2\r\n", "SKYPILOT_NODE_RANK": "1"}, "x", (2, 1, "192.0.2.1")),
        ({"WORLD_SIZE": "8", "RANK": "5", "NODE_RANK": "1", "LOCAL_RANK": "1", "MASTER_ADDR": "m"}, "x", (8, 5, "m")),
        ({"WORLD_SIZE": "2", "RANK": "1", "MASTER_ADDR": "[FD00::1]"}, "x", (2, 1, "fd00::1")),
        ({"WORLD_SIZE": "2", "RANK": "1", "MASTER_ADDR": "localhost"}, "laptop", (2, 1, "localhost")),
        ({"MASTER_ADDR": "laptop"}, "laptop", (1, 0, "127.0.0.1")),
        (
            K8S | {"PET_STANDALONE": "", "PET_NNODES": "1:1", "PET_RDZV_BACKEND": "C10D"},
            "j-worker-0",
            (1, 0, "127.0.0.1"),
        ),
    ],
)
def test_documented_behaviour_beyond_the_cases(env, hostname, expected):
    assert shape(resolved(env, hostname)) == expected


@pytest.mark.parametrize(
    ("env", "hostname", "named"),
    [
        (
            K8S | {"JOB_COMPLETION_INDEX": "1", "PET_NNODES": "4", "MASTER_ADDR": "g-w-0-0.g"},
            "g-w-1-1",
            "PET_NODE_RANK",
        ),
        ({"CLUSTER_SPEC": json.dumps(SPEC | {"task": {"type": "workerpool2", "index": 0}})}, "x", "CLUSTER_SPEC"),
        ({"CLUSTER_SPEC": "[1"}, "x", "CLUSTER_SPEC"),
        ({"SM_HOSTS": '["algo-1"]', "SM_CURRENT_HOST": "algo-2"}, "x", "SM_HOSTS"),
        (STEP | {"SLURM_STEP_NODELIST": "n[4-"}, "x", "SLURM_STEP_NODELIST='n[4-'"),
        (TASKS | {"PET_NPROC_PER_NODE": "4"}, "x", "PET_NPROC_PER_NODE='4'"),
        ({"RANK": "1"}, "x", "WORLD_SIZE"),
        ({"WORLD_SIZE": "", "MASTER_ADDR": "m"}, "x", "WORLD_SIZE is set but empty"),
        ({"WORLD_SIZE": "2", "RANK": "0", "MASTER_ADDR": "m", "MASTER_PORT": "70000"}, "x", "MASTER_PORT='70000'"),
        ({"WORLD_SIZE": "2", "RANK": "0", "MASTER_ADDR": "10.0.0"}, "x", "MASTER_ADDR='10.0.0'"),
        ({"PET_NNODES": "1:4", "PET_RDZV_BACKEND": "static"}, "x", "PET_RDZV_BACKEND"),
        ({"PET_NUMA_BINDING": "node"}, "x", "has no --numa-binding"),
    ],
)
def test_unusable_environment_is_named(env, hostname, named):
    assert named in refusal(env, hostname)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_sagemaker_resource_file_sorts_as_the_toolkit_does(tmp_path, encoding):
    path = tmp_path / "opt/ml/input/config/resourceconfig.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"current_host": "algo-2", "hosts": [f"algo-{n}" for n in range(1, 11)]}), encoding)
    assert shape(resolved({}, root=tmp_path)) == (10, 2, "algo-1")
    path.write_text("")
    assert "resourceconfig.json is not valid JSON" in refusal({}, root=tmp_path)


@pytest.mark.parametrize("index", [{"JOB_COMPLETION_INDEX": "2"}, {}], ids=["indexed-job", "statefulset"])
def test_master_is_derived_from_the_pods_subdomain(tmp_path, index):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/hosts").write_text("192.0.2.9\tddp-2.svc1.ml.svc.cluster.local\tddp-2\n")
    assert shape(resolved(K8S | index | {"PET_NNODES": "3"}, "ddp-2", root=tmp_path)) == (3, 2, "ddp-0.svc1")


def test_volcano_hosts_file(tmp_path):
    (tmp_path / "etc/volcano").mkdir(parents=True)
    (tmp_path / "etc/volcano/w.host").write_text("j-w-0.j\nj-w-1.j\n")
    assert shape(resolved(K8S, "j-w-1", root=tmp_path)) == (2, 1, "j-w-0.j")


def test_an_index_with_no_size_or_master_trains_alone_and_says_so():
    plan = make_plan(K8S | {"JOB_COMPLETION_INDEX": "2"}, "sweep-2")
    assert plan.topology.nnodes_max == 1
    assert "trains alone" in plan.warnings[0].message


def test_loopback_hint_gives_the_operators_address():
    env = K8S | {"MASTER_ADDR": "j-master-0", "WORLD_SIZE": "2", "RANK": "1"}
    text = refusal(env, "j-worker-0", {"master_addr": "127.0.0.1"})
    assert "error[loopback-master]" in text and "MASTER_ADDR='j-master-0'" in text


def test_precedence_and_an_overridden_bad_value():
    env = {"WORLD_SIZE": "junk", "RANK": "0", "MASTER_ADDR": "m", "PET_NNODES": "2"}
    assert resolved(env)["nnodes_max"] == 2
    assert resolved(env | {"PTLAUNCH_NNODES": "3"})["nnodes_max"] == 3
    assert resolved(env | {"PTLAUNCH_NNODES": "3"}, options={"nnodes": "4"})["nnodes_max"] == 4


def test_standalone_overrides_a_batch_script_without_srun():
    assert resolved({"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "4"}, options={"standalone": "1"})["nnodes_max"] == 1


def test_misspelt_variable_gets_a_suggestion_and_a_service_link_does_not():
    plan = make_plan({"PTLAUNCH_JOIN_TIMOUT": "5", "PTLAUNCH_PORT": "tcp://192.0.2.1:80", "PET_NNODE": "2"})
    assert [w.hint for w in plan.warnings] == ["did you mean PTLAUNCH_JOIN_TIMEOUT?", "did you mean PET_NNODES?"]


def test_slurm_lists():
    assert expand_hosts("r[0-1]_b[09-10]x,z,a[3,1]") == ["r0_b09x", "r0_b10x", "r1_b09x", "r1_b10x", "z", "a3", "a1"]
    assert expand_hosts("n[9-11]") == ["n9", "n10", "n11"]
    assert expand_counts("2(x3),1") == [2, 2, 2, 1]


@pytest.mark.parametrize(
    ("name", "text", "limit"),
    [
        ("SLURM_STEP_NODELIST", "n[" + "1-99999," * 3000 + "1]", "100,000 nodes"),
        ("SLURM_STEP_NODELIST", "n" + "[1-99999]" * 3000, "100,000 nodes"),
        ("SLURM_STEP_NODELIST", "n[1-60000],m[1-60000]", "100,000 nodes"),
        ("SLURM_STEP_NODELIST", "n[" + "9" * 5000 + "]", "100,000 nodes"),
        ("SLURM_STEP_NODELIST", "n" * 50_000 + "[1-99999]", "253 characters"),
        ("SLURM_STEP_TASKS_PER_NODE", "2(x99999)," * 5000 + "2", "100,000 nodes"),
        ("SLURM_STEP_NUM_NODES", "2000000", "1,000,000"),
    ],
    ids=["repeated", "multiplied", "summed", "digits", "long-name", "tasks", "nodes"],
)
def test_absurd_slurm_values_are_refused_with_their_limit(name, text, limit):
    refused = refusal(STEP | {name: text})
    assert name in refused and "is not valid" in refused and limit in refused


@pytest.mark.parametrize("name", ["SM_HOSTS", "CLUSTER_SPEC"])
@pytest.mark.parametrize("depth", [33, 900, 100_000])
def test_deeply_nested_json_is_refused_with_its_limit(name, depth):
    assert f"{name} is nested more than 32 levels" in refusal({name: "[" * depth + "]" * depth})


@given(st.sampled_from(CASES), st.data())
def test_any_one_spoilt_variable_gives_a_plan_or_a_finding(case, data):
    name = data.draw(st.sampled_from(sorted(case["env"]) or ["RANK"]))
    text = data.draw(
        st.text(max_size=12) | st.sampled_from(["-1", "0", "[]", "{}", "null", "9" * 30, ",", "1:", "a:b"])
    )
    try:
        values = resolved(case["env"] | {name: text}, case["hostname"])
    except LaunchError as error:
        assert error.outcome.exit_code == 78 and error.finding.hint
    else:
        assert 0 <= (values["node_rank"] or 0) < values["nnodes_max"]
