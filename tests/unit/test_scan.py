"""What the text of a command shows, and how often it then runs."""

import os
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptlaunch.model.host import Gpus
from ptlaunch.model.plan import ENTRYPOINT_VARIABLE, Rule
from ptlaunch.plan import torchrun
from ptlaunch.plan.scan import commands
from ptlaunch.probe import launchers
from tests.unit.test_platforms import make_plan


def scan_of(command, files=None, **environ):
    files = {name: text if isinstance(text, bytes) else text.encode() for name, text in (files or {}).items()}
    return commands.scan(shlex.split(command), environ, lambda name: files.get(os.path.normpath(name)))


def of_script(text, args="", **environ):
    return scan_of(f"bash run.sh {args}", {"run.sh": text, "inner.sh": "torchrun x.py"}, **environ)


@pytest.mark.parametrize(
    ("command", "launcher"),
    [
        ("uv run torchrun x.py", "torchrun"),
        ("uv run --frozen --with deepspeed --project /app torchrun x.py", "torchrun"),
        ("uv run -m torch.distributed.run x.py", "torchrun"),
        ("env -u B A=1 /opt/bin/torchrun x.py", "torchrun"),
        ("conda run -n train --no-capture-output python -m torch.distributed.launch x.py", "torchrun"),
        ("timeout -k 5 2h nice -n 5 taskset -c 0-7 deepspeed x.py", "deepspeed"),
        ("nsys profile -o out accelerate launch --multi_gpu x.py", "accelerate launch"),
        ("tune run --nproc_per_node 2 recipe --config c", "tune run"),
        ("bash -e -o pipefail -c 'cd /app && torchrun x.py 2>&1 | tee log'", "torchrun"),
        ("""sh -lc 'exec "$@"' - torchrun x.py""", "torchrun"),
        ("llamafactory-cli train x.yaml", "llamafactory-cli"),
        ("env A=1 swift sft --model m", "swift"),
        ("axolotl train x.yaml", "axolotl"),
        ("swift build", None),
        ("llamafactory-cli --help", None),
        ("tune run recipe --config c", None),
        ("uv run --with deepspeed python x.py", None),
        ("python x.py --launcher torchrun x.py", None),
        ("accelerate env", None),
        ("torchrun --help", None),
        ("ptlaunch status", None),
    ],
)
def test_commands(command, launcher):
    assert scan_of(command).launcher == launcher


@pytest.mark.parametrize(
    "text",
    [
        'set -e\necho preparing\npython prepare.py\ntorchrun \\\n  --nproc_per_node=${N:-2} \\\n x.py "$@"\necho done',
        "\ufeff#!/bin/bash\r\nOMP_NUM_THREADS=1 torchrun x.py > log 2>&1 &\r\nwait\r\n",
        "for lr in 1 2; do torchrun x.py --lr $lr || exit 1; done",
        "until torchrun x.py; do sleep 5; done",
        'if [[ $N -gt 1 && -n "$A" ]]; then torchrun x.py; else deepspeed x.py; fi',
        "case $1 in\n a|b) torchrun a.py;;\n *) python usage.py; exit 2;;\nesac",
        'RUN="python -m torch.distributed.run --nnodes $(wc -l < hosts)"\nRUN="$RUN x.py"\neval "$RUN"',
        'cmd=(\n torchrun # the launcher\n --nnodes 2\n)\ncmd+=(x.py)\n"${cmd[@]}"',
        "${LAUNCHER:-torchrun} x.py",
        'function train() { torchrun "$@"; }\nmain() {\n train x.py\n}\nmain "$@"',
        "cat > x.py <<'EOF'\nprint(\"it's (\")\nEOF\ntorchrun x.py",
        "while [ $# -gt 0 ]; do case $1 in -h) echo usage; exit 0;; esac; shift; done\nbash inner.sh",
        "(source inner.sh)",
        'echo "$(date "+%F (%T)")" `hostname` $((1 + (2))) ${#A}; torchrun x.py',
        'if [ -n "$OWN" ]; then torchrun x.py; else python x.py; fi',
        '[ -z "$RANK" ] && exec torchrun x.py\n./train',
        "case $MODE in multi) torchrun x.py;; esac; python x.py",
        'RUN=python\nif [ "$N" -gt 1 ]; then RUN="torchrun --nproc_per_node $N"; fi\n$RUN x.py',
        "unused() { torchrun x.py; }\npython x.py",
        "go() { $RUN x.py; }\nRUN=torchrun; go",
        'retry() { "$@" || "$@"; }; retry torchrun x.py',
        "python x.py; exit\ntorchrun x.py",
        'result="$(torchrun x.py)"',
        "result=`command torchrun x.py`",
        "trap 'torchrun x.py' EXIT",
        "# it sets $LOCAL_RANK\ntorchrun x.py",
        "export LOCAL_RANK=0; echo $LOCAL_RANK; torchrun x.py",
        "torchrun \\\r\n x.py\r\n",
    ],
)
def test_a_script_with_a_launcher_on_any_branch(text):
    assert of_script(text).launcher == "torchrun"


@pytest.mark.parametrize(
    "text",
    [
        "# torchrun x.py\npython x.py # or torchrun x.py",
        "echo 'use; torchrun x.py' \"or && torchrun x.py\"; python x.py",
        "which torchrun; command -v torchrun && echo yes; torchrun --help; python x.py",
        "cat <<EOF\ntorchrun x.py\nEOF\npython x.py",
        "case $1 in torchrun|deepspeed) python x.py;; esac",
        "pip install deepspeed torch; python x.py",
        "if [ $LOCAL_RANK = 0 ]; then torchrun serve.py; fi; python x.py",
        'if [ "${LOCAL_RANK:-0}" = 0 ]; then bash inner.sh; fi; python x.py',
        "export LOCAL_RANK=${LOCAL_RANK:-0}; torchrun serve.py",
        "again() { again; }; again; torchrun 'x.py",
    ],
)
def test_a_script_with_none_or_that_is_a_worker(text):
    assert of_script(text).launcher is None


@pytest.mark.parametrize(
    "text",
    [
        '. "$(dirname "$0")/common.sh"',
        'HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"; source "$HERE/common.sh"',
        'ROOT=$(realpath "$(dirname "$0")/.."); bash "$ROOT/scripts/common.sh"',
        'cd "$(dirname "$0")"; ./common.sh',
        'cd "${0%/*}/more"; bash go.sh',
    ],
)
def test_a_script_that_is_named_by_a_computed_path(text):
    files = {"scripts/run.sh": text, "scripts/common.sh": "torchrun x.py", "scripts/more/go.sh": "torchrun x.py"}
    assert scan_of("bash scripts/run.sh", files).launcher == "torchrun"


def test_a_command_that_cannot_be_watched_is_told_why_it_runs_for_each_gpu():
    plan = make_plan({ENTRYPOINT_VARIABLE: "1"}, scan=scan_of("make prep"), gpus=Gpus(visible=4))
    assert any("it runs make, which is not Python (--per-node runs it once)" in note for note in plan.notes)


def test_the_environment_and_the_arguments_decide():
    assert of_script("${LAUNCHER:-torchrun} x.py", LAUNCHER="python").launcher is None
    assert of_script('echo up; exec "$@"', "torchrun x.py").launcher == "torchrun"
    assert scan_of("sh -c 'cd app; ./go'", {"app/go": "#!/usr/bin/env bash\ntorchrun x.py"}).launcher == "torchrun"


WORK = "import torch.distributed as dist\ndef work(rank): dist.init_process_group('gloo')\n"


@pytest.mark.parametrize(
    ("text", "launcher"),
    [
        ("import torch.multiprocessing as mp\nif __name__ == '__main__':\n mp.spawn(work, nprocs=2)", "mp.spawn"),
        ("import sys, torch\ndef main():\n return torch.multiprocessing.spawn(work)\nsys.exit(main())", "mp.spawn"),
        ("import subprocess, sys\nsubprocess.run([sys.executable, '-m', 'torch.distributed.run', a])", "torchrun"),
        (
            "import os\nif a: os.system(f'torchrun {x}')\nelse:\n from torch.distributed.run import main; main()",
            "torchrun",
        ),
        ("from torch.multiprocessing import spawn\nif a: spawn(work)\nelse: work(0)", "mp.spawn"),
        ("import torch\ndef main():\n if a: return train()\n torch.multiprocessing.spawn(work)\nmain()", "mp.spawn"),
        ("import torch\ndef unused(): torch.multiprocessing.spawn(work)\nwork(0)", "mp.spawn"),
        ("import multiprocessing\nmultiprocessing.get_context('spawn').Process(target=work)", "multiprocessing"),
        ("import torch, functools\nf = functools.partial(work)\ntorch.multiprocessing.spawn(fn=f)", "mp.spawn"),
        ("import subprocess\ncommand = ['torchrun'] + options\nsubprocess.check_call(command)", "torchrun"),
        ("import os\nos.execvp('deepspeed', ['deepspeed', *rest])", "deepspeed"),
        ("import torch\ndef export(i): pass\nwork(0)\ntorch.multiprocessing.spawn(export)", None),
        ("import torch\ndef export(i): model.work()\ntorch.multiprocessing.spawn(export)", None),
        ("import torch, lib\ntorch.multiprocessing.spawn(lib.train)", None),
        ("import torch, os\nif 'LOCAL_RANK' not in os.environ: torch.multiprocessing.spawn(work)", None),
        ("import os\nif os.getenv('LOCAL_RANK') == '0': os.system('torchrun serve.py')", None),
        (
            "import os, torch\ndef run(i): os.environ['LOCAL_RANK'] = str(i); work(os.environ['LOCAL_RANK'])\n"
            "torch.multiprocessing.spawn(run)",
            "mp.spawn",
        ),
        ("'''Run it with torchrun, or mp.spawn(work).'''\nimport torch.distributed.run", None),
        ("import gevent\ngevent.spawn(work)", None),
        ("def (", None),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_python_scripts(text, launcher, encoding):
    assert scan_of("python -u x.py", {"x.py": (WORK + text).encode(encoding)}).launcher == launcher


@pytest.mark.parametrize("command", ["python app/x.py", "sh -c 'cd app; python -m x'"])
@pytest.mark.parametrize(("function", "launcher"), [("engine.run", "mp.spawn"), ("engine.prepare", None)])
def test_the_modules_beside_a_script_are_followed(command, function, launcher):
    files = {
        "app/x.py": f"import torch\nfrom lib import engine\ntorch.multiprocessing.spawn({function})",
        "app/lib/engine.py": "from .set_up import work\ndef run(i): work(i)\ndef prepare(i): pass",
        "app/lib/set_up.py": f"{WORK}import os\ndef unused(): os.system('torchrun x.py')",
    }
    assert scan_of(command, files).launcher == launcher


NEEDS_A_RANK = "import os\nshard = os.environ['RANK']"


@pytest.mark.parametrize(
    ("text", "train", "launcher"),
    [
        ("python train.py; for c in $SAVED; do torchrun eval.py $c; done", NEEDS_A_RANK, None),
        ("python train.py; for c in $SAVED; do torchrun eval.py $c; done", WORK, "torchrun"),
        ("python train.py; torchrun eval.py", NEEDS_A_RANK, "torchrun"),
        ("if [ $N ]; then torchrun train.py; else python train.py; fi", NEEDS_A_RANK, "torchrun"),
    ],
    ids=["no-world-could-show-it", "a-world-will", "it-always-launches", "it-launches-that-script"],
)
def test_a_script_that_needs_a_rank_beside_a_launcher(text, train, launcher):
    assert scan_of("bash run.sh", {"run.sh": text, "train.py": train}).launcher == launcher


@pytest.mark.parametrize(
    ("arguments", "workers", "runs_once"),
    [("devices=2", 1, True), ("devices=2", 2, False), ("devices=2, num_nodes=n", 1, False), ("devices=-1", 1, False)],
)
def test_lightning_runs_once_if_it_would_refuse_the_planned_world(arguments, workers, runs_once):
    seen = scan_of("python x.py", {"x.py": f"import lightning as L\nL.Trainer({arguments}).fit(m)"})
    plan = make_plan({"PET_NPROC_PER_NODE": str(workers)}, scan=seen)
    assert plan.launching.script_starts_ranks == runs_once


@pytest.mark.parametrize(
    ("options", "env", "runs_once"),
    [
        ({}, {}, True),
        ({"per_worker": "1"}, {}, False),
        ({}, {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "1", "MASTER_ADDR": "m"}, False),
    ],
    ids=["default", "forced", "one-task-per-worker"],
)
def test_what_overrules_it(options, env, runs_once):
    plan = make_plan(env, options=options, scan=scan_of("uv run torchrun x.py"))
    assert plan.launching.script_starts_ranks == runs_once


@pytest.mark.parametrize(
    ("command", "is_only_tools"),
    [
        ("sleep infinity", True),
        ("/usr/sbin/sshd -De", True),
        ("env A=1 jupyter-lab --ip 0.0.0.0", True),
        ("python -m tensorboard.main --logdir x", True),
        ("bash -c 'service ssh start && tail -f /dev/null'", True),
        ("sh -c 'trap : TERM; while true; do sleep 30; done & wait'", True),
        ("bash -l", True),
        ("python", True),
        ("bash -c 'sleep 5; python x.py'", False),
        ("bash -c 'nvidia-smi; ./train'", False),
        ("bash -c 'jupyter lab & torchrun x.py'", False),
        ("bash -c 'echo $RANK'", False),
        ("python tail.py", False),
        ("python sleep", False),
        ("./top", False),
        ("bash -c 'cat run.sh | bash'", False),
        ("bash -c 'ls; python < x.py'", False),
        ("bash -c 'ls; python - <<E\nimport x\nE'", False),
        ("bash -c 'mkdir out; a=$(python x.py)'", False),
        ("bash -c 'ls; echo `./train`'", False),
        ("bash -c 'ls; command python x.py'", False),
        ("bash -c 'ls; $TRAIN'", False),
        ("bash -c 'ls; eval \"$(cat x)\"'", False),
        ("bash -c 'ls; source absent.sh'", False),
        ("bash -c 'ls | xargs python x.py'", False),
        ("bash -c 'touch $RANK'", False),
        ("tmux new 'python x.py'", False),
        ("jupyter nbconvert --execute x.ipynb", False),
    ],
)
def test_what_is_plainly_not_training(command, is_only_tools):
    assert scan_of(command).is_only_tools == is_only_tools


@pytest.mark.parametrize(
    ("command", "env", "is_lent"),
    [
        ("python x.py --dist-url tcp://m:23456", {}, True),
        ("accelerate launch --main_process_port 23456 x.py", {}, True),
        ("bash -c 'MASTER_PORT=23456; python x.py'", {}, True),
        ("python x.py dist.port=23456", {}, True),
        ("python x.py", {"DIST_URL": "tcp://m:23456"}, True),
        ("python x.py", {"PTLAUNCH_STORE_PORT": "23456"}, True),
        ("deepspeed x.py", {"MASTER_PORT": "29500"}, True),
        ("deepspeed x.py", {}, False),
        ("python x.py --seed 23456 --port 234567", {}, False),
        ("python x.py --port 23456", {"PTLAUNCH_STORE_PORT": "4000"}, False),
        ("python x.py --port 23456", {"PET_NNODES": "1:2"}, False),
        ("python x.py", {"PET_RDZV_ENDPOINT": "m:23456"}, False),
    ],
)
def test_who_gets_the_master_port(command, env, is_lent):
    env = {"MASTER_ADDR": "m", "MASTER_PORT": "23456", "RANK": "1", "WORLD_SIZE": "2"} | env
    assert make_plan(env, scan=scan_of(command)).lends_master_port == is_lent


@pytest.mark.parametrize(
    ("args", "others_are_told", "is_alone"),
    [
        ("--standalone x.py", False, True),
        ("--nnodes 1 x.py", False, True),
        ("--nnodes=2 x.py", True, False),
        ("x.py --standalone", False, False),
        ("--nproc-per-node 1 x.py", True, True),
    ],
)
def test_a_torchrun_that_keeps_to_its_node_loses_its_place_in_the_job(args, others_are_told, is_alone):
    environ = {"PET_NNODES": "2", "PET_NODE_RANK": "1"}
    launchers.leave_alone_if_meant(args.split(), others_are_told, environ)
    assert bool(environ) != is_alone


@pytest.mark.parametrize(
    ("command", "text", "options", "rule"),
    [
        ("python x.py", "import torch", {}, Rule.UNTIL_IT_ASKS),
        ("sh -c 'mkdir out && python x.py'", "import os; os.system('tar xf a')", {}, Rule.UNTIL_IT_ASKS),
        ("sh -c 'PYTHONPATH=.:$PYTHONPATH python x.py'", "", {}, Rule.UNTIL_IT_ASKS),
        ("python x.py", "import subprocess; subprocess.run(['ffmpeg', name])", {}, Rule.UNTIL_IT_ASKS),
        ("sh -c 'python - <<E\nimport x\nE'", "", {}, Rule.UNTIL_IT_ASKS),
        ("python x.py", "import lightning; lightning.Trainer(devices=1)", {}, Rule.STARTS_RANKS),
        ("python x.py", "import lightning; lightning.Trainer(devices=1)", {"nproc_per_node": "2"}, Rule.ANYTHING_ELSE),
        ("python x.py", "import os; env = dict(os.environ); env.get('RANK')", {}, Rule.ANYTHING_ELSE),
        ("sh -c 'python -I - <<E\nimport x\nE'", "", {}, Rule.ANYTHING_ELSE),
        ("python x.py", "", {"nproc_per_node": "2"}, Rule.ANYTHING_ELSE),
        ("python x.py", "", {"nproc_per_node": "auto"}, Rule.UNTIL_IT_ASKS),
        ("python x.py", "", {"per_worker": "1"}, Rule.AS_TOLD),
        ("python x.py", "", {"no_probe": "1"}, Rule.ANYTHING_ELSE),
        ("python x.py", NEEDS_A_RANK, {}, Rule.ANYTHING_ELSE),
        ("python x.py", WORK, {}, Rule.ANYTHING_ELSE),
        ("python x.py", "import torch; torch.distributed.init_process_group(**place)", {}, Rule.UNTIL_IT_ASKS),
        ("python x.py", "import subprocess; subprocess.run(['./trainer'])", {}, Rule.ANYTHING_ELSE),
        ("python -I x.py", "", {}, Rule.ANYTHING_ELSE),
        ("env -i python x.py", "", {}, Rule.ANYTHING_ELSE),
        ("sh -c 'PYTHONPATH=. python x.py'", "", {}, Rule.ANYTHING_ELSE),
        ("sh -c 'python x.py $LOCAL_RANK'", "", {}, Rule.ANYTHING_ELSE),
        ("./trainer", "", {}, Rule.ANYTHING_ELSE),
    ],
)
def test_behind_the_entrypoint_only_what_can_be_watched_starts_once(command, text, options, rule):
    facts = {"options": options, "scan": scan_of(command, {"x.py": text}), "gpus": Gpus(visible=4)}
    assert make_plan({ENTRYPOINT_VARIABLE: "1"}, **facts).decision.rule is rule
    assert make_plan({}, **facts).decision.rule is not Rule.UNTIL_IT_ASKS


@pytest.mark.parametrize(
    ("gpus", "options", "runs_once"),
    [(0, {}, True), (1, {}, True), (4, {}, False), (1, {"nproc_per_node": "1"}, False)],
)
def test_behind_the_entrypoint_one_worker_leaves_the_number_of_devices_to_lightning(gpus, options, runs_once):
    seen = scan_of("python x.py", {"x.py": "import lightning; lightning.Trainer(**config)"})
    plan = make_plan({ENTRYPOINT_VARIABLE: "1"}, options=options, scan=seen, gpus=Gpus(visible=gpus))
    assert plan.decision.runs_per_node == runs_once


def environment_of(text, env, **options):
    files = {
        "run.sh": text,
        "needs.py": NEEDS_A_RANK,
        "needs_and_spawns.py": f"{NEEDS_A_RANK}\n{WORK}import torch\ntorch.multiprocessing.spawn(work)",
        "spawns.py": f"{WORK}import torch\ntorch.multiprocessing.spawn(work)",
    }
    plan = make_plan(env, options=options, scan=scan_of("bash run.sh", files, **env))
    return plan.launching.environment(plan, torchrun.planned_assignment(plan))


TWO_NODES = {"PET_NNODES": "2", "PET_NODE_RANK": "1", "MASTER_ADDR": "m"}


@pytest.mark.parametrize(
    ("text", "env", "given"),
    [
        ("torchrun x.py; python eval.py", {}, (None, None)),
        ("torchrun x.py; python eval.py", TWO_NODES, (None, None)),
        ("torchrun --node-rank ${RANK:-0} x.py", {}, (None, None)),
        ("torchrun --node-rank ${RANK:-0} x.py", TWO_NODES, ("1", "2")),
        ("torchrun --nnodes $WORLD_SIZE x.py", {}, ("0", "1")),
        ("python needs.py; torchrun x.py", {}, ("0", "1")),
        ("if [ $N ]; then torchrun needs.py; else python needs.py; fi", {}, (None, None)),
        ("python spawns.py", {}, (None, None)),
        ("python needs_and_spawns.py", {}, ("0", "1")),
        ("python spawns.py", TWO_NODES, ("1", "2")),
        ("torchrun x.py", {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "m"}, ("1", "2")),
        ("torchrun x.py", TWO_NODES | {"RANK": "1", "WORLD_SIZE": "8", "PET_NPROC_PER_NODE": "4"}, ("1", "8")),
    ],
)
def test_a_command_that_runs_once_gets_a_rank_only_if_it_had_one_or_wants_one(text, env, given):
    variables = environment_of(text, env)
    assert (variables.get("RANK"), variables.get("WORLD_SIZE")) == given


def test_torchruns_own_options_reach_the_one_inside():
    env = {"PET_TEE": "3", "PET_RDZV_ID": "run7", "PET_MAX_RESTARTS": "2"}
    variables = environment_of("torchrun x.py", env, log_dir="logs", shutdown_timeout="2m")
    passed = [
        variables.get(f"PET_{name}") for name in ("TEE", "RDZV_ID", "LOG_DIR", "SHUTDOWN_TIMEOUT", "MAX_RESTARTS")
    ]
    assert passed == ["3", "run7", "logs", "120", None]


KEYWORDS = ["if", "then", "elif", "else", "fi", "case", "in", "esac", "for", "while", "do", "done"]
PIECES = [*KEYWORDS, *"{}()|;&\n'\"`\\E>#=", ";;", "()", "&&", "||", "$(", "${", "<<E"]


@given(
    st.lists(
        st.sampled_from([*PIECES, "a=", "$a", '"$@"', "eval", "exec", "exit", "bash", "-c", "run.sh", "env", "''"])
    )
)
def test_no_script_raises(pieces):
    assert of_script(" ".join(pieces)).launcher is None
