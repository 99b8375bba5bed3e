"""Members that speak the whole protocol over real sockets, but start no workers. Each process runs a crowd."""

import asyncio
import gc
import platform
import random
import resource
import time
from dataclasses import replace
from importlib.metadata import version
from types import SimpleNamespace

from ptlaunch.host import network
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.hardware import MemoryUse
from ptlaunch.model.job import Failure
from ptlaunch.model.pace import NodeWindow, RankWindow
from ptlaunch.model.ranks import RankView
from ptlaunch.model.training import Spent, Training
from ptlaunch.net import dial
from ptlaunch.net.channel import BROKEN
from ptlaunch.rollcall import echo, handshake, listener, wire
from ptlaunch.rollcall import messages as m

PORT = 23456
HEARTBEAT = 5
WINDOW = 10
"""The default. The lead names its own."""
TRAINING = Training(1200, 800, True, None, None, 0.412, True, 0.21, Spent(9.127, 14.331, 41.05, 493.118, saving=9.514))
FAILURE = Failure(Outcome(42, Finding("worker-exit", "the last rank exited", "")), "cause")
VERSIONS = m.Versions(platform.python_version(), version("torch"))
"""Read once: for each member it takes so long that the last ones miss the handshake's limit."""


class Member:
    def __init__(self, rank, size):
        self.rank, self.size, self.report, self.bytes, self.largest = rank, size, m.Report(), 0, 0
        self.window, self.calls = None, 0
        self.started, self.knows_the_time, self.judged = asyncio.Event(), asyncio.Event(), asyncio.Event()

    def send(self, message):
        self.bytes += len(data := wire.encode(message))
        self.channel.write(data)

    def tell(self, report):
        self.report = report
        self.send(report)

    async def join(self, address):
        instance, sock = f"member{self.rank}", network.bind(0)
        self.server = await listener.listen(sock, 1, lambda channel: echo.answer(channel, instance))
        self.channel = await dial.persist(lambda: self.call(address), lambda _: None)
        place = {"addr": self.channel.own_addr, "second_port": sock.getsockname()[1], "versions": VERSIONS}
        self.send(m.Join(instance, f"bert-worker-{self.rank - 1}", self.rank, self.size, self.size, **place))
        self.tasks = [asyncio.create_task(self.listen()), asyncio.create_task(self.beat())]
        self.tasks += [asyncio.create_task(self.pace()), asyncio.create_task(self.ask_time())]

    async def call(self, address):
        """With a real member's limits, so that one that the lead keeps waiting calls again."""
        self.calls += 1
        try:
            channel = await dial.connect(address, PORT, dial.CONNECT_TIMEOUT)
        except BROKEN as error:
            raise dial.Obstacle(Finding("master-unreachable", repr(error), "")) from None
        try:
            master = SimpleNamespace(where=address, port=PORT, fingerprint="")
            await handshake.as_member(channel, None, master, nnodes=self.size)
        except dial.Obstacle:
            channel.abort()
            raise
        return channel

    async def beat(self):
        await asyncio.sleep(HEARTBEAT * self.rank / self.size)
        while True:
            still, memory = round(random.random(), 2), MemoryUse(random.randrange(2**38), 2**40)
            self.send(replace(self.report, still=still, since_collective=still, memory_use=memory))
            await asyncio.sleep(HEARTBEAT)

    async def pace(self):
        """Eight ranks in three groups each, at one of the moments that real members pick from."""
        await self.knows_the_time.wait()
        while not self.judged.is_set():
            number = int(time.monotonic() // self.window)
            await asyncio.sleep((number + 1 + (2 + self.rank % 8) / 30) * self.window - time.monotonic())
            ranks = tuple(self.window_of(rank, number) for rank in range(8 * self.rank, 8 * self.rank + 8))
            self.send(m.Paced(NodeWindow(0, number, ranks, 0.001)))

    async def ask_time(self):
        period = WINDOW * max(1, self.size / 200)
        await self.started.wait()
        while not self.judged.is_set():
            self.send(m.AskTime(time.monotonic()))
            await asyncio.sleep(random.uniform(0.5, 1.5) * period)

    def window_of(self, rank, number):
        groups = ("0/0/8000", f"tensor/{self.rank}/8", f"data/{rank % 8}/1000")
        means = tuple(round(number * 100 + random.random() / 20, 3) for _ in groups)
        return RankWindow(rank, 30.0, 0.233, 0.033, True, 2**32, groups, means, (100, 100, 100))

    async def check(self, order):
        self.send(await echo.check(order))

    async def listen(self):
        while not self.judged.is_set():
            line = await self.channel.read_line(wire.LEAD_BYTES)
            self.bytes, self.largest = self.bytes + len(line), max(self.largest, len(line))
            match message := wire.decode_from_lead(line):
                case m.CheckPath():
                    self.tasks.append(asyncio.create_task(self.check(message)))
                case m.Start():
                    self.tell(m.Report(0, "running", training=TRAINING))
                    self.started.set()
                case m.Survey():
                    self.send(
                        m.Answer(message.id, (RankView(self.rank, self.rank, "simulated", 1, self.size, "running"),))
                    )
                case m.PaceNews():
                    self.window = message.window
                    self.knows_the_time.set()
                case m.Stop():
                    self.tell(m.Report(0, "stopped", self.report.failures))
                case m.Verdict():
                    self.verdict = message.outcome
                    self.send(m.Report(exiting=True))
                    self.judged.set()
        for task in self.tasks[1:]:
            task.cancel()
        self.channel.close()
        self.server.close()


async def run(ranks, size, address, pipe):
    """Waits for a word from the pipe before it joins, and again before the failure. It answers each step there."""
    members = [Member(rank, size) for rank in ranks]
    pipe.send("ready")
    await asyncio.to_thread(pipe.recv)
    await asyncio.gather(*(member.join(address) for member in members))
    await asyncio.gather(*(member.started.wait() for member in members))
    pipe.send(time.monotonic())
    await asyncio.gather(*(member.knows_the_time.wait() for member in members))
    pipe.send(members[0].window)
    await asyncio.to_thread(pipe.recv)
    if members[-1].rank == size - 1:
        members[-1].tell(m.Report(0, "running", (FAILURE,)))
    await asyncio.gather(*(member.judged.wait() for member in members))
    pipe.send(time.monotonic())
    assert {member.verdict for member in members} == {FAILURE.outcome}
    pipe.send([(member.bytes, member.largest, member.calls) for member in members])


def main(*arguments):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.disable()  # its pauses would be taken for the lead's
    asyncio.run(run(*arguments))
