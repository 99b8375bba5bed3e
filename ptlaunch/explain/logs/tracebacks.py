"""Follows one process's lines through a Python traceback."""

import re
from dataclasses import dataclass

from ptlaunch.diagnosis.failure.exception_text import FRAME
from ptlaunch.model.frames import Frame

LONGEST_MARGIN = 200
_RICH_FRAME = re.compile(r"│ ([^\s:]{1,500}):(\d{1,9}) in (\S{1,200})")
_NAMED_AS_ERROR = re.compile(
    r"(?:[A-Za-z_]\w{0,60}\.){0,10}(?:[A-Z_]\w{0,60}(?:Error|Exception|Interrupt)|Exception)(?::|$)"
)
_NAMED_AS_CLASS = re.compile(
    r"(?:(?:[a-z_]\w{0,60}\.){1,10}(?:[A-Z]\w{0,60}|\w{0,9}error|timeout)|(?:[A-Z][a-z]{1,20}){2,8})(?:: |:?$)"
)
_REPEATED_NAME = re.compile(r"^(\w{1,60}?Error)\1+(?:: ?)+")
_REPEATED_TEXT = re.compile(r"^(.{8,500}?)\1+$")
_NOT_FATAL = re.compile(r"[\w.]{0,200}Warning\b")
_ENTRY_POINTS = ("<module>", "_run_module_as_main")
_NUMBER = re.compile(r"\d+")


@dataclass(slots=True)
class Traceback:
    margin: str = ""
    """What a logger puts before each line. Its numbers may vary."""
    starts_at_the_top: bool = False
    innermost: Frame | None = None
    innermost_of_users: Frame | None = None

    @property
    def where(self) -> Frame | None:
        return self.innermost_of_users or self.innermost

    def without_margin(self, text: str) -> str:
        first, *after_numbers = _NUMBER.split(self.margin)
        if not text.startswith(first):
            return text
        end = len(first)
        for words in after_numbers:
            number = _NUMBER.match(text, end)
            if not (number and text.startswith(words, number.end())):
                return text
            end = number.end() + len(words)
        return text[end:]

    def take_frame(self, text: str) -> bool:
        found = FRAME.search(text) or _RICH_FRAME.match(text)
        if not found:
            return False
        frame = Frame(found[1], int(found[2]), found[3])
        if not self.innermost:
            self.starts_at_the_top = frame.function in _ENTRY_POINTS
        self.innermost = frame
        if frame.is_users and not (frame.is_generated and self.innermost_of_users):
            self.innermost_of_users = frame
        return True

    def ends_with(self, text: str) -> bool:
        """Other processes' lines may land inside a traceback, and `Epoch: 3` has the form of an exception."""
        if is_exception(text):
            return True
        return bool(self.innermost and _NAMED_AS_CLASS.match(text) and not _NOT_FATAL.match(text))


def begun_by_frame(text: str) -> Traceback | None:
    """A log may have been cut, or mingled with another process's, so that a traceback lacks its first line."""
    margin, mark, _ = text.partition('  File "')
    traceback = Traceback(margin)
    if mark and len(margin) <= LONGEST_MARGIN and traceback.take_frame(text):
        return traceback
    return None


def with_one_name(text: str) -> str:
    """Python writes an exception's name and its message apart, so ranks that fail together mingle them."""
    text, was_repeated = _REPEATED_NAME.subn(r"\1: ", text)
    name, _, message = text.partition(": ")
    if not (was_repeated or (name.endswith("Error") and re.search(rf"\S{re.escape(name)}", message))):
        return text
    first = next(filter(None, (part.strip(": ") for part in message.split(name))), "")
    return f"{name}: {_REPEATED_TEXT.sub(lambda found: found[1], first)}"


def is_exception(text: str) -> bool:
    return bool(_NAMED_AS_ERROR.match(text))
