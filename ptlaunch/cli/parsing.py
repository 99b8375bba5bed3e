"""The command line of `run`, `plan` and `doctor`, made from the declared options."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import click

from ptlaunch.model import exits
from ptlaunch.model.finding import bad_setting
from ptlaunch.model.settings import BETWEEN_REPEATS, GROUPS, OPTIONS, Settings, spelling
from ptlaunch.plan.command import inner_launcher

_TORCHRUN_NAMES = [spelling(name)[2:] for name, option in OPTIONS.items() if option.owner != "ptlaunch"]


def _canonical(token: str) -> str:
    """Both spellings, and the abbreviations that torchrun accepts, such as `--nproc` and `--nnode`."""
    token = token.replace("_", "-")
    matches = [name for name in _TORCHRUN_NAMES if name.startswith(token)]
    return matches[0] if len(token) > 1 and len(matches) == 1 else token


def help_text(name: str) -> str:
    default = getattr(Settings, name)
    shown = f"{default:g} s" if isinstance(default, float) else default
    return OPTIONS[name].help + (f" Default: {shown}." if default or type(default) is int else "")


class _GroupedCommand(click.Command):
    """Its help lists the options in groups. It accepts all of them, but lists only those in `listed`."""

    listed: Collection[str] = OPTIONS

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        records = {str(option.name): record for option in options if (record := option.get_help_record(ctx))}
        own = [name for name in records if name not in OPTIONS]
        for title, names in {"Options": own, **GROUPS}.items():
            if rows := [records[name] for name in names if name in own or name in self.listed]:
                with formatter.section(title):
                    formatter.write_dl(rows)


def job_command(name: str, summary: str, *extra: click.Option, listed: Collection[str] = OPTIONS) -> click.Command:
    declared = [
        click.Option(
            [spelling(key), *filter(None, [option.short])],
            is_flag=None if option.metavar else True,  # to click, False means that the value is optional
            metavar=option.metavar,
            multiple=option.repeats,
            help=help_text(key),
            type=click.UNPROCESSED if option.metavar else None,
        )
        for key, option in OPTIONS.items()
    ]
    context = {
        "allow_interspersed_args": False,
        "token_normalize_func": _canonical,
        "help_option_names": ["-h", "--help"],
        "max_content_width": 120,
    }
    command = click.Argument(["command"], nargs=-1, type=click.UNPROCESSED, metavar="[--] COMMAND...")
    result = _GroupedCommand(name, context_settings=context, params=[*extra, *declared, command], help=summary)
    result.listed = listed
    return result


def parse(command: click.Command, args: Sequence[str], prog: str) -> tuple[dict[str, str], list[str], dict[str, Any]]:
    """The job's options as text, the command, and the other parameters."""
    params = command.make_context(prog, list(args)).params
    given = {name: params.pop(name) for name in OPTIONS}
    given |= {name: BETWEEN_REPEATS.join(value) for name, value in given.items() if OPTIONS[name].repeats and value}
    options = {
        name: "1" if value is True else value
        for name, value in given.items()
        if value is True or isinstance(value, str)
    }
    for name in options.keys() & {"tee", "redirects"}:  # argparse reads `-t=3` as `-t 3`
        options[name] = options[name].removeprefix("=")
    return options, list(params.pop("command")), params


@dataclass(frozen=True)
class Absorbed:
    is_torchrun: bool = False
    python: str | None = None
    """The interpreter that was named for that launcher."""


NOTHING_ABSORBED = Absorbed()


def absorb(options: dict[str, str], argv: list[str]) -> tuple[dict[str, str], list[str], Absorbed]:
    """Takes over the options of a launcher at the head of the command. Gives the options and what is left."""
    absorbed = NOTHING_ABSORBED
    while argv and "per_node" not in options:
        if not (inner := inner_launcher([sys.executable, "-m", *argv] if "module" in options else argv)):
            break
        launcher, args, named = inner
        options = {name: value for name, value in options.items() if name not in ("module", "no_python", "run_path")}
        if launcher == "ptlaunch" and args[:1] == ["run"]:
            del args[0]
        legacy = [click.Option(["--use-env"], is_flag=True)] * (launcher == "launch")
        inner_options, argv, others = parse(job_command(launcher, "", *legacy), args, launcher)
        if not argv:
            raise bad_setting(
                f"the {launcher} command names no script", "add the script after its options", exits.USAGE
            )
        if legacy and not others["use_env"]:
            inner_options["local_rank_arg"] = "local-rank"
        if launcher != "ptlaunch" and not inner_options.keys() & {"module", "no_python"}:
            inner_options["run_path"] = "1"
        options = inner_options | options
        absorbed = Absorbed(absorbed.is_torchrun or launcher != "ptlaunch", named or absorbed.python)
    return options, argv, absorbed
