"""Follows one interpreter through its probe's readings: whether it moves, and for how long it has not."""

from dataclasses import replace

from ptlaunch.diagnosis.stall import phases
from ptlaunch.model.ranks import SAMPLING_LAG, Sample, Stillness
from ptlaunch.model.readings import Look, Reading

_ASLEEP = 0.4
_BUSY = 0.5
"""The share of a core above which a main thread is taken to compute."""
_BETWEEN_LOOKS_AT_A_BUSY_RANK = 10.0
_MOVES_OF_A_RECOVERY = 3
"""Fewer can come from an aborted communicator, which lets the rank run on to its next collective."""
_MOVES_UNTIL_SAFE = 120
"""About two minutes. The watchdog sleeps for one between its time-out and the abort, and the job may move meanwhile."""


class Progress:
    def __init__(self, now: float) -> None:
        self.sample = Sample()
        self.moved_at = self.phase_since = now
        self.collective_at: float | None = None
        self.gpu_worked_at = now
        """When a wait for its GPU was last found to have ended. A waiting rank's own usage need not show that work."""
        self.has_moved = True
        """Between the last two readings."""
        self._last = Reading()
        self._read_at = self._looked_at = self._placed_at = self._main_ran_at = now
        self._main_is_busy = False
        self._look = Look()
        self._initialised = False
        self._cpu_when_in_call: float | None = None
        self.long_waits = 0
        self._moves_since_long_wait = _MOVES_UNTIL_SAFE
        self._outwaited_timeout = False

    def take(self, reading: Reading, now: float) -> None:
        self._follow_main_thread(reading, now)
        self._initialised |= bool(reading.counts)
        before = self.sample
        communicated = self._communicated(reading)
        if reading.look:
            self._take_look(reading.look, communicated, now)
            communicated |= self._made_an_uncounted_call(reading)
        elif communicated:
            self.sample = self._moving_sample(reading)
        importing = self.sample.phase == "starting" and reading.modules != self._last.modules
        at_a_prompt = reading.look is not None and (self.sample.doing == "debugger" or phases.asks_the_user(self._look))
        self.has_moved = communicated or importing or _stage(before) != _stage(self.sample)
        if self.has_moved or at_a_prompt:
            self.move(now)
        if communicated and any(count != 0 for count in reading.counts):
            self.collective_at = now
        if self.sample.phase != before.phase or (communicated and self.sample.phase == "collective"):
            self.phase_since = now
        self._last = reading
        self._read_at = now

    def move(self, now: float) -> None:
        self.moved_at = self._placed_at = now
        self._moves_since_long_wait += 1

    def raised_for_want_of_a_peer(self) -> None:
        """So it was waiting, even where its stack does not show it, as in DDP's backward pass."""
        if self.sample.phase == "running":
            self.sample = replace(self.sample, phase="collective")

    def wants_a_look(self, now: float) -> bool:
        """A rank that moves is left alone, and one that computes nearly so."""
        if len(self.sample.groups) != len(self._last.counts):  # once, to learn what its new groups are
            return True
        if self.has_moved:
            return False
        return not self._main_is_busy or now - self._looked_at >= _BETWEEN_LOOKS_AT_A_BUSY_RANK

    def tick(self, now: float) -> None:
        """Notes a wait that NCCL's watchdog may end. A rank's oldest operation can be older than its last move."""
        timeout = min((group.timeout for group in self.sample.groups if group.timeout), default=None)
        still = now - self.moved_at
        if timeout is None or still < timeout / 2:
            return
        if self._moves_since_long_wait >= _MOVES_OF_A_RECOVERY:
            self.long_waits += 1
            self._outwaited_timeout = False
        self._moves_since_long_wait = 0
        is_held = self.sample.phase == "collective" or (
            self.sample.doing == "gpu-wait" and self.sample.hides_operations
        )
        self._outwaited_timeout |= is_held and still >= timeout - SAMPLING_LAG

    @property
    def timed_out(self) -> bool:
        """It has outwaited NCCL's time-out, so whatever it computes now is rubbish."""
        return self._outwaited_timeout and self._moves_since_long_wait < _MOVES_OF_A_RECOVERY

    @property
    def stillness(self) -> Stillness:
        return Stillness(
            unmoved=round(max(0.0, self._read_at - self.moved_at), 2),
            same_place=round(max(0.0, self._looked_at - self._placed_at), 2),
            long_waits=self.long_waits,
            waited_long=self._moves_since_long_wait < _MOVES_UNTIL_SAFE,
        )

    def _follow_main_thread(self, reading: Reading, now: float) -> None:
        used = (reading.main_cpu or 0.0) - (self._last.main_cpu or 0.0)
        if used:
            self._main_ran_at = now
        self._main_is_busy = used > _BUSY * (now - self._read_at)

    def _communicated(self, reading: Reading) -> bool:
        digests = {reading.recorder, self._last.recorder}
        return reading.counts != self._last.counts or (None not in digests and len(digests) > 1)

    def _made_an_uncounted_call(self, reading: Reading) -> bool:
        """MPI counts nothing. A rank that is in a call, and has run since it was last seen in one, is in a new one."""
        if None not in reading.counts or self.sample.phase != "collective":
            return False
        has_run = reading.main_cpu != self._cpu_when_in_call
        self._cpu_when_in_call = reading.main_cpu
        return has_run

    def _take_look(self, look: Look, communicated: bool, now: float) -> None:
        is_at_same_place = (look.stack, look.instruction) == (self._look.stack, self._look.instruction)
        if look.unfinished is None and not communicated:  # what a closer look found still holds
            look = replace(look, unfinished=self.sample.unfinished)
            if is_at_same_place:
                last = self._look
                look = replace(
                    look, callee=last.callee, handling=last.handling, may_read_a_prompt=last.may_read_a_prompt
                )
        if look.has_run or not is_at_same_place:
            self._placed_at = now
            if self.sample.doing == "gpu-wait":
                self.gpu_worked_at = now
        sample = phases.sample(look, self._initialised, main_sleeps=now > self._main_ran_at + _ASLEEP)
        self.sample = replace(sample, trains=sample.trains or self.sample.trains)
        self._look = look
        self._looked_at = now

    def _moving_sample(self, reading: Reading) -> Sample:
        """All that a look found is out of date, except what its groups are."""
        known = self.sample.groups if len(self.sample.groups) == len(reading.counts) else ()
        groups = [replace(g, started=n or 0) for g, n in zip(known, reading.counts, strict=False)]
        return Sample("running", groups=tuple(groups), trains=True, replays_graphs=self.sample.replays_graphs)


def _stage(sample: Sample) -> str:
    return "running" if sample.phase == "collective" else sample.phase
