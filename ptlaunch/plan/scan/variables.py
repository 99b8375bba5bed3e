"""All the values that a shell script's variables may hold, and what its words then come to."""

import re
import shlex
from collections.abc import Mapping, Sequence

from ptlaunch.plan.scan.shell_syntax import UNKNOWN

_MOST_VALUES = 16
_LONGEST_VALUE = 2000
_LIST = re.compile(r'"\$(?:@|\{@\}|\{(\w+)\[@\]\})"')
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*|[\d@*])|\{(\w+|[@*])(?:\[[@*]\])?(?::?[-=]([^}]*))?\}|\{[^}]*\})")


class Variables:
    """`arguments`, in each method, are the script's `$0`, `$1` and so on."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._values = {name: [value] for name, value in environ.items()}

    def assign(self, name: str, text: str, appends: bool, arguments: Sequence[str]) -> list[str]:
        """Gives the values that the text may come to."""
        is_array = text.startswith("(")
        variants = self.expand(text[1:-1] if is_array else text, arguments)
        values = [shlex.join(words) if is_array else " ".join(words) for words in variants]
        known = self._values.setdefault(name, [])
        new = [f"{known[-1]} {value}" for value in values] if appends and known else values
        for value in new:
            if value[:_LONGEST_VALUE] not in known:
                known.append(value[:_LONGEST_VALUE])
        if len(known) > _MOST_VALUES:
            known[_MOST_VALUES:] = [UNKNOWN]
        return values

    def expand(self, text: str, arguments: Sequence[str]) -> list[list[str]]:
        """The words that the text may come to. The nth variant has the nth value of each variable."""
        text = _LIST.sub(lambda found: f"${{{found[1] or '@'}}}", text)
        count = max((len(self._values_of(found, arguments)) for found in _VARIABLE.finditer(text)), default=1)
        return [self._variant(text, number, arguments) for number in range(count)]

    def _variant(self, text: str, number: int, arguments: Sequence[str]) -> list[str]:
        def value(found: re.Match[str]) -> str:
            values = self._values_of(found, arguments)
            return values[min(number, len(values) - 1)]

        expanded = _VARIABLE.sub(value, text)
        try:
            return shlex.split(expanded)
        except ValueError:  # a value has brought half of a quotation
            return expanded.replace('"', "").split()

    def _values_of(self, variable: re.Match[str], arguments: Sequence[str]) -> list[str]:
        name, default = variable[1] or variable[2] or "", variable[3]
        if name in ("@", "*"):  # with none of the script's, these may be a function's
            return [shlex.join(arguments[1:]) or UNKNOWN]
        values = list(arguments[int(name) :][:1]) if name.isdigit() else self._values.get(name, [])
        return values or [UNKNOWN if default is None else default]
