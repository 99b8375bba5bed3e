"""Tells whether a later optimizer has taken the first one's place, as in a sweep or in training by stages."""

from __future__ import annotations

import weakref
from typing import Any

from .step_file import StepFile


class Succession:
    """The first is replaced if another has made its first step, and the first has made none since."""

    def __init__(self, file: StepFile, first: Any) -> None:
        self._file = file
        self._first = weakref.ref(first)
        self._others: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._is_replaced = False

    def after_a_step(self, optimizer: Any) -> None:
        if optimizer is self._first():
            is_replaced = False
        elif id(optimizer) in self._others:
            return
        else:
            self._others[id(optimizer)] = optimizer
            is_replaced = True
        if is_replaced != self._is_replaced:
            self._is_replaced = is_replaced
            self._file.note(changed_optimizer=is_replaced)
