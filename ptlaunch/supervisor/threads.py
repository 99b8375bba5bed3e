"""Runs blocking calls in threads, for code that has no event loop."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def start_thread(call: Callable[..., T], *args: Any) -> "concurrent.futures.Future[T]":
    """Runs a call in a daemon thread, so that a dead resolver or mount cannot delay the exit."""
    result: concurrent.futures.Future[T] = concurrent.futures.Future()
    threading.Thread(target=fulfil, args=(result, call, args), daemon=True).start()
    return result


def has_finished(result: "concurrent.futures.Future[T]", seconds: float) -> bool:
    """Waits up to `seconds` for the result. It blocks, so the event loop must not call it."""
    return bool(concurrent.futures.wait([result], seconds).done)


def fulfil(result: "concurrent.futures.Future[T]", call: Callable[..., T], args: tuple[Any, ...]) -> None:
    if result.set_running_or_notify_cancel():
        try:
            result.set_result(call(*args))
        except Exception as error:
            result.set_exception(error)
