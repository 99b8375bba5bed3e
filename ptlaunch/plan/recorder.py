"""torch's flight recorder, which tells what a stuck rank has queued. Older versions leave it off."""

import re
from collections.abc import Mapping

from ptlaunch.model.host import TorchBuild
from ptlaunch.model.settings import Settings

SIZE = "2000"
"""Entries, as in the versions that have it on."""
_OLD_NAME = "TORCH_NCCL_TRACE_BUFFER_SIZE"
_NEW_NAME = "TORCH_FR_BUFFER_SIZE"
_HAS_NEW_NAME = (2, 8)
_IS_ON_BY_DEFAULT = (2, 12)


def variable_to_set(settings: Settings, torch: TorchBuild | None, environ: Mapping[str, str]) -> str | None:
    """None if the user has chosen a size, if it is on already, or if no probe will read it."""
    if environ.get(_OLD_NAME) or environ.get(_NEW_NAME) or settings.no_probe or settings.exec or torch is None:
        return None
    version = tuple(map(int, re.findall(r"\d+", torch.version)[:2]))
    if version >= _IS_ON_BY_DEFAULT:
        return None
    return _NEW_NAME if version >= _HAS_NEW_NAME else _OLD_NAME
