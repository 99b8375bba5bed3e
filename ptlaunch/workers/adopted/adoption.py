"""Finds the ranks among the Python processes of a command that starts its own, and follows them to their ends."""

import signal
from collections.abc import Callable
from dataclasses import replace

from ptlaunch.model import exits
from ptlaunch.model.plan import Assignment
from ptlaunch.model.ranks import RankView
from ptlaunch.model.readings import Update
from ptlaunch.supervisor.children import send_signal
from ptlaunch.workers.interpreter import Interpreter
from ptlaunch.workers.rank import Rank
from ptlaunch.workers.worker import Worker


class AdoptedRank(Rank):
    def __init__(self, python: Interpreter, base: RankView, command: Worker) -> None:
        super().__init__(base, command.run_dir, command.machine)
        self.python = python
        self.pid = python.pid
        self.local_rank = python.hello.given.local_rank
        self.ended_at: float | None = None
        self.has_vanished = False
        """It ended with no exit report, and its parent took its exit status. `status` is then only a guess."""
        self.is_handled_by_its_parent = False
        """The script that spawned it has ended with no exception, so it has dealt with any failure."""
        self._follow(python)

    @property
    def troubled_at(self) -> float:
        """When it began to end."""
        return self.exiting_since or self.ended_at or self._clock()

    def take(self, update: Update) -> None:
        self._take_exit_report(self.python, update)
        if place := _place_in_a_world(self.python):
            self._base = replace(
                self._base, rank=place[0], world_size=max(place[1] or self._base.world_size, place[0] + 1)
            )

    def check_for_its_end(self) -> None:
        """Ends the rank if its process has ended.

        A closed socket is no proof, since a script may close it and run on.
        """
        if self.alive and not self.python.connected and (end := self.machine.end_of(self.pid)):
            self.end(end.status)

    def end(self, status: int | None) -> None:
        """Records its end. `status` is None if its parent took that first; it has then failed only if it raised."""
        self.has_vanished = status is None and self.exiting_since is None
        if status is None and self.has_vanished:
            status = -signal.SIGKILL
        elif status is None:
            status = exits.FAILED if self.raised else exits.OK
        self.ended_at = self._clock()
        self.ended(status)

    def learn_status(self, status: int) -> None:
        """Corrects its status with the one that its parent has reported."""
        if not self.alive and self.killed_at is None:
            self.has_vanished = False
            self.status = status

    def kill(self) -> None:
        if self.alive and self.killed_at is None:
            self.killed_at = self._clock()
            send_signal(self.pid, signal.SIGKILL)


class Adoption:
    """The ranks of the command's latest launch. Those that have ended stay listed, since others may wait for them."""

    def __init__(self, worker: Worker, assignment: Assignment, on_end: Callable[[AdoptedRank], None]) -> None:
        self.worker = worker
        self._assignment = assignment
        self._on_end = on_end
        self._clock = worker.machine.clock
        self.ranks: list[AdoptedRank] = []
        self._unplaced: list[Interpreter] = []
        """Python processes that may yet turn out to be ranks."""
        self._told_statuses: dict[int, int] = {}
        """The exit statuses that the ranks' parents have reported, by the process id that the parent sees."""

    @property
    def living(self) -> list[AdoptedRank]:
        return [rank for rank in self.ranks if rank.alive]

    @property
    def killable(self) -> list[AdoptedRank]:
        """The living ranks, without the command's own process, which its `Worker` kills."""
        return [rank for rank in self.living if rank.killed_at is None and rank.pid != self.worker.pid]

    def interpreter(self, pid: int | None) -> Interpreter | None:
        return next((python for python in self.worker.interpreters if python.pid == pid), None)

    def rank_of(self, python: Interpreter | None) -> AdoptedRank | None:
        return next((rank for rank in self.ranks if rank.python is python), None)

    def connected(self, python: Interpreter) -> None:
        self._check_for_ends()
        parent = self.interpreter(python.parent)
        if not self.living and (
            python.hello.launcher or not python.is_child
        ):  # the script has gone on to its next step
            self._keep(lambda _: False)
        if (number := self._given_rank(python, parent)) is not None:
            self._keep(lambda rank: rank.alive or _are_siblings(rank.python, python, rank.rank != number))
            self._adopt(python, number, python.hello.given.world_size)
        elif (owner := self._rank_above(python)) and (python.hello.is_loader or owner.sample.groups):
            owner.children.append(python)
        elif not python.hello.is_loader:
            self._unplaced.append(python)

    def take(self, python: Interpreter, update: Update) -> None:
        if python in self._unplaced and (place := _place_in_a_world(python)):
            self._unplaced.remove(python)
            self._keep(lambda rank: rank.ended_at is None or rank.ended_at > python.connected_at)
            self._adopt(python, *place)
        if rank := self.rank_of(python):
            rank.take(update)
        self._told_statuses |= {child.own_pid: child.status for child in update.children}
        for rank in self.ranks:
            if update.exiting and rank.python.parent == python.pid:
                rank.is_handled_by_its_parent = not (update.raised or python.hello.launcher)

    def disconnected(self, python: Interpreter) -> None:
        for listed in (self._unplaced, *(rank.children for rank in self.ranks)):
            if python in listed:
                listed.remove(python)
        self._check_for_ends()

    def command_ended(self, status: int) -> None:
        """Settles the ranks' statuses. The command's own process may be one of them, as Lightning's first rank is."""
        self._check_for_ends()
        for rank in self.ranks:
            if rank.python.hello.own_pid in self._told_statuses:
                rank.learn_status(self._told_statuses[rank.python.hello.own_pid])
        for rank in self.living:
            if rank.pid == self.worker.pid:
                rank.end(status)
                self._on_end(rank)

    def poll(self) -> None:
        self._check_for_ends()
        for python in self._unplaced:
            python.poll()
        for rank in self.living:
            rank.python.poll()
            rank.progress.tick(self._clock())

    def _rank_above(self, python: Interpreter) -> AdoptedRank | None:
        return next((rank for pid in python.ancestors for rank in self.living if rank.pid == pid), None)

    def _check_for_ends(self) -> None:
        for rank in self.living:
            if rank.pid != self.worker.pid:
                rank.check_for_its_end()
                if not rank.alive:
                    self._on_end(rank)

    def _keep(self, stays: Callable[[AdoptedRank], bool]) -> None:
        self.ranks = list(filter(stays, self.ranks))

    def _adopt(self, python: Interpreter, number: int, size: int | None) -> None:
        given, command = python.hello.given, self.worker.view()
        base = RankView(
            rank=number,
            node_rank=command.node_rank,
            host=command.host,
            pid=python.pid,
            world_size=max(size or 1, number + 1),
            phase="starting",
            store_addr=given.master_addr or command.store_addr,
            store_port=given.master_port or command.store_port,
        )
        self._keep(lambda rank: rank.pid != python.pid)  # after an exec
        self.ranks.append(AdoptedRank(python, base, self.worker))
        self.worker.stand_in.guard_too(python.pid)

    def _given_rank(self, python: Interpreter, parent: Interpreter | None) -> int | None:
        """The rank that a launcher has started it as, which is known before it has imported anything."""
        hello, given = python.hello, python.hello.given
        if hello.launcher or given.local_rank is None:
            return None
        if hello.of_torchrun or (parent and parent.hello.launcher):
            return given.rank
        # Lightning's first rank starts the others, and leaves RANK the node's.
        is_first = parent and parent.hello.given.local_rank is None and not parent.is_child and parent.world is None
        if not (is_first and given.local_rank > 0 and given.world_size):
            return None
        if given.rank not in (None, self._assignment.node_rank):
            return given.rank
        return (self._assignment.node_rank or 0) * (given.world_size // self._assignment.nnodes) + given.local_rank


def _are_siblings(one: Interpreter, other: Interpreter, differ_in_rank: bool) -> bool:
    """True if two processes belong to one launch."""
    return differ_in_rank and one.parent == other.parent


def _place_in_a_world(python: Interpreter) -> tuple[int, int | None] | None:
    """The rank and the size that it is joining with, or has joined with."""
    for call in python.progress.sample.inits:
        if call.rank is not None:
            return call.rank, call.world_size
    if python.world and python.world.rank is not None:
        return python.world.rank, python.world.size
    if python.joining and python.joining.rank is not None:
        return python.joining.rank, python.joining.world_size
    return None
