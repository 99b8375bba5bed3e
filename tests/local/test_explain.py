import json
import re

import pytest

from ptlaunch.diagnosis.catalogue import PAGES
from ptlaunch.explain import logs
from tests.lab.processes import ROOT

HEALTHY, GUILTY = ((ROOT / f"tests/fixtures/{name}.log").read_text() for name in ("healthy-node", "guilty-node"))


def prefixed(prefix):
    return lambda text: "".join(prefix + line for line in text.splitlines(True)).encode()


@pytest.mark.quick
def test_the_cause_is_found_in_one_of_two_nodes_logs(start, tmp_path):
    for name, text in (("a.log", HEALTHY), ("b.log", GUILTY)):
        (tmp_path / name).write_text(text)
    cause = json.loads(start("ptlaunch", "explain", "--json", "a.log", "b.log").succeeds().out)["cause"]
    assert (cause["code"], cause["message"]) == ("worker-exception", "rank 1 in b.log raised ValueError: empty shard")
    assert cause["evidence"] == ["at train.py:6 in load_shard", "only symptoms: a.log lost its connection to a peer"]


def test_pods_interleaved_by_kubectl_prefix_on_standard_input(start, tmp_path):
    pods = [
        prefixed(f"[pod/{pod}/pytorch] ")(text).splitlines(True) for pod, text in (("m-0", HEALTHY), ("w-0", GUILTY))
    ]
    (tmp_path / "all").write_bytes(b"".join(line for n in range(99) for lines in pods for line in lines[n : n + 1]))
    assert "rank 1 in w-0 raised ValueError" in start("sh", "-c", "ptlaunch explain - < all").succeeds().out


def test_only_symptoms(start):
    process = start("ptlaunch", "explain", ROOT / "tests/fixtures/healthy-node.log")
    assert process.wait() == 1 and "only symptoms" in process.out


SURVIVED = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\nOSError: retrying\n'
FAILED = "E0101 api.py:1] failed (exitcode: {}) local_rank: 0 (pid: 9) of binary: python\n"
LAGGING = (
    "[c10d] The IPv6 network addresses of (master-0, 29500) cannot be retrieved (gai error: -2 - Name or service not"
    " known).\n"
)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (SURVIVED + FAILED.format(-9), "worker-signal"),
        (SURVIVED + FAILED.format(42), "worker-exit"),
        (
            SURVIVED.replace("OSError: retrying", "torch.OutOfMemoryError: CUDA out of memory.") + FAILED.format(1),
            "out-of-memory",
        ),
        ("ERROR: This might be caused by insufficient shared memory (shm).\n" + FAILED.format(-7), "shm-exhausted"),
        (SURVIVED + "Received 15 death signal, shutting down workers\n", "terminated"),
        (LAGGING * 3, "master-unresolvable"),
        (LAGGING + "step 1\n", None),
        ("ptlaunch: error[node-lost]: node 1 (w) was lost\n  why\n  hint: look\n", "node-lost"),
        ("", None),
    ],
)
def test_other_causes(text, code):
    reader = logs.Reader()
    reader.read("pod", text.splitlines())
    assert getattr(reader.conclusion()[0], "code", None) == code


def test_a_codes_page_and_a_misspelt_code(start):
    assert "headless Service" in start("ptlaunch", "explain", "master-unresolvable").succeeds().out.replace("\n", " ")
    start("ptlaunch", "explain", "node-lots").fails(2, "bad-setting", "did you mean node-lost?")


@pytest.mark.quick
def test_every_code_in_the_source_has_a_page():
    source = "".join(path.read_text() for path in (ROOT / "ptlaunch").rglob("*.py"))
    used = set(re.findall(r'(?:[Ff]inding|_blaming)\(\s*"([a-z-]+)"', source))
    assert len(used) > 20 and used <= set(PAGES)
