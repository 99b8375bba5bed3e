"""One node's workers with no processes: the real rules of `workers/`, told what probes and the kernel would say."""

import asyncio
import itertools
import signal
from types import SimpleNamespace

from ptlaunch.diagnosis.failure import verdict
from ptlaunch.host.processes import End
from ptlaunch.model.events import Events, Found
from ptlaunch.model.frames import Frame, Raised
from ptlaunch.model.host import MemoryState
from ptlaunch.model.plan import RUN_DIR_VARIABLE, Assignment
from ptlaunch.model.ranks import Group
from ptlaunch.model.readings import Given, Hello, Look, Reading, Update, World
from ptlaunch.report.console import render
from ptlaunch.supervisor.children import Launch
from ptlaunch.workers.failures import Failures
from ptlaunch.workers.interpreter import Interpreter
from ptlaunch.workers.log_folders import LogFolders
from ptlaunch.workers.machine import Machine
from ptlaunch.workers.probes import Probes
from ptlaunch.workers.ranks_here import RanksHere
from ptlaunch.workers.worker import Worker
from tests.unit.test_platforms import make_plan

PORT = 29500
HERE = (Frame("/app/train.py", 7, "step"),)
_NO_SUCH_PROCESS = 2**22 + 1
"""Above Linux's highest process id, in case a rule should signal one."""


def raised(kind, message="", frames=HERE):
    return Raised(kind, message, frames, first_line=message.partition("\n")[0])


class Node:
    def __init__(self, nproc=1, nnodes=1, node_rank=0, scan=None, **options):
        options = {name: str(value) for name, value in options.items()}
        self.plan = make_plan({}, options={"nproc_per_node": str(nproc)} | options, scan=scan)
        self.now = 100.0
        self.memory = MemoryState(oom_kills=0)
        self.warnings = []
        self.workers = []
        self._pids = itertools.count(_NO_SUCH_PROCESS)
        self._above, self._pythons, self._ends, self._worker_of = {}, set(), {}, {}
        is_python = self._pythons.__contains__
        self.machine = Machine(
            lambda: self.now, self._above.get, is_python, self._ends.get, lambda _: None, lambda: self.memory
        )
        events = Events("host", self._keep_warning)
        services = SimpleNamespace(
            plan=self.plan, events=events, machine=self.machine, probes=Probes(), spawner=SimpleNamespace(is_warm=False)
        )
        assignment = Assignment(0, node_rank, nnodes, "127.0.0.1", PORT, "run")
        self.ranks = RanksHere(services, assignment, self.workers, lambda _: None, lambda: None, lambda _: None)
        self.failures = Failures(self.plan, events, self.ranks.contradictions, self.machine, LogFolders())
        self.ranks.contradictions.expected = 1 if self.plan.decision.runs_per_node else nproc
        for local_rank in range(self.ranks.contradictions.expected):
            self._start_worker(node_rank * nproc + local_rank, nnodes * nproc, assignment)

    def _keep_warning(self, stamped):
        if isinstance(stamped.event, Found):
            self.warnings.append(render(stamped.event.finding))

    def _start_worker(self, rank, size, assignment):
        env = {"RANK": rank, "WORLD_SIZE": size, "NNODES": assignment.nnodes, RUN_DIR_VARIABLE: "/nonexistent"}
        env = {name: str(value) for name, value in env.items()} | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": f"{PORT}"}
        stand_in = SimpleNamespace(launch=Launch(["job"], env), stderr_inode=None, guard_too=lambda pid: None)
        worker = Worker(stand_in, assignment.node_rank, "host", self.plan.decision.runs_per_node, self.machine)
        worker.pid = next(self._pids)
        self._above[worker.pid] = []
        self._worker_of[worker.pid] = worker
        self.workers.append(worker)
        self.ranks.enrol(worker, dict(env), lambda rank: None)

    # What the probes say

    def python(self, under=None, of=0, **hello):
        """A Python that is worker `of` itself, or else a child of `under`, which is a worker's shell or a Python."""
        pid = next(self._pids) if under else self.workers[of].pid
        if under:
            self._above[pid] = [under.pid, *self._above[under.pid]]
            self._worker_of[pid] = self._worker_of[under.pid]
        self._pythons.add(pid)
        is_child = isinstance(under, Interpreter) and not under.hello.launcher
        python = Interpreter(Hello(0, pid, **{"is_child": is_child} | hello), pid, None, self.machine)
        self.ranks.connected(self._worker_of[pid], python)
        return python

    def torchrun(self, size, first=0, count=None):
        """A torchrun under the command's shell, and its ranks."""
        launcher = self.python(self.workers[0], launcher="torchrun")
        places = [Given(first + local, local, size) for local in range(count or size)]
        return launcher, [self.python(launcher, of_torchrun=True, given=place) for place in places]

    def tell(self, python, update):
        self.now += 1
        self.ranks.take(self._worker_of[python.pid], python, update)

    def trains(self, python, rank=None, size=None):
        """With a rank, it is in a world."""
        groups, world = ((), None) if rank is None else ((Group("0", 1),), World(rank, size))
        look = Look(HERE, groups=groups, has_begun=True, world=world)
        self.tell(python, Update(reading=Reading((1,) * len(groups), has_torch=True, look=look)))

    def says_goodbye(self, python, error=None, children=()):
        last = Reading(has_torch=python.has_torch, look=Look(world=python.world, groups=python.progress.sample.groups))
        self.tell(python, Update(reading=last, exiting=True, raised=error, children=tuple(children)))

    def takes_step(self, worker, step):
        """True if the process may go on, and False if it is held."""

        async def ask():
            asking = asyncio.ensure_future(self.ranks.consider(worker, step))
            await asyncio.sleep(0)
            return asking.done() and asking.result() is None

        return asyncio.run(ask())

    # What the kernel says

    def ends(self, python, status=None):
        """`status` is None if its parent takes it first."""
        self.now += 1
        python.connected = False
        self._ends[python.pid] = End(status)
        self.ranks.disconnected(self._worker_of[python.pid], python)

    def runs(self, python, error=None, status=None):
        """The Python ends in good order."""
        self.says_goodbye(python, error)
        self.ends(python, status)

    def kills_for_memory(self):
        self.memory = MemoryState(oom_kills=self.memory.oom_kills + 1, limit=2**30)
        return -signal.SIGKILL

    def exits(self, status, of=0, stderr=""):
        """A worker's own process exits."""
        worker = self.workers[of]

        async def tail(end=0):
            return stderr.encode(errors="surrogateescape")

        worker.stand_in.tail = tail
        worker.ended(status)
        if self.ranks.adoption:
            self.ranks.adoption.command_ended(status)
        asyncio.run(worker.read_stderr_tail(self.ranks.adopted, shares_its_log=False))
        self.failures.exited(worker, status, False, self.ranks.adopted, False)

    @property
    def outcome(self):
        return verdict.verdict(self.failures.all(), ()) if self.failures else None

    def failed(self, exit_code, code, *texts):
        said = render(self.outcome.cause)
        assert (self.outcome.exit_code, self.outcome.cause.code) == (exit_code, code), said
        assert all(text in said for text in texts), said
        return said
