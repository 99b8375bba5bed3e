"""Starts torchrun and the workers: forked from the template where that is safe, and afresh otherwise."""

import contextlib
import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import tenacity

from ptlaunch.diagnosis.failure import spawning
from ptlaunch.model.events import Events, StartingCold, TemplateDropped
from ptlaunch.model.plan import Plan
from ptlaunch.plan import torchrun
from ptlaunch.supervisor.children import Children, Launch, OnExit
from ptlaunch.supervisor.nonblocking import in_thread
from ptlaunch.warm.template import ForkLost, Template, Unavailable
from ptlaunch.workers.probes import BOOT_FOLDER

if TYPE_CHECKING:
    from ptlaunch.warm.preloading import Preloading

_TRIES = 12
_BETWEEN_TRIES = 0.25

_FOR_WARM_WORKERS = ("torch._dynamo",)
"""Building an optimizer or DDP imports it, which takes as long as torch itself."""


class Spawner:
    def __init__(self, plan: Plan, events: Events) -> None:
        self._plan = plan
        self._events = events
        self.children = Children(plan.settings.signals_to_handle)
        self.template: Template | None = None
        self._preloading: Preloading | None = None
        self._reasons_to_be_cold: set[str] = set()
        self._warm = plan.settings.warm and self._can_be_warm()

    def preload(self, variables: Mapping[str, str]) -> None:
        """Starts the template, if there is to be one."""
        plan = self._plan
        if self._why_no_template() or plan.fault:
            return
        modules = [torchrun.MODULE, *(_FOR_WARM_WORKERS if self._warm else ())]
        env = {**plan.launching.environment(plan, torchrun.planned_assignment(plan)), **variables}
        try:
            self.template = Template(self.children, env, modules)
        except OSError as error:
            self._events.emit(TemplateDropped(f"it could not be started ({error.strerror})"))
            return
        if self._warm and plan.settings.preload:
            from ptlaunch.warm.preloading import Preloading

            self._preloading = Preloading(plan, self._events, self.template)

    def learn(self) -> None:
        """Has `--preload auto` add what the workers have imported by now to the template."""
        if self._preloading and self.template:
            self._preloading.learn()

    @property
    def is_warm(self) -> bool:
        return self._warm

    async def prepared(self) -> bool:
        """Waits for the template's imports. True if torchrun will then start in an instant."""
        if self.template:
            if self._preloading:
                self._preloading.learn(only_at_first=True)
            try:
                contents = await self.template.ready()
                if self._preloading:
                    self._preloading.tell_of(contents)
            except Unavailable as why:
                self._drop_template(why)
        return self.template is not None

    async def start_torchrun(self, launch: Launch, on_exit: OnExit, is_the_stand_in: bool) -> int:
        # With no torchrun this is the stand-in itself, which must outlive the launcher to clean up after it.
        launch = replace(launch, outlives_launcher=is_the_stand_in)

        async def start() -> int:
            forked = await self._fork(lambda template: template.fork(launch, on_exit))
            return forked or self.children.spawn_helper(launch, on_exit)

        return await _despite_shortages(start)

    async def start_worker(self, launch: Launch, on_exit: OnExit) -> int:
        async def start() -> int:
            if self._warm and (pid := await self._fork(lambda template: self._fork_worker(template, launch, on_exit))):
                return pid
            return await self.children.spawn_worker(launch, on_exit)

        return await _despite_shortages(start)

    def close(self) -> None:
        if self.template:
            self.template.close()

    async def _fork(self, fork: Callable[[Template], Awaitable[int | None]]) -> int | None:
        """Forks from the template. Returns None if the process must be started afresh instead."""
        if self.template:
            try:
                with contextlib.suppress(ForkLost):
                    return await fork(self.template)
            except Unavailable as why:
                self._drop_template(why)
        return None

    async def _fork_worker(self, template: Template, launch: Launch, on_exit: OnExit) -> int | None:
        from ptlaunch.warm import checks

        command, loaded = self._plan.command, await template.ready()
        inherited = {**template.env, **loaded.set_by_imports}
        obstacle = await in_thread(
            checks.import_obstacle, command, launch.env, inherited, loaded.variables, loaded.modules
        )
        if obstacle:
            self._start_cold(obstacle)
            return None
        return await template.fork(
            launch,
            on_exit,
            target=command.target,
            kind=command.kind,
            probe=None if self._plan.settings.no_probe else os.path.join(BOOT_FOLDER, "sitecustomize.py"),
            log=self._preloading.log_for(launch.env) if self._preloading else None,
            prefixes=checks.READ_IN_C,
        )

    def _why_no_template(self) -> str | None:
        if self._plan.launching.script_starts_ranks:
            return "a command that runs once per node has no template to fork from"
        if self._plan.settings.no_template:
            return "--no-template leaves no template to fork from"
        return None if self.children.adopts_orphans else "forking needs Linux"

    def _can_be_warm(self) -> bool:
        from ptlaunch.warm import checks

        obstacle = self._why_no_template() or checks.command_obstacle(self._plan.command, self._plan.environment)
        if obstacle:
            self._start_cold(obstacle)
        return obstacle is None

    def _start_cold(self, because: str) -> None:
        if because not in self._reasons_to_be_cold:
            self._reasons_to_be_cold.add(because)
            self._events.emit(StartingCold(because))

    def _drop_template(self, why: Unavailable) -> None:
        if self.template:
            self.template = None
            self._events.emit(TemplateDropped(str(why)))


async def _despite_shortages(start: Callable[[], Awaitable[int]]) -> int:
    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(spawning.may_pass),
        stop=tenacity.stop_after_attempt(_TRIES),
        wait=tenacity.wait_fixed(_BETWEEN_TRIES),
        reraise=True,
    )
    return await retrying(start)
