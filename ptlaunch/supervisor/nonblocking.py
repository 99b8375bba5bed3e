"""Time limits and threads, for calls that could otherwise block the event loop."""

import asyncio
import concurrent.futures
import queue
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from ptlaunch.supervisor.threads import fulfil, start_thread

T = TypeVar("T")


async def within(work: Awaitable[T], seconds: float) -> T:
    """Like `asyncio.wait_for`, which before Python 3.12 can swallow a cancellation and keep a retry loop alive."""
    task = asyncio.ensure_future(work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())  # so that none is logged as unread
    try:
        await asyncio.wait([task], timeout=seconds)
        if not task.done():
            raise asyncio.TimeoutError
        return task.result()
    finally:
        task.cancel()


def in_thread(call: Callable[..., T], *args: Any) -> "asyncio.Future[T]":
    return asyncio.wrap_future(start_thread(call, *args))


class LastingThread:
    """Makes calls in turn, in one thread that lasts as long as the process."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def call(self, call: Callable[..., T], *args: Any) -> "asyncio.Future[T]":
        result: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._calls.put((result, call, args))
        return asyncio.wrap_future(result)

    def _serve(self) -> None:
        while True:
            fulfil(*self._calls.get())
