"""Says what an exception costs: vital work ends the job, and side work is logged and dropped."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from ptlaunch.model.events import Events, Found
from ptlaunch.model.finding import side_work_failed

_MOST_COMPLAINTS = 8
Work = Coroutine[Any, Any, None]


class Tasks:
    """Runs work as vital or as side work. Whatever the loop runs by other means counts as side work."""

    def __init__(self, events: Events, host: str, on_fatal: Callable[[BaseException], None]) -> None:
        self._events = events
        self._host = host
        self._on_fatal = on_fatal
        self._running: set[asyncio.Task[None]] = set()
        self._complaints: set[tuple[str, ...]] = set()
        self._most_complaints = _MOST_COMPLAINTS
        asyncio.get_running_loop().set_exception_handler(self._loop_complains)

    def start_vital(self, work: Work) -> "asyncio.Task[None]":
        return self._start(work, self._on_fatal)

    def start_side(self, work: Work) -> "asyncio.Task[None]":
        return self._start(work, self.drop)

    def vital(self) -> contextlib.AbstractContextManager[None]:
        return _handing_errors_to(self._on_fatal)

    def side(self) -> contextlib.AbstractContextManager[None]:
        return _handing_errors_to(self.drop)

    def drop(self, error: BaseException) -> None:
        """Turns an exception into a warning, once for each place in the code."""
        finding = side_work_failed(error, self._host)
        place = (type(error).__name__, *finding.evidence[1:2])
        if place not in self._complaints and len(self._complaints) < self._most_complaints:
            self._complaints.add(place)
            self._events.emit(Found(finding))

    def stop_complaining(self) -> None:
        """Silences further warnings, since after a fatal error they only follow from it."""
        self._most_complaints = 0

    def _start(self, work: Work, on_error: Callable[[BaseException], None]) -> "asyncio.Task[None]":
        def ended(task: asyncio.Task[None]) -> None:
            self._running.remove(task)
            if not task.cancelled() and (error := task.exception()):
                on_error(error)

        task = asyncio.create_task(work)
        task.add_done_callback(ended)
        self._running.add(task)
        return task

    def _loop_complains(self, _loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if isinstance(error := context.get("exception"), Exception):
            self.drop(error)


@contextlib.contextmanager
def _handing_errors_to(on_error: Callable[[BaseException], None]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        on_error(error)
