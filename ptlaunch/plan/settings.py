"""Merges options and variables. The order is: option, PTLAUNCH_<OPTION>, PET_<OPTION>."""

import difflib
from collections.abc import Mapping
from typing import Any

from ptlaunch.model import values
from ptlaunch.model.claims import Claim
from ptlaunch.model.finding import Finding, LaunchError, bad_setting
from ptlaunch.model.settings import BETWEEN_REPEATS, OPTIONS, Option, Settings, spelling

_EXCLUSIVE = (
    ("module", "no_python"),
    ("exec", "warm"),
    ("exec", "survive_eviction"),
    ("no_roll_call", "survive_eviction"),
    *((without, name) for without in ("exec", "no_roll_call") for name in ("max_repeats", "restart_window")),
    ("exec", "check_numerics"),
    ("no_probe", "check_numerics"),
    ("no_probe", "max_repeats"),
    ("per_node", "local_rank_arg"),
    ("per_node", "per_worker"),
)


def merge(options: Mapping[str, str], environ: Mapping[str, str]) -> Settings:
    given, overridden = {}, {}
    for name in OPTIONS:
        claims = [Claim(options[name], spelling(name))] if name in options else []
        for variable in _variables(name):
            if _is_a_services_address(variable, environ):
                continue
            if values.clean(environ.get(variable, "")):
                claims.append(Claim(environ[variable], variable))
            elif variable == "PET_STANDALONE" and variable in environ:  # Kubeflow's way of saying true
                claims.append(Claim("1", variable))
        if claims:
            given[name], overridden[name] = claims[0], tuple(claims[1:])
    parsed = {name: _parse(claim, OPTIONS[name]) for name, claim in given.items()}
    _check_combinations(parsed, given)

    # torchrun's own ways to say the same.
    conf = parsed.get("rdzv_conf") or {}
    if text := conf.get("join_timeout") or conf.get("timeout"):
        parsed.setdefault("join_timeout", Claim(text, "the time-out in --rdzv-conf").parse(values.duration))
    if "is_host" in conf:
        Claim(conf["is_host"], "is_host in --rdzv-conf").parse(values.flag)
    if text := environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT"):
        parsed.setdefault("shutdown_timeout", Claim(text, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT").parse(values.duration))
    token = values.clean(environ.get("PTLAUNCH_TOKEN", "")) or None
    return Settings(**parsed, token=token, given=given, overridden=overridden)


def _check_combinations(parsed: Mapping[str, Any], given: Mapping[str, Claim]) -> None:
    for first, second in _EXCLUSIVE:
        if parsed.get(first) and parsed.get(second):
            raise bad_setting(f"{given[first].source} and {given[second].source} exclude each other", "remove one")
    if parsed.get("preload") and not parsed.get("warm"):
        raise bad_setting(f"{given['preload'].source} needs --warm", "add --warm, or remove it")


def _variables(name: str) -> tuple[str, str]:
    return f"PTLAUNCH_{name.upper()}", f"PET_{name.upper()}"


def _is_a_services_address(variable: str, environ: Mapping[str, str]) -> bool:
    """Kubernetes sets PTLAUNCH_METRICS_PORT=tcp://... in every pod beside a Service called ptlaunch-metrics."""
    return variable.endswith("_PORT") and environ.get(variable, "").startswith("tcp://")


def _parse(claim: Claim, option: Option) -> Any:
    if not option.repeats:
        return claim.parse(option.parse)
    return tuple(
        Claim(text, claim.source).parse(option.parse, as_it_is=True) for text in claim.text.split(BETWEEN_REPEATS)
    )


def destinations(options: Mapping[str, str], environ: Mapping[str, str]) -> Settings:
    """Only how the verdict is given, for when another setting is bad."""
    try:
        return _merge_only(("report", "events", "termination_log", "exit_codes"), options, environ)
    except LaunchError:
        return _merge_only(("report", "events", "termination_log"), options, environ)


def _merge_only(names: tuple[str, ...], options: Mapping[str, str], environ: Mapping[str, str]) -> Settings:
    variables = {variable for name in names for variable in _variables(name)} & environ.keys()
    return merge(
        {name: options[name] for name in names if name in options}, {name: environ[name] for name in variables}
    )


def misspelt_variables(environ: Mapping[str, str]) -> list[Finding]:
    options, findings = [name.upper() for name in OPTIONS], []
    for prefix, known in (("PTLAUNCH_", [*options, "TOKEN", "SHIM", "PYTHON", "BASE_ENTRYPOINT"]), ("PET_", options)):
        for name in sorted(name for name in environ if name.upper().startswith(prefix)):
            # Only near misses: Kubernetes injects PTLAUNCH_PORT and the like for a Service of that name.
            close = difflib.get_close_matches(name.upper().removeprefix(prefix), known, 1, 0.85)
            if close and name != prefix + close[0]:
                hint = f"did you mean {prefix}{close[0]}?"
                findings.append(Finding("bad-setting", f"{name} is not a setting", hint).as_warning())
    return findings
