"""Tells whether the first optimizer has made way for another, as in a sweep or in training by stages."""

from __future__ import annotations

import weakref
from typing import Any

from .numbering import LAST_STEP_READ
from .step_file import StepFile


class Succession:
    """It has if a new one has stepped and it has not since, or if it was given another state.

    It begins after the steps in which the job's number is read, since a script may warm up with a spare optimizer.
    """

    def __init__(self, file: StepFile) -> None:
        self._file = file
        self._first: weakref.ref[Any] | None = None
        self._state_of_the_first = 0
        """An id. `load_state_dict` makes a new object."""
        self._others: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._was_reset = False
        self._has_made_way = False

    def after_a_step(self, optimizer: Any, count: int) -> None:
        if count < LAST_STEP_READ:
            return
        is_the_first = self._first is not None and self._first() is optimizer
        if self._first is None:
            self._first, self._state_of_the_first = weakref.ref(optimizer), id(optimizer.state)
        elif is_the_first:
            self._was_reset |= id(optimizer.state) != self._state_of_the_first
            self._note(self._was_reset)
        elif id(optimizer) not in self._others:
            self._others[id(optimizer)] = optimizer
            self._note(True)

    def _note(self, has_made_way: bool) -> None:
        if has_made_way != self._has_made_way:
            self._has_made_way = has_made_way
            self._file.note(changed_optimizer=has_made_way)
