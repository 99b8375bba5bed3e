"""What `--preload` adds to the template: the modules that it names, and with `auto` those that workers imported."""

import contextlib
import os
import sys
from collections.abc import Collection, Mapping
from typing import Any

from ptlaunch.model.events import Events, Found, Preloaded
from ptlaunch.model.finding import Finding
from ptlaunch.model.plan import RUN_DIR_VARIABLE, Command, Plan
from ptlaunch.supervisor.nonblocking import in_thread
from ptlaunch.warm import checks, import_log
from ptlaunch.warm.template import Contents, Template

_AUTO = "auto"
_MOST_LOG_BYTES = 2**22
_OF_A_RANK = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE"),
    *("ROLE_RANK", "ROLE_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT"),
)
"""They may differ in a later attempt, even if they have not so far."""


class Preloading:
    def __init__(self, plan: Plan, events: Events, template: Template) -> None:
        self._plan = plan
        self._events = events
        self._template = template
        self._log: str | None = None
        self._differing: set[str] = set()
        self._has_learnt = False
        self._told: Preloaded | None = None
        self._packages_before: set[str] | None = None
        if named := [name for name in plan.settings.preload if name != _AUTO]:
            template.import_more(lambda: in_thread(_order_for_named, named, plan.command))

    def log_for(self, env: Mapping[str, str]) -> str | None:
        """Where a worker with this environment is to note its imports, if anywhere."""
        if _AUTO in self._plan.settings.preload:
            self._differing |= checks.differing(env, self._template.env)
            self._log = os.path.join(env[RUN_DIR_VARIABLE], import_log.NAME)
        return self._log

    def learn(self, only_at_first: bool = False) -> None:
        if (log := self._log) and not (only_at_first and self._has_learnt):
            self._has_learnt = True
            avoided = {*_OF_A_RANK, *self._differing}
            self._template.import_more(lambda: in_thread(_order_for_learnt, log, self._plan.command, avoided))

    def tell_of(self, contents: Contents) -> None:
        if self._packages_before is None:
            self._packages_before = set(contents.modules)
            for name in contents.missing:
                self._events.emit(Found(self._not_importable(name)))
        added = sorted(set(contents.modules) - self._packages_before - sys.stdlib_module_names)
        public = tuple(name for name in added if not name.startswith("_"))
        reasons: dict[str, str] = {}
        for module, why in contents.left_out.items():
            reasons.setdefault(module.partition(".")[0], why)
        news = Preloaded(public, tuple(reasons.values()))
        if news != self._told and (news.packages or news.reasons_to_leave_out):
            self._told = news
            self._events.emit(news)

    def _not_importable(self, name: str) -> Finding:
        message = f"{self._plan.settings.given['preload'].source} names {name}, which cannot be imported"
        hint = "give a library's name as `import` spells it; the script's own modules cannot be preloaded"
        return Finding("bad-setting", message, hint, severity="warning", host=self._plan.host.hostname)


def _order_for_named(named: list[str], command: Command) -> dict[str, Any]:
    """A lazy package, such as transformers, is of little use without the names that the script takes from it."""
    wanted = tuple(f"{name}." for name in named)
    taken = (target for target in checks.imports(command) if f"{target.partition(':')[0]}.".startswith(wanted))
    return {"named": named, "taken": [target for target in dict.fromkeys(taken) if target not in named]}


def _order_for_learnt(path: str, command: Command, avoided: Collection[str]) -> dict[str, Any]:
    noted: dict[str, dict[str, None]] = {import_log.IMPORTED: {}, import_log.OWN: {}, import_log.SET: {}}
    with contextlib.suppress(OSError), open(path, "rb") as log:
        for line in os.fsdecode(log.read(_MOST_LOG_BYTES)).split("\n")[:-1]:
            kind, _, name = line.partition(" ")
            noted.get(kind, {})[name] = None
    own = {name.partition(".")[0] for name in noted[import_log.OWN]}
    if command.kind == "module":  # the user's own, even if it is installed
        own.add(command.argv[command.target or 0].partition(".")[0])
    return {
        "learnt": [name for name in noted[import_log.IMPORTED] if name.partition(".")[0] not in own],
        "avoided": [*avoided, *noted[import_log.SET], *checks.variables_changed(command)],
    }
