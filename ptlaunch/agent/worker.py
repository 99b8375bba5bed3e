"""One rank on this node: its process, and what its probe has said."""

import asyncio
import contextlib
import os
import re
import signal
from dataclasses import replace

from ptlaunch.host import processes
from ptlaunch.model import phrases
from ptlaunch.model.ranks import (
    WAITING_PHASES,
    ExitCall,
    Frame,
    InitCall,
    Phase,
    Raised,
    RankView,
    Sample,
    Thread,
    Update,
    users_frame,
)
from ptlaunch.probe.reporter import STACK_SIGNAL
from ptlaunch.rollcall.timing import within
from ptlaunch.supervisor import wrappers
from ptlaunch.supervisor.children import send_signal
from ptlaunch.supervisor.handover import StandIn

_ANSWER_TIMEOUT = 1.0
_DUMP_TIMEOUT = 0.5
_MOST_DUMP_BYTES = 2**18


class Worker:
    def __init__(self, stand_in: StandIn, node_rank: int, host: str, run_dir: str) -> None:
        env = stand_in.launch.env
        self.stand_in, self._run_dir = stand_in, run_dir
        self._clock = asyncio.get_running_loop().time
        self.rank = int(env["RANK"])
        self._base = RankView(
            self.rank,
            node_rank,
            host,
            0,
            int(env["WORLD_SIZE"]),
            "starting",
            0,
            env["MASTER_ADDR"],
            int(env["MASTER_PORT"]),
        )
        self.pid = 0
        self.status: int | None = None
        self.hold: wrappers.Hold | None = None
        self.last_wait = 0.0
        """How long it had stood waiting when it ended."""
        self.python_pid: int | None = None
        """The last process that spoke for the rank. Under a wrapper it is not `pid`."""
        self._lines: dict[int, asyncio.StreamWriter] = {}
        self.sample = Sample()
        self.child_inits: dict[int, InitCall] = {}
        self.unresolvable: set[str] = set()
        self.nested = False
        self.raised: Raised | None = None
        self.exit_call: ExitCall | None = None
        self.exiting_since: float | None = None
        self.tearing_down = False
        """Its own process has run its exit handlers."""
        self.moved_at = self._phase_since = self._clock()
        self.collective_at: float | None = None
        self._answered, self._stacks_came = asyncio.Event(), asyncio.Event()
        self._threads: tuple[Thread, ...] = ()
        self._dumping: asyncio.Task[tuple[Thread, ...]] | None = None

    @property
    def alive(self) -> bool:
        return self.status is None

    @property
    def signalled(self) -> bool:
        return self.hold is not None

    @property
    def phase(self) -> Phase:
        if self.status is not None:
            return "failed" if self.status else "finished"
        if self.raised and self.python_pid == self.pid:
            return "failed"
        return "init_process_group" if self.child_inits else self.sample.phase

    @property
    def waiting(self) -> bool:
        return self.phase in WAITING_PHASES

    @property
    def leaving(self) -> bool:
        """Python is shutting down, or has just done so and its wrapper is about to follow."""
        return self.exiting_since is not None and (self.probe is not None or self._clock() - self.exiting_since < 3)

    @property
    def probe(self) -> asyncio.StreamWriter | None:
        return self._lines.get(self.python_pid or 0)

    def ended(self, status: int) -> None:
        self.last_wait = self._clock() - self.moved_at if self.waiting else 0.0
        self.status = status
        self.moved_at = self._phase_since = self._clock()

    def connected(self, pid: int, line: asyncio.StreamWriter, nested: bool, child_init: InitCall | None) -> None:
        if child_init:
            self.child_inits[pid] = child_init
            self.moved_at = self._phase_since = self._clock()
            return
        if not self.probe or pid == self.python_pid:
            self._follow(pid)
        self._lines[pid] = line
        self.nested |= nested

    def disconnected(self, pid: int, line: asyncio.StreamWriter) -> None:
        if self.child_inits.pop(pid, None):
            self.moved_at = self._phase_since = self._clock()
        elif self._lines.get(pid) is line:
            del self._lines[pid]

    def _follow(self, pid: int) -> None:
        self.python_pid, self.sample = pid, Sample()
        self.raised = self.exit_call = self.exiting_since = None
        self.moved_at = self._clock()

    def take(self, pid: int, update: Update) -> None:
        if update.tearing_down:
            self.tearing_down |= pid == self.pid
            return
        sample = update.sample
        if pid != self.python_pid:
            # A wrapper may run several interpreters at once. The one that trains, or else that fails, is the rank.
            vacant = not (self.probe or self.raised)
            if self.sample.phase != "starting" or not (vacant or update.raised or sample.phase != "starting"):
                return
            self._follow(pid)
        before, now = self.sample, self._clock()
        counts = [(s.activity, *(group.started for group in s.groups)) for s in (before, sample)]
        progressed = counts[0] != counts[1]
        stages = [s.phase.replace("collective", "running") for s in (before, sample)]
        importing = sample.phase == "starting" and sample.modules != before.modules
        if progressed or importing or stages[0] != stages[1]:
            self.moved_at = now
        if progressed and any(counts[1]):
            self.collective_at = now
        if sample.phase != before.phase or (progressed and sample.phase == "collective"):
            self._phase_since = now
        self.sample = replace(sample, where=users_frame(update.stack))
        if update.exiting:
            self.raised, self.exit_call, self.exiting_since = update.raised, update.exit_call, now
        self._answered.set()
        if sample.threads:  # an answer to the routine question may come first, and has none
            self._threads = sample.threads
            self._stacks_came.set()

    def _candidates(self) -> list[int]:
        """The interpreters that may be the rank: all of them, until one has shown that it trains."""
        return [pid for pid in self._lines if pid == self.python_pid or self.sample.phase == "starting"]

    def ask(self, request: bytes = b"p") -> None:
        for line in map(self._lines.__getitem__, self._candidates()):
            if not line.is_closing() and not line.transport.get_write_buffer_size():
                line.write(request)

    def stop(self, number: int) -> None:
        """A worker that is already on its way out keeps its own exit status, which may be the cause."""
        if self.alive and self.pid and not (self.signalled or self.leaving):
            targets = self._targets()
            self.hold = wrappers.Hold(targets, self.pid, number)
            for pid in targets:
                send_signal(pid, number)
                send_signal(pid, signal.SIGCONT)

    def pass_on(self, number: int) -> bool:
        """To the script, or else to a wrapper that traps it. False if neither has a handler, so that it would kill."""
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
        return self._candidates() or wrappers.pythons_under(self.pid) or [self.pid]

    def view(self) -> RankView:
        calls = (*self.sample.inits, *self.child_inits.values())
        inits = tuple(replace(call, resolves=call.addr not in self.unresolvable) for call in calls)
        pid = self.python_pid or self.pid
        sample = replace(self.sample, inits=inits, threads=())
        return replace(
            self._base,
            pid=pid,
            phase=self.phase,
            phase_seconds=round(self._clock() - self._phase_since, 1),
            sample=sample,
        )

    async def inspect(self, stacks: bool) -> RankView:
        """A fresh view. If the probe's thread cannot run, a signal handler that needs no GIL writes the stacks."""
        if not (self.alive and self.pid):
            return self.view()
        pid = self.python_pid if self.probe and self.python_pid else self.pid
        condition, answered = processes.condition(pid), False
        answer = self._stacks_came if stacks else self._answered
        answer.clear()
        if self.probe and self.exiting_since is None:
            self.ask(b"s" if stacks else b"p")
            with contextlib.suppress(asyncio.TimeoutError):
                answered = await within(answer.wait(), _ANSWER_TIMEOUT)
        else:
            await asyncio.sleep(0.2 if condition else 0)
        # A moment of disk sleep is normal.
        condition = condition if condition == processes.condition(pid) else None
        view = replace(self.view(), condition=condition)
        if answered:
            return replace(view, sample=replace(view.sample, threads=self._threads if stacks else ()))
        if not self.probe or condition:
            return view
        if not self._dumping or self._dumping.done():  # two at once would write into one file
            self._dumping = asyncio.create_task(self._dump_by_signal(pid))
        if not (threads := await asyncio.shield(self._dumping)):
            return view
        sample = replace(view.sample, where=users_frame(threads[0].frames), threads=threads if stacks else ())
        return replace(view, sample=sample, condition="exiting" if self.exiting_since else "holding the GIL")

    async def _dump_by_signal(self, pid: int) -> tuple[Thread, ...]:
        if not (STACK_SIGNAL and processes.catches(pid, STACK_SIGNAL)):
            return ()
        with contextlib.suppress(OSError):
            os.truncate(self._dump_path, 0)
        send_signal(pid, STACK_SIGNAL)
        deadline, text = self._clock() + _DUMP_TIMEOUT, ""
        while self._clock() < deadline and (not text or text != self._read_dump()):
            text = self._read_dump()
            await asyncio.sleep(0.03)
        stacks = [frames for _, frames in _parse_dump(text) if frames and "/probe/" not in frames[-1].file]
        # faulthandler lists the newest thread first.
        return tuple(Thread(f"Thread-{n}" if n else "MainThread", frames) for n, frames in enumerate(reversed(stacks)))

    def crash_stack(self) -> tuple[Frame, ...]:
        _, crashed, text = self._read_dump().rpartition("Fatal Python error")
        stacks = _parse_dump(text) if crashed else []
        return next((frames for current, frames in stacks if current), stacks[-1][1] if stacks else ())

    @property
    def _dump_path(self) -> str:
        return os.path.join(self._run_dir, f"stack-{self.python_pid}")

    def _read_dump(self) -> str:
        with contextlib.suppress(OSError), open(self._dump_path, errors="replace") as file:
            return file.read(_MOST_DUMP_BYTES)
        return ""


def _parse_dump(text: str) -> list[tuple[bool, tuple[Frame, ...]]]:
    """Each thread in faulthandler's output: whether it took the signal, and its frames."""
    stacks = []
    for block in re.findall(r"^((?:Current thread|Thread|Stack) .*\n(?:  .*\n)*)", text, re.MULTILINE):
        found = re.findall(r'^  File "(.*)", line (\d+) in (.*)$', block, re.MULTILINE)
        frames = tuple(Frame(phrases.printable(file), int(line), phrases.printable(name)) for file, line, name in found)
        stacks.append((block.startswith("Current"), frames))
    return stacks
