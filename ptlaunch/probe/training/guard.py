"""Runs the probe's code inside the script's calls, unseen by torch.compile, and never raises an error of its own."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from . import tensors

_PROBE = os.path.dirname(os.path.dirname(__file__))


class Guard:
    """After one failure, nothing that it guards runs again."""

    def __init__(self) -> None:
        self._has_failed = False

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        try:
            if not self._has_failed:
                function(*arguments)
        except Exception as error:
            self._fail(error)

    def hook(self, take: Callable[[Any], None]) -> Callable[..., None]:
        """A hook that is empty where Dynamo traces it, and that Dynamo does not follow where it runs as Python."""
        torch = tensors.torch()
        untraced = torch._disable_dynamo(lambda subject: take(subject))  # which must be a function, and no method

        dynamos_callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: True)

        def hook(subject: Any, *_: object) -> None:
            try:
                if not torch.compiler.is_dynamo_compiling() and not self._has_failed:
                    (untraced if dynamos_callback() else take)(subject)  # the first takes ten times as long
            except Exception as error:
                self._fail(error)

        return hook

    def _fail(self, error: Exception) -> None:
        if _is_the_scripts(error):
            raise error
        self._has_failed = True


def _is_the_scripts(error: Exception) -> bool:
    """A signal handler of the script's may raise while a hook runs, and that exception must go on."""
    known = (_PROBE, os.path.dirname(tensors.torch().__file__), "<frozen")
    library = os.path.dirname(os.__file__)
    traceback = error.__traceback__
    while traceback is not None:
        file = traceback.tb_frame.f_code.co_filename
        if not (file.startswith(known) or (file.startswith(library) and "-packages" not in file)):
            return True
        traceback = traceback.tb_next
    return False
