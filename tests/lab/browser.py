"""Headless Chromium, driven through a pair of pipes. It opens no port, and can look up no name."""

import base64
import contextlib
import itertools
import json
import os
import select
import signal
import subprocess

from tests.lab.processes import PATIENCE

_FLAGS = [
    "--headless",
    "--no-sandbox",  # the tests run as root
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--hide-scrollbars",
    "--remote-debugging-pipe",
]


class Browser:
    def __init__(self, program, folder):
        # It takes orders on descriptor 3 and answers on 4.
        argv = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "-", program, *_FLAGS, f"--user-data-dir={folder}"]
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        env = {"PATH": os.environ["PATH"], "HOME": str(folder)}
        self._process = subprocess.Popen(argv, env=env, bufsize=0, start_new_session=True, **streams)
        self._numbers, self._unread, self._session = itertools.count(1), b"", {}
        self.events = []

    def attach(self):
        target = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log"):
            self._call(f"{domain}.enable")

    def open(self, path, scheme="light", width=1100):
        self._call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self._call("Emulation.setDeviceMetricsOverride", width=width, height=600, deviceScaleFactor=1, mobile=False)
        self.events = []
        self._call("Page.navigate", url=path.as_uri())
        while not self.seen("Page.loadEventFired"):
            self.events.append(self._receive())

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def evaluate(self, expression):
        """The page's policy does not bind the debugger."""
        answer = self._call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def press(self, key, code, **more):
        for kind in ("keyDown", "keyUp"):
            self._call("Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=code, **more)

    def touch(self, selector):
        element = f"document.querySelector({selector!r})"
        box = self.evaluate(f"{element}.scrollIntoView(), {element}.getBoundingClientRect().toJSON()")
        middle = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        self._call("Input.dispatchTouchEvent", type="touchStart", touchPoints=[middle])
        self._call("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])

    def screenshot(self, height=None):
        size = self._call("Page.getLayoutMetrics")["cssContentSize"]
        clip = size | {"scale": 1, "height": height or size["height"]}
        return base64.b64decode(self._call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)["data"])

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.stdin.close()
        self._process.stdout.close()
        self._process.wait()

    def _call(self, method, **params):
        number = next(self._numbers)
        order = {"id": number, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(order).encode() + b"\0")
        while (message := self._receive()).get("id") != number:
            self.events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], PATIENCE)[0], "the browser does not answer"
            data = self._process.stdout.read(2**20)
            assert data, "the browser has ended"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)
