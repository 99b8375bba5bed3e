"""What a group of workers needs, and what outlasts it."""

from dataclasses import dataclass, field

from ptlaunch.model.events import Events
from ptlaunch.model.plan import Plan
from ptlaunch.supervisor.run_folder import RunFolder
from ptlaunch.supervisor.tasks import Tasks
from ptlaunch.workers.log_folders import LogFolders
from ptlaunch.workers.log_reader import LogReader
from ptlaunch.workers.machine import Machine
from ptlaunch.workers.probes import Probes
from ptlaunch.workers.spawner import Spawner


@dataclass(frozen=True)
class Services:
    plan: Plan
    events: Events
    tasks: Tasks
    folder: RunFolder
    spawner: Spawner
    probes: Probes
    log_reader: LogReader
    machine: Machine
    log_folders: LogFolders = field(default_factory=LogFolders)
