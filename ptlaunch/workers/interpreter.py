"""One Python process of a rank, as the launcher knows it through its probe."""

import asyncio
import contextlib
import os
from collections import deque
from dataclasses import dataclass, replace
from typing import Literal

from ptlaunch.diagnosis import dumps
from ptlaunch.diagnosis.stall import work
from ptlaunch.diagnosis.stall.progress import Progress
from ptlaunch.host import processes, usage
from ptlaunch.model.frames import Thread
from ptlaunch.model.ranks import InitCall
from ptlaunch.model.readings import Hello, Look, Reading, Update, World
from ptlaunch.probe import readings as questions
from ptlaunch.probe.descriptors import STACK_SIGNAL
from ptlaunch.supervisor.children import send_signal
from ptlaunch.workers.machine import Machine
from ptlaunch.workers.watching.sampler import StackSampler
from ptlaunch.workers.watching.step_reader import StepReader

_HALF_OF_ANSWER_TIME = 0.5
_DUMP_TIMEOUT = 0.5
_MOST_DUMP_BYTES = 2**18
_MOST_UNANSWERED = 32


@dataclass(frozen=True)
class Sighting:
    result: Literal["answered", "gil-held", "silent"]
    threads: tuple[Thread, ...] = ()


class Interpreter:
    def __init__(self, hello: Hello, pid: int, connection: asyncio.StreamWriter, machine: Machine) -> None:
        """`pid` comes from the socket's credentials, and not from the probe."""
        self._clock = machine.clock
        self.hello = hello
        self.connected_at = self._clock()
        self.pid = pid
        self.ancestors = machine.ancestors_of(pid)
        self.parent = next(filter(machine.is_python, self.ancestors), None)
        """The nearest Python process above it, within the job."""
        self.log_file = machine.log_file(f"/proc/{pid}/fd/2")
        self.is_child = hello.is_child
        self._stack_file = hello.stack_file
        self._connection = connection
        self.connected = True
        self.probe_thread: int | None = None
        self.progress = Progress(self._clock())
        self.sampler = StackSampler(self.pid, self.progress, self._ask_if_it_can, machine.clock)
        self.step_reader = StepReader(pid, hello.step_file)
        self.has_torch = False
        self.world: World | None = None
        self.joining: InitCall | None = None
        """The arguments of its first call of `init_process_group`."""
        self.has_said_goodbye = False
        self._has_thread = False
        self._takes_signal = False
        self._heard_at = self._clock()
        self._unanswered: deque[asyncio.Future[Reading]] = deque()
        self._dumping: asyncio.Task[Sighting] | None = None

    @property
    def silence(self) -> float:
        """For how long it has left a question unanswered."""
        return self._clock() - self._heard_at if self._unanswered else 0.0

    def poll(self) -> None:
        if all(answer is self.sampler.question for answer in self._unanswered):
            self.ask(questions.PULSE)

    def take(self, update: Update) -> None:
        self._heard_at = self._clock()
        if update.thread:
            self._has_thread = True
            self.probe_thread = processes.thread_of(self.pid, update.thread)
            self._takes_signal = update.takes_signal
        if update.joining:
            self.joining = update.joining
        if not update.reading:
            return
        reading, now = _with_dump_read(update.reading), self._clock()
        if self._unanswered and not update.exiting:
            self._unanswered.popleft().set_result(reading)
        if reading.only_stacks:
            return
        self._takes_signal = reading.takes_signal
        self.has_torch = reading.has_torch
        self.has_said_goodbye |= update.exiting
        if reading.look:
            self._note(reading.look)
        self.progress.take(reading, now)
        is_of_interest = reading.has_torch or not self.is_child
        if not reading.look and is_of_interest and self.progress.wants_a_look(now):
            self.ask(questions.LOOK)

    def _note(self, look: Look) -> None:
        if self.world is None or (look.world and look.world.is_news_after(self.world.rank)):
            self.world = look.world

    async def inspect(self, question: int) -> Sighting:
        """Asks the probe. If its thread cannot get the GIL, gets the stacks from a signal handler that needs none."""
        if not self._has_thread:
            return Sighting("silent")
        answer = self.ask(question)
        await asyncio.wait([answer], timeout=_HALF_OF_ANSWER_TIME)
        if not answer.done():
            if not self._dumping or self._dumping.done():  # two at once would write into one file
                self._dumping = asyncio.create_task(self._see_without_the_gil(answer))
            dumping = self._dumping
            await asyncio.wait([dumping])
            if not answer.done():
                return dumping.result()
        look = answer.result().look
        return Sighting("answered", look.threads) if look else Sighting("silent")

    def ask(self, question: int) -> asyncio.Future[Reading]:
        """Sends the probe a question. The future may never finish."""
        return self._ask_if_it_can(question) or asyncio.get_running_loop().create_future()

    def _ask_if_it_can(self, question: int) -> asyncio.Future[Reading] | None:
        can_answer = self._has_thread and self.connected and not self._connection.is_closing()
        if not can_answer or len(self._unanswered) >= _MOST_UNANSWERED:
            return None
        self._unanswered.append(asyncio.get_running_loop().create_future())
        self._connection.write(bytes([question]))
        return self._unanswered[-1]

    async def _see_without_the_gil(self, answer: asyncio.Future[Reading]) -> Sighting:
        began, before = self._clock(), usage.of_threads(self.pid)
        await asyncio.wait([answer], timeout=_HALF_OF_ANSWER_TIME)
        if answer.done() or not self.probe_thread:
            return Sighting("silent")
        # The handler reads the frames with no lock, which can crash a process in which they change (gh-116008).
        if not work.gil_is_held(before, usage.of_threads(self.pid), self.probe_thread, self._clock() - began):
            return Sighting("silent")
        with contextlib.suppress(OSError):
            return Sighting("gil-held", dumps.threads(await self._dump_by_signal(self.probe_thread)))
        return Sighting("gil-held")

    async def _dump_by_signal(self, thread: int) -> str:
        if not (STACK_SIGNAL and self._stack_file and self._takes_signal and processes.catches(self.pid, STACK_SIGNAL)):
            return ""
        path = f"/proc/{self.pid}/fd/{self._stack_file.number}"
        if os.stat(path).st_ino != self._stack_file.inode:  # the handler would write into a file of the script's
            return ""
        with open(path, "rb", buffering=0) as file:
            start = file.seek(0, os.SEEK_END)
            # Linux prefers the thread whose id is given. In any other, the signal would cut short a sleep in C.
            send_signal(thread, STACK_SIGNAL)
            deadline, text = self._clock() + _DUMP_TIMEOUT, b""
            while self._clock() < deadline:
                await asyncio.sleep(0.03)
                earlier, text = text, os.pread(file.fileno(), _MOST_DUMP_BYTES, start)
                if text and text == earlier:
                    break
        return text.decode(errors="replace")


def _with_dump_read(reading: Reading) -> Reading:
    if not (reading.look and reading.look.dump):
        return reading
    threads = dumps.threads("\n".join(reading.look.dump))
    return replace(reading, look=replace(reading.look, stack=threads[0].frames if threads else (), threads=threads))
