"""One run of the user's command: the launcher's own child, and the Python processes under it."""

import asyncio
import contextlib
import signal
from collections.abc import Sequence

from ptlaunch.diagnosis.failure import stderr_tail
from ptlaunch.diagnosis.failure.stderr_tail import Stream
from ptlaunch.host import processes
from ptlaunch.model.plan import RUN_DIR_VARIABLE
from ptlaunch.model.ranks import RankView
from ptlaunch.model.readings import Update
from ptlaunch.supervisor import wrappers
from ptlaunch.supervisor.children import send_signal
from ptlaunch.supervisor.hold import Hold
from ptlaunch.supervisor.nonblocking import within
from ptlaunch.supervisor.standin_socket import StandIn
from ptlaunch.workers.interpreter import Interpreter
from ptlaunch.workers.machine import Machine
from ptlaunch.workers.rank import Rank

_WRAPPER_AFTER_A_FAILURE = 3.0
_WRAPPER_AFTER_A_SUCCESS = 0.5
"""How long a wrapper is given to follow its Python out."""
UNKILLABLE_AFTER = 5.0


class Worker(Rank):
    def __init__(self, stand_in: StandIn, node_rank: int, host: str, is_once_per_node: bool, machine: Machine) -> None:
        env = stand_in.launch.env
        base = RankView(
            rank=node_rank if is_once_per_node else int(env["RANK"]),
            node_rank=node_rank,
            host=host,
            pid=0,
            world_size=int(env["NNODES" if is_once_per_node else "WORLD_SIZE"]),
            phase="starting",
            store_addr=env["MASTER_ADDR"],
            store_port=int(env["MASTER_PORT"]),
            stands_for_its_node=is_once_per_node,
            log_file=machine.log_file(f"/proc/self/fd/{stand_in.launch.streams[2]}")
            if stand_in.launch.streams[2:]
            else None,
        )
        super().__init__(base, env[RUN_DIR_VARIABLE], machine)
        self.stand_in = stand_in
        self.gpu_mask = env.get("CUDA_VISIBLE_DEVICES")
        self.is_judged = False
        self.is_known_to_be_doomed = False
        self.has_trained = False
        """Some Python process under this worker has trained."""
        self.has_joined = False
        """The worker's main Python process has been in a world."""
        self._owed_signal: int | None = None
        self._hold: Hold | None = None
        self._signalled_scripts: list[int] = []
        self._owed_to_parents: dict[int, int] = {}
        self._heard_out = asyncio.Event()
        self._speaker_left_at = 0.0
        self._interpreters: list[Interpreter] = []
        """The Python processes that may turn out to be the rank. A wrapper can run several."""

    @property
    def is_unkillable(self) -> bool:
        return self.alive and self.killed_at is not None and self._clock() - self.killed_at >= UNKILLABLE_AFTER

    @property
    def interpreters(self) -> list[Interpreter]:
        return [*self._interpreters, *self.children]

    @property
    def leaving(self) -> bool:
        """Python is shutting down, or has just done so and its wrapper is about to follow."""
        if self.exiting_since is None:
            return False
        patience = _WRAPPER_AFTER_A_FAILURE if self.raised else _WRAPPER_AFTER_A_SUCCESS
        return self.probe is not None or self._clock() - self._speaker_left_at < patience

    # Events

    def check_if_heard_out(self) -> None:
        if not self.probe:
            self._heard_out.set()

    async def hear_out(self, longest: float) -> None:
        """Waits up to `longest` seconds for the probe's exit report."""
        with contextlib.suppress(asyncio.TimeoutError):
            await within(self._heard_out.wait(), longest)

    async def read_stderr_tail(self, adopted: Sequence[Rank], shares_its_log: bool) -> None:
        """Reads the end of its standard error, for itself and for the adopted ranks, which write there too."""
        stream = Stream.OF_A_LAUNCHER if adopted else Stream.SHARED if shares_its_log else Stream.OWN
        tail = await self.stand_in.tail()
        for rank in (self, *adopted):
            end, has_an_exit_code = rank.log_end, (rank.status or 0) > 0 and not rank.crash
            if stream is not Stream.OWN and has_an_exit_code and end and end.inode == self.stand_in.stderr_inode:
                until_its_end = await self.stand_in.tail(end.size) if end.size else b""
                rank.stderr_tail = stderr_tail.read(until_its_end, rank.rank, Stream.SHARED_UNTIL_ITS_END)
            else:
                rank.stderr_tail = stderr_tail.read(tail, rank.rank, stream)

    def connected(self, python: Interpreter) -> None:
        if python.is_child:
            self.children.append(python)
            return
        if not self.probe or python.pid == self.python_pid:
            self._follow(python)
        self._interpreters.append(python)

    def disconnected(self, python: Interpreter) -> None:
        if python is self._speaker:
            self._speaker_left_at = self._clock()
        (self.children if python.is_child else self._interpreters).remove(python)
        if python.is_child and python.progress.sample.inits:
            self._changed_phase()

    def take(self, python: Interpreter, update: Update) -> None:
        inits = python.progress.sample.inits
        python.take(update)
        self.has_trained |= python.progress.sample.trains
        self.has_joined |= not python.is_child and python.world is not None
        if python.is_child and python.progress.sample.inits != inits:
            self._changed_phase()
        if not python.is_child and python is not self._speaker and update.reading and self._takes_over(python, update):
            self._follow(python)
        self._take_exit_report(python, update)

    def _takes_over(self, python: Interpreter, update: Update) -> bool:
        """True if this Python is now to be taken for the rank.

        Of several under a wrapper, that is the one that trains or fails.
        """
        if self.sample.phase != "starting":
            return False
        vacant = not (self.probe or self.raised)
        return vacant or update.raised is not None or python.progress.sample.phase != "starting"

    def _candidates(self) -> list[Interpreter]:
        """The interpreters that may be the rank: all of them, until one has shown that it trains."""
        return [python for python in self._interpreters if python is self._speaker or self.sample.phase == "starting"]

    # Orders

    def poll(self) -> None:
        for python in self._candidates():
            python.poll()
        if self.sample.phase == "starting":  # the script may be spawning the real ranks
            for child in self.children:
                if not child.progress.sample.trains or child.progress.sample.inits:
                    child.poll()
        if self.alive:
            self.progress.tick(self._clock())

    def stop(self, number: int) -> None:
        if not self.signalled:
            self._owed_signal = number
            self.continue_stopping()

    def continue_stopping(self) -> None:
        """Sends the signal that is owed.

        A rank that is already exiting is spared, since its own status may be the cause.
        """
        if self._hold:
            if self._owed_to_parents and all(map(wrappers.has_ended, self._signalled_scripts)):
                self._hold.release(self._owed_to_parents)
                self._owed_to_parents = {}
        elif self._owed_signal and self.alive and self.pid and not self.leaving:
            targets = self._targets()
            parents = wrappers.shells_above(targets, self.pid)
            if spawned := self._spawned_ranks(self._owed_signal):
                targets, parents = spawned, [*targets, *parents]
            self._signalled_scripts = targets
            self._owed_to_parents = dict.fromkeys(parents, self._owed_signal)
            self._hold = Hold([*targets, *parents])
            self._hold.add(parents)
            self.note_signal()
            for pid in targets:
                send_signal(pid, self._owed_signal)
                send_signal(pid, signal.SIGCONT)

    def _spawned_ranks(self, number: int) -> list[int]:
        """The children that train in the script's place, unless it handles this signal and so stops them itself.

        They get the signal first, since torch interrupts them when the script dies.
        """
        if self.has_joined or any(processes.catches(pid, number) for pid in self._targets()):
            return []
        return [child.pid for child in self.children if child.joining]

    def kill(self) -> None:
        self.killed_at = self._clock()
        send_signal(self.pid, signal.SIGKILL, group=True)

    def pass_on(self, number: int) -> bool:
        """Passes a signal to the script, or else to a wrapper that traps it. False if neither has a handler."""
        targets = self._targets()
        takers = [pid for pid in targets if processes.catches(pid, number) is not False]
        if not takers:
            # With a trap on EXIT, bash catches every fatal signal only to die of it. Nobody traps SIGVTALRM.
            shells = wrappers.shells_above(targets, self.pid)
            takers = [x for x in shells if processes.catches(x, number) and not processes.catches(x, signal.SIGVTALRM)]
        for pid in takers:
            send_signal(pid, number)
        return bool(takers)

    def _targets(self) -> list[int]:
        """Where a signal for this rank goes: the script itself, and neither its wrapper nor its children."""
        pids = list(dict.fromkeys(python.pid for python in self._candidates()))
        return pids or wrappers.pythons_under(self.pid) or [self.pid]
