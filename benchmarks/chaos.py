"""Puts a job through seeded faults: `python -m benchmarks.chaos [FAULTS] [SEED] [fixed] [OPTION...]`."""

import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks import harness
from tests.lab import scripts
from tests.lab.pods import elastic, pytorchjob
from tests.lab.processes import is_gone, patched, until

HARMLESS = ("pause", "freeze all", "stall a reader", "status storm")
"""These must not even restart the job."""
FAULTS = ("kill", "terminate", "unplug", "add", "replace the lead", "kill a worker", *HARMLESS)
VERDICTS = {
    "kill": ("node-lost", "node-lost"),
    "unplug": ("node-lost", "node-lost"),
    "replace the lead": ("node-lost", "node-lost"),
    "terminate": ("node-left", "terminated"),
    "kill a worker": ("failed", "worker-signal"),
}
"""How the attempt must end, and its cause's code."""
NODE_TIMEOUT = 3
LAUNCHER = patched("""
from ptlaunch.rollcall.lead import forming
from ptlaunch.workers import spawner
forming._LONGEST_BACK_OFF = 0.1
spawner._FOR_WARM_WORKERS = ()
""")
"""Otherwise every restart would soon wait for 30 s, and every new node import a compiler that this job never uses."""
MB_FOR_AN_ATTEMPT = 0.02
"""A launcher keeps 2 kB for each, and needs nearly ten times that while it writes its report."""
STORM = """
import glob, os
from concurrent.futures import ThreadPoolExecutor
from ptlaunch.agent import control
(folder,) = glob.glob(os.environ["TMPDIR"] + "/ptlaunch-run-*")
views = ThreadPoolExecutor(100).map(lambda n: control.ask(folder, ("check", "status", "stacks")[n % 3]), range(100))
for view in views:
    is_whole = view and all(node.state != "no answer" for node in view.nodes)
    print("whole" if is_whole else view and view.nodes)
"""
TRAINING = """
say("pid", os.getpid())
step = torch.tensor([int(open("checkpoint").read()) if rank == 0 and os.path.exists("checkpoint") else 0])
dist.broadcast(step, 0)
say("up", attempt, "of", world)
while True:
    step += 1
    total = torch.tensor([int(step), os.path.exists("finish")])
    dist.all_reduce(total)
    assert total[0] == int(step) * world
    if rank == 0:
        with open("ledger", "a") as ledger: ledger.write(f"{attempt} {int(step)} {world}\\n")
        with open("draft", "w") as draft: draft.write(str(int(step)))
        os.replace("draft", "checkpoint")
    if total[1]: break
    time.sleep(0.05)
dist.destroy_process_group()
"""


def hold_still(processes):
    for process in processes:
        process.suspend()
    time.sleep(1.5 * NODE_TIMEOUT)
    for process in processes:
        process.resume()


def delete(node):
    node.pod.delete()
    node.reader.kill()
    node.reader.wait()


class Chaos:
    """Of an elastic job."""

    def __init__(self, lab, seed, options=()):
        self.lab, self.dice, self.options, self.names = lab, random.Random(seed), options, itertools.count(1)
        (lab.folder / "job.py").write_text(scripts.GROUP + TRAINING)
        self._ledger, self._ledger_bytes = [], 0
        self.lead = self.start(0)
        self.witness = self.start(next(self.names))
        """Never harmed, so that it shows what a launcher accumulates."""
        self.others = [self.start(next(self.names))]

    def place(self, index):
        """A pod's name and variables."""
        return f"el-worker-{index}", elastic("2:4")

    def possible(self, fault):
        if fault == "add" and len(self.others) == 2:
            return "kill"
        return "add" if fault in ("kill", "terminate", "unplug") and not self.others else fault

    def after_a_departure(self):
        """The job goes on with fewer nodes."""

    def start(self, index):
        options = [f"--node-timeout={NODE_TIMEOUT}", "--rejoin-delay=0", "--max-restarts=10000", *self.options]
        name, env = self.place(index)
        env, pod = env | {"KUBERNETES_SERVICE_HOST": None}, self.lab.pod(name)
        os.mkfifo(log := pod.folder / "log")
        node = pod.run("sh", "-c", f'exec "$@" 2> {log}', "-", *LAUNCHER, *options, "job.py", **env)
        with open(node.err_path, "ab") as err:
            node.reader = subprocess.Popen(["grep", "--line-buffered", "-a", ".", log], stdout=err)
        return node

    @property
    def nodes(self):
        return [self.lead, self.witness, *self.others]

    def ledger(self):
        """The attempt, the step and the world's size, for each step so far."""
        with open(self.lab.folder / "ledger", "ab+") as file:
            file.seek(self._ledger_bytes)
            for line in file:
                if not line.endswith(b"\n"):  # it is still being written
                    break
                self._ledger.append(tuple(map(int, line.split())))
                self._ledger_bytes += len(line)
        return self._ledger

    def check_verdict(self, number, verdict):
        """`verdict` is how that attempt must have ended, and its cause's code and host."""

        def reported():
            attempts = json.loads(self.witness.report_path.read_text())["attempts"]
            return [attempt for attempt in attempts if attempt["attempt"] == number]

        until(self.witness.report_path.exists)
        (attempt,) = until(reported, lambda: repr(self.nodes))
        cause = attempt["cause"] or {}
        assert (attempt["ended"], cause.get("code"), cause.get("host")) == verdict, (attempt, verdict, self.nodes)

    def settle(self, after=-1):
        """Waits for fresh steps by all the nodes that are there, in an attempt later than `after`."""
        known = len(self.ledger())

        def trains():
            assert all(node.running for node in self.nodes), self.nodes
            return sum(attempt > after and world == len(self.nodes) for attempt, _, world in self.ledger()[known:]) > 2

        until(trains, lambda: repr(self.nodes))

    def strike(self, fault):
        attempt, fault = self.ledger()[-1][0], self.possible(fault)
        if fault == "add":
            self.others.append(self.start(next(self.names)))
        elif fault in HARMLESS:
            getattr(self, fault.replace(" ", "_"))()
            self.settle()
            assert self.ledger()[-1][0] == attempt, f"{fault} restarted the job: {self.nodes}"
            return fault
        elif fault == "kill a worker":
            victim = self.dice.choice(self.nodes)
            victim.pod.exec("sh", "-c", f"kill -9 {victim.says(r'pid ([0-9]+)')[-1]}")
        elif fault == "replace the lead":
            victim = self.lead
            victim.pod.crash()
            delete(victim)
            self.lead = self.start(0)
        else:
            victim = self.others.pop(self.dice.randrange(len(self.others)))
            if fault == "unplug":
                victim.pod.unplug()
            else:
                victim.signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
                assert victim.wait() != 0
            delete(victim)
            self.after_a_departure()
        self.settle(after=attempt)
        if fault in VERDICTS:
            self.check_verdict(attempt, (*VERDICTS[fault], victim.pod.name))
        return fault

    def pause(self):
        hold_still([self.dice.choice([self.lead, *self.others]).main])

    def freeze_all(self):
        hold_still([process for node in self.nodes for process in (node.main, *node.descendants())])

    def stall_a_reader(self):
        node = self.dice.choice(self.nodes)
        said = node.err.count("was not passed")
        node.reader.send_signal(signal.SIGSTOP)
        with open(os.open(node.pod.folder / "log", os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as log:
            until(lambda: not (log.write(b"\n" * 4096) or log.write(b"\n")))
        node.signal(signal.SIGUSR1)  # for which the launcher has a line to write
        node.pod.exec("ptlaunch", "status", "--check", "--pid=1").succeeds()
        self.settle()
        node.reader.send_signal(signal.SIGCONT)
        node.says("was not passed", said + 1)

    def status_storm(self):
        with ThreadPoolExecutor() as pool:
            storms = pool.map(lambda node: node.pod.exec("python", "-c", STORM), self.nodes)
        for storm in storms:
            assert storm.succeeds().out == "whole\n" * 100, f"{set(storm.out.splitlines())} {self.nodes}"

    def footprint(self):
        """Of the witness, while it trains."""
        launcher = self.witness.main
        descriptors = min(time.sleep(0.1) or launcher.num_fds() for _ in range(5))
        return {
            "MB": launcher.memory_info().rss / 1e6,
            "descriptors": descriptors,
            "processes": len(self.witness.descendants()),
        }

    def run(self, faults):
        self.settle()
        early, done = self.footprint(), Counter()
        for fault in faults:
            done[self.strike(fault)] += 1
            if done.total() % 100 == 0:
                print(f"{done.total()} faults: {self.footprint()}", flush=True)
        late, processes = self.footprint(), [process for node in self.nodes for process in node.descendants()]
        (self.lab.folder / "finish").touch()
        for node in self.nodes:
            node.succeeds(quietly=False)

        ledger = self.ledger()
        for (attempt, step, _), (next_attempt, next_step, _) in itertools.pairwise(ledger):
            # A step is done again only when its attempt ended between the ledger and the checkpoint.
            assert next_attempt >= attempt and next_step - step in ((1,) if next_attempt == attempt else (0, 1))
        attempts = self.witness.report["attempts"]
        assert ledger[0][1] == 1 and [a["attempt"] for a in attempts] == list(range(len(attempts)))
        assert sum(a["ended"] == "failed" for a in attempts) == done["kill a worker"]
        assert all(map(is_gone, processes)) and late["processes"] == early["processes"]
        assert late["descriptors"] <= early["descriptors"], (early, late)
        assert late["MB"] < early["MB"] + 2 + MB_FOR_AN_ATTEMPT * len(attempts), (early, late)
        return {"faults": dict(done), "attempts": len(attempts), "steps": ledger[-1][1], "before": early, "after": late}


class FixedChaos(Chaos):
    """Of three nodes. The last is replaced whenever it has gone."""

    def __init__(self, lab, seed, options=()):
        super().__init__(lab, seed, ("--survive-eviction", *options))

    def place(self, index):
        return f"bert-worker-{index - 1}" if index else "bert-master-0", pytorchjob(index, 3)

    def possible(self, fault):
        return "terminate" if fault == "add" else fault

    def after_a_departure(self):
        self.others.append(self.start(2))


def main(count="100", seed="1", *options):
    harness.begin()
    kind = FixedChaos if "fixed" in options else Chaos
    with harness.lab() as lab:
        chaos = kind(lab, int(seed), [option for option in options if option != "fixed"])
        print(chaos.run([chaos.dice.choice(FAULTS) for _ in range(int(count))]))


if __name__ == "__main__":
    main(*sys.argv[1:])
