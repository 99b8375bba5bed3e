"""Parsers for the text of options and variables. A `ValueError` says what was expected."""

import ipaddress
import re
import signal
from collections.abc import Callable

_UNITS = {"": 1.0, "ms": 0.001, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
_HOST_NAME = re.compile(r"[a-z0-9_]([a-z0-9_-]{0,62})(\.[a-z0-9_][a-z0-9_-]{0,62})*\.?")


def clean(raw: str) -> str:
    """Drops what YAML block scalars, CRLF files and `docker --env-file` leave around a value."""
    text = raw.strip().lstrip("\ufeff")
    while len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1].strip()
    return text


def _whole(text: str, least: int, most: int, expected: str) -> int:
    if not re.fullmatch(r"\+?[0-9]{1,9}", text) or not least <= int(text) <= most:
        raise ValueError(expected)
    return int(text)


def index(text: str) -> int:
    return _whole(text, 0, 999_999_999, "a whole number from 0 to 999,999,999")


def count(text: str) -> int:
    return _whole(text, 1, 10**6, "a whole number from 1 to 1,000,000")


def count_or_off(text: str) -> int | None:
    if text.lower() in ("off", "none", "never"):
        return None
    return _whole(text, 1, 10**6, "a whole number from 1 to 1,000,000, or off")


def port(text: str) -> int:
    return _whole(text, 0, 65535, "a port number, up to 65535")


def flag(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("1 or 0 (or true, false, yes, no, on, off)")
    return text.lower() in ("1", "true", "yes", "on")


def duration(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}\.?[0-9]*|\.[0-9]+)\s*([a-z]*)", text.lower())
    if not match or match[2] not in _UNITS:
        raise ValueError("a duration such as 90, 90s, 5m or 1h")
    return float(match[1]) * _UNITS[match[2]]


def positive_duration(text: str) -> float:
    if not (value := duration(text)):
        raise ValueError("a duration above zero, such as 90, 90s, 5m or 1h")
    return value


def duration_or_off(text: str) -> float | None:
    return None if text.lower() in ("off", "none", "never") else duration(text) or None


def at_least_or_off(least: int) -> Callable[[str], float | None]:
    def parse(text: str) -> float | None:
        value = duration_or_off(text)
        if value is not None and value < least:
            raise ValueError(f"a duration of at least {least} s, or off")
        return value

    return parse


def interval(text: str) -> str:
    return str(positive_duration(text))


def node_range(text: str) -> tuple[int, int]:
    expected = "a number of nodes from 1 to 1,000,000, or MIN:MAX with MIN no larger than MAX"
    sizes = [_whole(part.strip(), 1, 10**6, expected) for part in text.split(":")]
    if len(sizes) > 2 or sizes[0] > sizes[-1]:
        raise ValueError(expected)
    return sizes[0], sizes[-1]


def worker_count(text: str) -> int | str:
    if text.lower() in ("auto", "cpu", "gpu", "xpu", "npu", "hpu", "mlu", "musa"):
        return text.lower()
    return _whole(text, 1, 10**4, "a number of workers from 1 to 10,000, or one of gpu, cpu and auto")


def is_ip(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def is_loopback(address: str) -> bool:
    if not is_ip(address):
        return address.partition(".")[0] in ("localhost", "localhost6", "ip6-localhost")
    ip = ipaddress.ip_address(address.removeprefix("::ffff:") if "." in address else address)
    return ip.is_loopback or ip.is_unspecified


def host_and_port(text: str) -> tuple[str, int | None]:
    """`host`, `host:port`, `[v6]:port` or a bare IPv6 address."""
    text = text.lower().removeprefix("tcp://")
    if is_ip(text):
        return text, None
    match = re.fullmatch(r"(?:\[(.+)\]|([^:]+))(?::([0-9]+))?", text)
    if match:
        name = match[1] or match[2]
        if is_ip(name) or (_HOST_NAME.fullmatch(name) and len(name) < 254 and not re.fullmatch(r"[0-9.]+", name)):
            return name, port(match[3]) if match[3] else None
    raise ValueError("a host name or an IP address, with or without :PORT")


def pairs(text: str) -> dict[str, str]:
    items = [item.partition("=") for item in text.split(",") if item.strip()]
    if not all(key.strip() and value.strip() for key, _, value in items):
        raise ValueError("KEY=VALUE pairs with commas between them")
    return {key.strip(): value.strip() for key, _, value in items}


def signal_numbers(text: str) -> tuple[int, ...]:
    names = ["SIG" + name.strip().upper().removeprefix("SIG") for name in text.split(",")]
    if not set(names) <= signal.Signals.__members__.keys() - {"SIGKILL", "SIGSTOP", "SIGCHLD"}:
        raise ValueError("names of signals that can be caught, such as SIGTERM,SIGINT")
    return tuple(signal.Signals[name].value for name in names)


def module_names(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(filter(None, map(clean, text.split(",")))))
    if not (0 < len(names) <= 200 and all(part.isidentifier() for name in names for part in name.split("."))):
        raise ValueError("auto, or up to 200 modules as `import` names them, with commas between them")
    return tuple("auto" if name.lower() == "auto" else name for name in names)


def matching(pattern: str, expected: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text.lower()):
            raise ValueError(expected)
        return text.lower()

    return parse


def one_of(*choices: str) -> Callable[[str], str]:
    return matching("|".join(choices), "one of " + ", ".join(choices))


def command(text: str) -> str:
    """For a shell. Its quotes are its own, unless one pair is around it all, as `docker --env-file` leaves them."""
    text = text.replace("\r\n", "\n").strip().lstrip("\ufeff")
    if quoted := re.fullmatch(r"\"([^\"$]*)\"|'([^']*)'", text):
        text = (quoted[1] or quoted[2] or "").strip()
    if not text:
        raise ValueError("a shell command")
    return text
