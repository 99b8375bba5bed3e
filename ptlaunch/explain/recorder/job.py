"""Puts the dumps of one job together as the views that the stall rules take."""

from dataclasses import replace

from ptlaunch.diagnosis.stall import stalls
from ptlaunch.explain.logs.files import UnreadableError
from ptlaunch.explain.recorder import dump, files
from ptlaunch.explain.recorder.dump import Dump, Members
from ptlaunch.model import phrases
from ptlaunch.model.finding import Finding
from ptlaunch.model.ranks import Group, Phase, RankView, Sample, Stillness

_DEFAULT_GROUP = "0"
_UNKNOWN_COUNT = -1
_STILL = Stillness(unmoved=3600.0)


class Job:
    def __init__(self) -> None:
        self._dumps: dict[int, Dump] = {}
        self._paths: dict[int, str] = {}
        self._damaged: dict[int, str] = {}
        self._without_entries: set[int] = set()

    def read(self, path: str) -> None:
        """A dump that is cut short counts as missing. Any other trouble raises `UnreadableError`."""
        rank = files.rank_of(path)
        try:
            found = dump.read(files.load(path))
        except files.CutShortError:
            if rank is None:
                raise
            self._damaged[rank] = path
            return
        if rank is None:
            raise UnreadableError("its name does not end in its rank, as torch's own names do")
        if rank in self._paths:
            raise UnreadableError(f"it is a second dump of rank {rank}, beside {self._paths[rank]}")
        if name := next((name for name, members in found.members.items() if members and rank not in members), None):
            raise UnreadableError(f"by its name it is of rank {rank}, which is not in its process group {name}")
        self._paths[rank] = path
        if found.lacks_entries:
            self._without_entries.add(rank)
        else:
            self._dumps[rank] = found

    def cause(self) -> Finding | None:
        finding = None if self._unlike_moments() else stalls.explain(self._views(), waited=None)
        return finding.adding(*self.gaps()) if finding else None

    def summary(self) -> list[str]:
        """For dumps that show no cause."""
        if evidence := self._unlike_moments():
            hint = "hint: remove the dumps of earlier runs, and take all of them while the job stands still"
            return ["ptlaunch: cannot tell the cause, since these dumps are not of one moment", evidence, hint]
        if not self._dumps:
            return ["ptlaunch: cannot tell the cause, since no dump shows what its rank has queued", *self.gaps()]
        if self._without_entries:
            return ["ptlaunch: cannot tell the cause, since some dumps have no entries", *self.gaps()]
        count = phrases.counted(len(self._dumps), "dump")
        hint = "hint: a rank that is stuck before it queues an operation leaves no trace, unless another waits for it"
        return [f"ptlaunch: no rank waits for another in the {count} that could be read", *self.gaps(), hint]

    def gaps(self) -> list[str]:
        missing = set(range(self._world_size())) - self._dumps.keys() - self._damaged.keys() - self._without_entries
        lines = [f"there is no dump of {phrases.numbered('rank', missing)}"] if missing else []
        if self._damaged:
            lines.append(f"cut short or damaged: {phrases.listing(list(self._damaged.values()))}")
        if self._without_entries:
            lines.append(f"there are no entries for {phrases.numbered('rank', self._without_entries)}")
        return lines

    def _unlike_moments(self) -> str | None:
        """Evidence, if one rank had finished a collective that another had not yet queued."""
        views, ahead = self._views(), dict[tuple[str, int | None], tuple[int, int]]()
        for view in views:
            for group in view.sample.groups:
                finished = self._dumps[view.rank].finished.get(group.name, 0), view.rank
                ahead[group.name, group.first] = max(finished, ahead.get((group.name, group.first), finished))
        for view in views:
            for group in view.sample.groups:
                number, rank = ahead[group.name, group.first]
                if group.first is not None and 0 <= group.started < number:
                    return (
                        f"{self._paths[view.rank]} ends at collective {group.started} of process group {group.name},"
                        f" and in {self._paths[rank]} collective {number} has ended"
                    )
        return None

    def _world_size(self) -> int:
        groups = {id(members): members for found in self._dumps.values() for members in found.members.values()}
        highest = (max(members, default=0) for members in groups.values())
        return max((*highest, *self._paths, *self._damaged), default=-1) + 1

    def _views(self) -> list[RankView]:
        size = self._world_size()
        with_transfers = frozenset[str]().union(*(found.with_transfers for found in self._dumps.values()))
        is_of_gloo = any(found.is_of_gloo for found in self._dumps.values())
        world, views = tuple(range(size)), []
        for rank, found in sorted(self._dumps.items()):
            groups = []
            for name, members in ({_DEFAULT_GROUP: ()} | found.members).items():
                group = Group(name, _started(found, name, with_transfers), nccl=not is_of_gloo, recorded=True)
                groups.append(_placed(group, rank, world if name == _DEFAULT_GROUP else members))
            phase: Phase = "collective" if found.unfinished else "running"
            operation = found.unfinished[0].name if found.unfinished else None
            sample = Sample(
                phase, operation, found.where, groups=tuple(groups), unfinished=found.unfinished, doing="unknown"
            )
            views.append(RankView(rank, 0, "", 0, size, phase, sample=sample, stillness=_STILL))
        return views


def _started(found: Dump, name: str, with_transfers: frozenset[str]) -> int:
    by_the_summary = _UNKNOWN_COUNT if name in with_transfers else found.last_queued.get(name, _UNKNOWN_COUNT)
    return found.last_numbers.get(name, by_the_summary)


def _placed(group: Group, rank: int, members: Members) -> Group:
    group = replace(group, last_recorded=group.started)
    if not members:
        return group
    return replace(group, members=members, size=len(members), first=members[0], position=members.index(rank))
