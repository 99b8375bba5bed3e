"""Puts the verdict where people and schedulers look. Failing to do so never changes the exit code."""

import contextlib
import os
from collections.abc import Callable

from ptlaunch.model.finding import Finding
from ptlaunch.report.console import render

TERMINATION_BYTES = 4096
SAGEMAKER_FOLDER = "/opt/ml/output"


def write_report(path: str, text: str, complain: Callable[[str], None]) -> None:
    path = os.path.realpath(path) if os.path.isfile(path) else path
    draft = f"{path}.{os.urandom(4).hex()}.tmp"  # several nodes may share the folder
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device must not be replaced
            _write(path, text.encode())
            return
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        _write(draft, text.encode())
        os.replace(draft, path)
    except OSError as error:
        complain(f"the report could not be written to {path}: {error.strerror}")
        with contextlib.suppress(OSError):
            os.unlink(draft)


def tell_scheduler(cause: Finding, termination_log: str, sagemaker: bool) -> None:
    text = (render(cause).removeprefix("ptlaunch: ") + "\n").encode(errors="replace")
    text = text[:TERMINATION_BYTES].decode(errors="ignore").encode()
    paths = [termination_log] if os.path.exists(termination_log) else []
    failure_file = f"{SAGEMAKER_FOLDER}/failure"
    if sagemaker and not os.path.exists(failure_file):  # the script's own account wins
        paths.append(failure_file)
    for path in paths:
        with contextlib.suppress(OSError):
            _write(path, text)


def _write(path: str, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)
