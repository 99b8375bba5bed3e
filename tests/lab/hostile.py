"""`hostile.py SEED [audited]`: a healthy worker that does all that could upset a probe, and checks that none upsets it.

It runs on any Python from 3.8 on, until a file named `finish` appears.
"""

import contextlib
import ctypes  # noqa: F401 - the probe uses it if the script has it
import gc
import os
import random
import socket
import sys
import threading
import warnings
import weakref

dice = random.Random(int(sys.argv[1]))


class Client:
    """Garbage whose end takes the interpreter's thread lock, and lets other threads run."""

    def __init__(self):
        self.local, self.itself = threading.local(), self

    def __del__(self, stat=os.stat):
        stat(".")


def nested(depth):
    yield depth
    if depth:
        yield from nested(depth - 1)


def drop_garbage():
    gc.set_threshold(dice.choice([1, 2, 5, 700]))
    for _ in range(dice.randrange(1, 60)):
        Client()


def churn_threads():
    def work():
        Client()
        sum(nested(30))

    threads = [threading.Thread(target=work) for _ in range(dice.randrange(1, 6))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def fork():
    with open(os.devnull, "wb", buffering=0) as file:
        child = os.fork()
        if not child:
            os._exit(0 if file.write(b"x") and gc.isenabled() else 1)
    assert os.waitpid(child, 0)[1] == 0, "a fork lost its file or its collector"


def watch_the_collector():
    enabled, threshold = dice.random() < 0.5, gc.get_threshold()
    (gc.enable if enabled else gc.disable)()
    for _ in range(200):
        os.stat(".")
        assert (gc.isenabled(), gc.get_threshold()) == (enabled, threshold), "the collector's settings changed"
    gc.enable()


def free_at_once():
    class Tensor:
        pass

    def step():
        tensor = Tensor()
        os.stat(".")
        return weakref.ref(tensor)

    for _ in range(200):
        assert step()() is None, "a frame outlived its call"


def trace():
    def traced():
        os.stat(".")
        os.stat(".")
        os.stat(".")

    def tracer(frame, event, _):
        if event == "line" and frame.f_code is traced.__code__:
            lines.append(frame.f_lineno)
        return tracer

    lines = []
    sys.settrace(tracer)
    for _ in range(50):
        traced()
    sys.settrace(None)
    assert len(lines) == 150, "lines went untraced"


def handle_an_exception():
    try:
        raise ValueError(Client())
    except ValueError:
        drop_garbage()


def reuse_descriptors():
    os.closerange(3, 256)
    sockets = [end for _ in range(4) for end in socket.socketpair()]
    sum(nested(200))
    for end in sockets:
        end.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            sys.exit(f"foreign bytes in the script's socket: {end.recv(80)}")
    for end in sockets:
        end.close()


def audit(event, _arguments):
    if event.startswith("sys._current"):
        Client()


warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
sys.setswitchinterval(1e-5)
ACTS = [drop_garbage, churn_threads, fork, watch_the_collector, trace, handle_an_exception, reuse_descriptors]
if "audited" not in sys.argv or sys.version_info < (3, 14):  # the one limit, which docs/architecture.md states
    ACTS.append(free_at_once)
if "audited" in sys.argv:
    sys.addaudithook(audit)
done = set()
while not (os.path.exists("finish") and len(done) == len(ACTS)):
    act = dice.choice(ACTS)
    act()
    done.add(act)
print("finished")
