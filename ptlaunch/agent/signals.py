"""Which signals stop the job, and which only pass through."""

import asyncio
import signal
from collections.abc import Callable

from ptlaunch.model.settings import Settings

_STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
PASSING = (signal.SIGUSR1, signal.SIGUSR2)


def install(settings: Settings, on_stop: Callable[[int], None], on_pass: Callable[[int], None]) -> None:
    loop = asyncio.get_running_loop()
    handlers = {int(n): on_pass for n in PASSING} | {int(n): on_stop for n in (*_STOPPING, *settings.signals_to_handle)}
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
        del handlers[signal.SIGHUP]
    for number, handler in handlers.items():
        loop.add_signal_handler(number, handler, number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (*handlers, signal.SIGCHLD))
