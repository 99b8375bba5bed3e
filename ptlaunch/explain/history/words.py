"""How a run is put in words, on the page and in the terminal."""

import time

from ptlaunch.explain.history import clocks
from ptlaunch.explain.history.account import Account
from ptlaunch.model import phrases
from ptlaunch.model.phrases import counted

_DAY = 24 * 3600


def length(seconds: float) -> str:
    if seconds < 3 * _DAY:
        return phrases.length(seconds) if seconds else "0 s"
    days, hours = divmod(round(seconds / 3600), 24)
    return f"{days} d {hours} h"


def date(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(moment))


def share(part: float, whole: float) -> str:
    """Never rounds something to nothing, or to everything."""
    percent = 100 * part / whole if whole else 0.0
    if 0 < percent < 1:
        return "<1%"
    return ">99%" if 99 < percent < 100 else f"{percent:.0f}%"


def job(account: Account) -> str:
    return account.job or "Unnamed job"


def result(account: Account) -> str:
    """Follows `the job`."""
    outcome, attempts = account.outcome, account.attempt_count
    restarts = f" after {counted(attempts - 1, 'restart')}" if attempts > 1 else ""
    if outcome and account.is_partial:
        return f"ended on {account.launchers[0].host}{restarts}, with exit code {outcome.exit_code}"
    if not outcome:
        return f"has no recorded end{restarts}"
    if not outcome.exit_code:
        return f"succeeded{restarts}"
    verb = "was stopped" if outcome.cause and outcome.cause.code == "terminated" else "failed"
    return f"{verb}{restarts if attempts else ' before any attempt'}, with exit code {outcome.exit_code}"


def time_spent(account: Account) -> str:
    if account.recorder:
        return ", ".join(f"{use.value} {length(seconds)}" for use, seconds in account.recorder.uses.items() if seconds)
    return ", ".join(f"{stage.value} {length(seconds)}" for stage, seconds in account.seconds_by_stage.items())


def caveats(account: Account) -> list[str]:
    """What a reader must know to trust the rest."""
    launchers = account.launchers
    found = []
    if account.is_partial:
        found.append(
            f"This is only what {account.recorded_nodes} of the job's {account.size} nodes recorded, up to"
            f" {date(account.end)} UTC. The job may have gone on; the other nodes' files say how it ended."
        )
    elif not account.outcome:
        found.append("The job still ran when this was written, or its launchers were killed.")
    if not account.has_clock:
        found.append("This report is from an earlier ptlaunch, which recorded durations, but no clock times or stages.")
    if any(attempt.started_at is None for attempt in account.attempts):
        found.append("The lead was an earlier ptlaunch, which gave its attempts no clock times, so they are not drawn.")
    if not all(launcher.has_start for launcher in launchers):
        found.append("Some events begin in the middle of a launcher's run, so its earlier time may not be counted.")
    if any(one.is_from_a_report and one.track.known_from > one.track.started_at + 1 for one in launchers):
        found.append("A report keeps only its latest stages, so the timeline begins blank. The totals are complete.")
    if dropped := sum(launcher.events_dropped for launcher in launchers):
        found.append(f"{counted(dropped, 'event')} could not be written while the job ran.")
    if skewed := [launcher for launcher in launchers if abs(launcher.ahead or 0) >= clocks.NOTICEABLE]:
        worst = max(skewed, key=lambda launcher: abs(launcher.ahead or 0))
        ahead, hosts = worst.ahead or 0, counted(len({launcher.host for launcher in skewed}), "host")
        found.append(
            f"The times of {hosts} are moved onto the lead's clock."
            f" That of {worst.host} was {length(abs(ahead))} {'ahead' if ahead > 0 else 'behind'}."
        )
    if len(account.attempts) < account.attempt_count:
        found.append(f"Only {len(account.attempts)} of its {account.attempt_count} attempts are shown.")
    return found
