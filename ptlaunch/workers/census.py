"""Notes which worlds this node's processes have joined, so that the lead can tell whether the job was one."""

from collections import defaultdict
from dataclasses import dataclass, field

from ptlaunch.model.job import Joined
from ptlaunch.model.readings import World
from ptlaunch.workers.interpreter import Interpreter


@dataclass
class _Launch:
    """The processes of one parent."""

    ranks: set[int] = field(default_factory=set)
    size: int = 0
    """A lower bound on the world's size. Once a world is destroyed, only its highest rank shows that."""


class Census:
    def __init__(self, nnodes: int, has_torch_preloaded: bool) -> None:
        self._nnodes = nnodes
        self._has_torch_preloaded = has_torch_preloaded
        self._launches: dict[int | None, _Launch] = defaultdict(_Launch)
        self._has_trainers = False
        self._is_unsure = False

    def take(self, python: Interpreter, is_a_rank: bool) -> None:
        """Notes the world that a process is in.

        `is_a_rank`: it was started as a rank, or may be all that this node runs.
        """
        uses_torch = python.has_torch and (python.progress.sample.trains or not self._has_torch_preloaded)
        world, given = python.world, python.hello.given
        if python.joining and not (world and world.is_news_after(python.joining.rank)):
            world = World(python.joining.rank, python.joining.world_size)
        if python.hello.of_torchrun and python.has_said_goodbye and not uses_torch:  # its torchrun knows
            world = World(given.rank, given.world_size)
        self._has_trainers |= world is not None or (is_a_rank and uses_torch)
        if world and world.rank is not None:
            launch = self._launches[python.parent]
            launch.ranks.add(world.rank)
            launch.size = max(launch.size, world.size or world.rank + 1)
        self._is_unsure |= world is not None and world.rank is None

    def left(self, python: Interpreter) -> None:
        """Notes that a process has gone. If it sent no exit report, it may have joined a world unseen."""
        self._is_unsure |= not (python.has_said_goodbye or python.world or python.hello.is_fork)

    def of_workers(self, world_size: int) -> Joined | None:
        """What the workers joined, or None if they may have been one world or did no training."""
        return self._result() if self._largest() < world_size and world_size > 1 else None

    def of_adopted(self, count: int) -> Joined | None:
        """What the adopted ranks joined, of which the last launch had `count`; None as for `of_workers`."""
        if self._nnodes == 1:
            return self._result() if count > 1 and not self._launches else None
        has_ranks_elsewhere = any(launch.size > len(launch.ranks) for launch in self._launches.values())
        return None if has_ranks_elsewhere else self._result()

    def _largest(self) -> int:
        return max((launch.size for launch in self._launches.values()), default=0)

    def _result(self) -> Joined | None:
        return Joined(self._largest()) if self._has_trainers and not self._is_unsure else None
