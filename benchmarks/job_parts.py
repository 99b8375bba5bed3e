"""Seeded jobs, put together from parts, each with the command that runs it without ptlaunch.

A job is built so that its files and its marked lines, which begin with @, do not depend on timing.
"""

import random
import textwrap
from dataclasses import dataclass, field

WORK = """
import atexit, os, signal, subprocess, sys, threading, time
def say(text, stream=1): os.write(stream, f"@{{who}}{streams_mark} {{text}}\\n".encode())
def write(name, text):
    with open(f"{{name}}.{{who}}", "a") as file: file.write(f"{{text}}\\n")
def wait_for(condition):
    while not condition(): time.sleep(0.02)
def save(parts):
    for part in range(parts): write("checkpoint", part); time.sleep(0.25)
def is_running(rank):
    try: return open(f"/proc/{{open(f'sync/{{rank}}').read()}}/stat").read().rpartition(")")[2][1] != "Z"
    except OSError: return False
def work(rank, size, port=None):
    global who, kept
    who, kept = rank, []
    say(f"is one of {{size}}")
{body}
    with open(f"sync/new{{rank}}", "w") as file: file.write(str(os.getpid()))
    os.rename(f"sync/new{{rank}}", f"sync/{{rank}}")
    wait_for(lambda: all(os.path.exists(f"sync/{{other}}") for other in range(size)))
    if rank < size - 1:
        {others}
        return
    {before_the_end}
    {ending}
"""
WORLD = """
import torch, torch.distributed as dist
place = {"init_method": f"tcp://127.0.0.1:{port}", "rank": rank, "world_size": size} if port else {}
dist.init_process_group("gloo", **place)
total = torch.tensor([rank + 1]); dist.all_reduce(total); dist.barrier()
torch.manual_seed(rank); model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(5): model(torch.rand(4)).sum().backward(); optimizer.step()
write("weights", model.module.weight.tolist()); del model; __import__("gc").collect(); dist.barrier()
write("world", f"{dist.get_rank()} of {dist.get_world_size()} sums to {int(total)}"); dist.destroy_process_group()
"""
EFFECTS = {
    "lines": "for n in range(300): say(f'line {n}', 1 + n % 2)",
    "prints": "for n in range(50): print(f'@{rank} printed {n}\\n', end='', flush=True)",
    "shared-file": "with open('shared', 'a') as file: file.write(f'{rank}\\n')",
    "unclosed-file": "kept.append(open(f'unclosed.{rank}', 'w')); kept[-1].write('buffered')",
    "exit-handler": "atexit.register(write, 'at-exit', 'ran')",
    "finalizer": """
        class Lock:
            def __del__(self, rename=os.rename): rename(f"lock.{rank}", f"unlocked.{rank}")
        write("lock", ""); kept.append(Lock())""",
    "caught-exit": "try: sys.exit(1)\nexcept SystemExit: say('caught an exit')",
    "caught-exception": "try: 1 / 0\nexcept ZeroDivisionError: import traceback; traceback.print_exc()",
    "own-objects": """
        class Saver: sync, leave = os.fsync, sys.exit
        with open(f"synced.{rank}", "w") as file: Saver().sync(file.fileno())
        say(f"{type(sys.exit).__name__} {type(exit).__name__} {type(os.environ).__name__}")""",
    "own-module": "import bisect; say(bisect.__doc__)",
    "child": """
        code = "import os; print(len(os.listdir('/proc/self/task')), len(os.listdir('/proc/self/fd')))"
        say(subprocess.check_output([sys.executable, "-c", code], text=True).strip())""",
    "failing-child": "say(subprocess.run([sys.executable, '-c', '1 / 0']).returncode)",
    "helper-process": """
        import multiprocessing
        helper = multiprocessing.get_context("fork").Process(target=write, args=("helped", "yes"))
        helper.start(); helper.join()""",
    "detached-upload": """
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
        subprocess.Popen(["sh", "-c", f"sleep 3; echo sent > upload.{rank}"], **quiet)""",
}
EFFECTS_ON_A_FILE = {
    "long-lines": "for n in range(40): say(f'{n} ' + str(rank) * 70_000, 2)",
    "synced-log": "os.fsync(2); say('synced')",
    "non-blocking-log": "os.set_blocking(2, False)\nfor n in range(2000): say(f'{n} ' + '.' * 200, 2)",
}
ENDINGS = {
    "returns": "return",
    "exits-0": "sys.exit(0)",
    "leaves-0": "os._exit(0)",
    "exits-3": "sys.exit(3)",
    "raises": "raise ValueError('bad batch')",
    "raises-while-saving": "threading.Thread(target=save, args=[8]).start(); raise ValueError('bad batch')",
    "is-killed": "os.kill(os.getpid(), signal.SIGKILL)",
    "crashes": "os.abort()",
    "is-stopped": "open('sync/stop-me', 'w').close(); time.sleep(600)",
}
_SUCCEED = ("returns", "exits-0", "leaves-0")
WRAPPERS = {
    "none": None,
    "strict": "set -e\n{command}\necho '@wrapper goes on'",
    "exec": "exec {command}",
    "function": 'step() {{ {command}; }}\nstep || exit $?\necho "@wrapper is done"',
    "tee": "set -o pipefail\n{command} | tee /dev/null",
    "substitution": 'result=$({command}) || {{ echo "$result"; exit 1; }}\necho "$result"',
    "hides-the-status": "{command}\ntrue",
    "exit-trap": "trap 'echo cleaned >> trap' EXIT\n{command}",
}
_TORCHRUN = "torchrun --standalone --nproc-per-node {size} train.py"
LAUNCHERS = {
    "plain": _TORCHRUN,
    "module": "env A=1 python -m torch.distributed.run --nproc-per-node={size} train.py",
    "on-a-branch": f'if [ "${{{{GPUS:-2}}}}" -gt 1 ]; then {_TORCHRUN}; else python train.py; fi',
    "in-a-variable": "RUN='torchrun --nproc-per-node {size}'; $RUN train.py",
    "from-python": f'''python -c "import subprocess, sys; sys.exit(subprocess.call('{_TORCHRUN}', shell=True))"''',
    "hidden": "$(echo torchrun) --standalone --nproc-per-node {size} train.py",
}
_SPAWN = "(work, ({size}, 23456), nprocs={size}, start_method='{method}')"
SPAWNS = {
    "plain": f"mp.start_processes{_SPAWN}",
    "on-a-branch": f"os.mkdir('out'); mp.start_processes{_SPAWN} if len(sys.argv) else work(0, 1)",
    "after-helpers": f"mp.start_processes(abs, start_method='fork'); mp.start_processes{_SPAWN}",
    "hidden": f"getattr(mp, 'start_processes'){_SPAWN}",
}
EVAL = """
import os
print("@eval has", int(os.environ["LOCAL_RANK"]) if "RANK" in os.environ and "WORLD_SIZE" in os.environ else "no rank")
"""
LOGS = ("one-file", "appended-file", "two-files", "pipe")
_KINDS = {"python": 18, "per-node": 18, "entrypoint": 8, "workers": 22, "torchrun": 5, "launcher": 18, "spawn": 11}


@dataclass
class Job:
    parts: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    plain: list[str] = field(default_factory=list)
    """The command without ptlaunch."""
    launched: list[str] = field(default_factory=list)
    """What follows `ptlaunch`, or the image's ENTRYPOINT."""
    is_behind_the_entrypoint: bool = False
    log: str = ""
    is_stopped: bool = False
    """It gets SIGTERM from outside."""
    has_a_stop: bool = False
    """Some rank gets SIGTERM, from outside or for a peer's failure."""
    may_be_refused: bool = False


def generate(seed, number):
    return _Builder(random.Random(f"{seed} {number}")).build()


class _Builder:
    def __init__(self, dice):
        self._dice = dice
        self._job = Job()
        self._kind = self._note("kind", dice.choices(list(_KINDS), list(_KINDS.values()))[0])
        is_alone = self._kind in ("python", "per-node", "entrypoint")
        self._size = self._note("ranks", 1 if is_alone else dice.choice([1, 2, 2, 2, 3]))
        self._wrapper = self._pick("wrapper", ["none"] * 3 + list(WRAPPERS))
        self._job.log = self._pick("log", LOGS)

    def _note(self, subject, choice):
        self._job.parts.append(f"{subject}={choice}")
        return choice

    def _pick(self, subject, choices):
        return self._note(subject, self._dice.choice(list(choices)))

    def build(self):
        job = self._job
        job.files["worker.py"] = self._worker()
        job.files["bisect.py"] = "'The user has a module of this name.'\nfrom _bisect import *\nbisect = bisect_right"
        if self._kind in ("workers", "torchrun"):
            self._once_per_worker()
        elif self._kind == "launcher":
            self._with_a_launcher()
        elif self._kind == "spawn":
            self._with_a_spawn()
        else:
            self._alone()
        return job

    def _worker(self):
        job, dice = self._job, self._dice
        effects = EFFECTS | ({} if job.log == "pipe" else EFFECTS_ON_A_FILE)
        if self._wrapper in ("tee", "substitution"):  # their pipes cut long lines without ptlaunch too
            effects.pop("long-lines", None)
        body = [effects[self._note("effect", name)] for name in dice.sample(sorted(effects), dice.randint(1, 4))]
        if self._kind == "spawn" or (self._kind != "per-node" and self._size < 3 and dice.random() < 0.15):
            body.insert(0, self._note("joins", "a world") and WORLD)
        ending = self._pick("ending", [*_SUCCEED, *ENDINGS, "is-stopped"])
        job.is_stopped = ending == "is-stopped"
        is_seen_to_fail = ending not in _SUCCEED and self._wrapper != "hides-the-status"
        others_wait = self._size > 1 and (job.is_stopped or (is_seen_to_fail and dice.random() < 0.7))
        job.has_a_stop = job.is_stopped or others_wait
        if job.has_a_stop and (parts := self._pick("saves", [0, 2, 2, 26])):
            body.append(f"signal.signal(15, lambda *_: (signal.signal(15, signal.SIG_IGN), sys.exit(save({parts}))))")
        awaits_the_others = "wait_for(lambda: not any(map(is_running, range(size - 1))))"
        return WORK.format(
            body="\n".join(textwrap.indent(textwrap.dedent(part).strip(), "    ") for part in body),
            streams_mark="of{stream}" if self._wrapper in ("tee", "substitution") else "",  # which overtake each other
            others="time.sleep(600)" if others_wait else "pass",
            before_the_end="pass" if others_wait else awaits_the_others,
            ending=ENDINGS[ending],
        )

    def _wrapped(self, command, first_lines="", last_lines=""):
        if not (template := WRAPPERS[self._wrapper]) and not (first_lines or last_lines) and "=" not in command:
            return command.split()
        template = template or "{command}"
        last = f" && {last_lines}" if last_lines and self._wrapper in ("none", "exit-trap") else ""
        self._job.files["job.sh"] = f"{first_lines}\n{template.format(command=command)}{last}\n"
        return ["bash", "job.sh"]

    def _train_with_the_given_rank(self):
        place = "int(os.environ['RANK']), int(os.environ['WORLD_SIZE'])"
        self._job.files["train.py"] = f"import os, worker\nworker.work({place})\n"

    def _alone(self):
        job = self._job
        job.files["train.py"] = "import sys, worker\nfor path in sys.argv[1:]: print('@read', open(path).read())\n"
        job.files["train.py"] += "sys.stdout.flush(); worker.work(0, 1, 23456)\n"
        first_lines = "" if self._wrapper == "none" else "seq 3 >> data"
        job.plain = self._wrapped("python train.py", first_lines)
        if self._dice.random() < 0.3 and self._wrapper == "none":
            job.plain.append(self._note("argument", "/dev/fd/9"))
        job.is_behind_the_entrypoint = self._kind == "entrypoint"
        options = {"python": ["--"], "per-node": ["--per-node", "--"], "entrypoint": []}[self._kind]
        job.launched = [*options, *job.plain]

    def _once_per_worker(self):
        job = self._job
        self._train_with_the_given_rank()
        options = [f"--nproc-per-node={self._size}"]
        command = self._wrapped("python -u train.py", "" if self._wrapper == "none" else "echo $RANK >> started")
        job.plain = ["torchrun", *options, "--no-python", *command]
        job.launched = ["--", *job.plain] if self._kind == "torchrun" else [*options, "--", *command]

    def _with_a_launcher(self):
        self._train_with_the_given_rank()
        self._job.files["eval.py"] = EVAL
        form = self._pick("launcher", LAUNCHERS)
        self._job.files["launch.sh"] = LAUNCHERS[form].format(size=self._size) + "\n"
        later_step = "" if form == "hidden" else "python eval.py"
        self._by_itself(self._wrapped("bash launch.sh", "seq 3 >> data", later_step), form == "hidden")

    def _with_a_spawn(self):
        form, method = self._pick("spawn", SPAWNS), self._pick("method", ["fork"] * 5 + ["spawn"])
        spawn = SPAWNS[form].format(size=self._size, method=method)
        imports = "import os, sys, torch.multiprocessing as mp\nfrom worker import work"
        self._job.files["train.py"] = f"{imports}\nif __name__ == '__main__':\n    {spawn}\n"
        self._by_itself(self._wrapped("python train.py"), form == "hidden")

    def _by_itself(self, command, is_hidden):
        count = self._pick("count", [[], [], ["--nproc-per-node=2"]])
        self._job.plain, self._job.launched = command, [*count, "--", *command]
        self._job.may_be_refused = is_hidden and bool(count)
