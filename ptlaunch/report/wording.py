"""The words for each event."""

from ptlaunch.model import events as e
from ptlaunch.model import exits, phrases
from ptlaunch.model.finding import Finding
from ptlaunch.model.training import Ledger, Use

_LOSSES = {Use.RECOVERING: "in recovering", Use.REDONE: "in steps that were done again", Use.STALLED: "in stalls"}
_WORTH_NAMING = 0.5
_WAITS = {
    e.Awaited.MASTER: "waiting for the master at {subject}",
    e.Awaited.FORMING: "{subject}",
    e.Awaited.GPU_DRIVER: "waiting for the GPU driver to say whether the GPUs are sound",
    e.Awaited.HEALTH_CHECK: "waiting for the health check {subject}",
    e.Awaited.TORCHRUN: "waiting for torchrun to start the workers: it imports torch, then meets any other nodes",
    e.Awaited.RANKS_TO_END: "waiting for {ranks} to end{subject}",
    e.Awaited.COMMAND_TO_END: "waiting for the command to end, as its ranks have{subject}",
    e.Awaited.OTHERS_TO_FINISH: "this node's workers have finished; waiting for the other nodes",
    e.Awaited.OTHERS_TO_STOP: "this node's workers have ended; waiting for the other nodes{subject}",
    e.Awaited.OTHERS_TO_LAUNCH: "{ranks} starts ranks with {subject}; waiting to see whether every worker does",
    e.Awaited.LEFTOVERS: "waiting up to --shutdown-timeout for what the workers left running: {subject}",
    e.Awaited.CLEAN_UP: "waiting for the last attempt's processes to be gone",
    e.Awaited.LOG_READER: "waiting for the log's reader to take the workers' last lines",
    e.Awaited.NEXT_ATTEMPT: "waiting for the job to form again",
    e.Awaited.VERDICT_HEARD: "the job is over; waiting for {subject} to hear that",
}


def of(event: e.Event) -> list[Finding | str]:
    """What the log shows for an event, which may be nothing."""
    match event:
        case e.Found(finding):
            return [finding]
        case e.Waiting(wait):
            return [wait.finding.as_warning() if wait.finding else _describe(wait)]
        case e.StillWaiting(wait, seconds):
            return [f"after {phrases.seconds(seconds)}, still: {_describe(wait)}"]
        case e.LeadRemarked(text) | e.TroubleEnded(_, text):
            return [text]
        case e.StageEntered():
            return []
        case e.AttemptStarted(assignment, is_routine):
            size = phrases.counted(assignment.nnodes, "node")
            return (
                []
                if is_routine
                else [f"attempt {assignment.attempt} starts with {size}; this is node {assignment.node_rank}"]
            )
        case e.StopOrdered(why, has_a_verdict):
            return ["stopping the workers" if has_a_verdict else f"stopping the workers: {why}"]
        case e.AttemptEnded(record, goes_on, next_step):
            if not goes_on:  # the verdict follows
                return []
            return [record.cause.as_warning(), next_step] if record.cause else [next_step]
        case e.OtherWorkersStart(because):
            return [f"starting the other workers, because {because}"]
        case e.RanOnce():
            return ["the command never asked for its rank, so it has run once (--per-worker runs it for each GPU)"]
        case e.HostsOwnStore(port):
            return [f"the script hosts its own store at port {port}, as it would without torchrun"]
        case e.BackendUnknown(name):
            return [f"ptlaunch does not know the backend {name}, so it can tell a stall only by counts and stacks"]
        case e.SignalReceived(number, grace):
            return [f"{exits.signal_name(number)}: the workers have {phrases.seconds(grace)} to end"]
        case e.SignalNotPassed(number, ranks):
            name = exits.signal_name(number)
            return [f"{name} was not passed to {phrases.numbered('rank', ranks)}, for want of a handler"]
        case e.LeadLost(host):
            return [f"stopping the workers: the lead, {host}, was lost"]
        case e.AwaitingNewLead():
            return ["waiting for the lead to come back"]
        case e.LeftBehind():
            return ["the job has gone on without this node, which now joins it again"]
        case e.CommandKilled(why):
            return [f"killing the command, whose ranks have ended, since {why}"]
        case e.RankKilled(rank, why):
            return [f"killing rank {rank}, since {why}"]
        case e.RankLingers(rank, exception, timeout):
            return [
                f"rank {rank} has raised {exception}; waiting for its threads and exit handlers,"
                f" until it has written nothing for {phrases.seconds(timeout)} (--shutdown-timeout)"
            ]
        case e.LeftoversEnded(processes):
            return [f"ended what the workers left running: {phrases.listing(processes)}"]
        case e.VariableSet(name, value, because):
            return [f"set {name}={value}, because {because}"]
        case e.PortMoved(held, taken):
            return [f"port {held} is in use, so this job meets at port {taken}, which comes from its job and step"]
        case e.StartingCold(because):
            return [f"starting the workers cold despite --warm: {because}"]
        case e.TemplateDropped(because):
            return [f"not using the pre-imported template, because {because}; processes start afresh"]
        case e.Preloaded(packages, reasons):
            added = [f"--preload auto has added {phrases.listing(packages)}"] if packages else []
            return [*added, *([f"--preload auto leaves some out: {phrases.listing(reasons)}"] if reasons else [])]


def recovery(restarts: int, books: Ledger, has_succeeded: bool = True) -> str:
    """The loss of a job that has restarted."""
    parts = {name: books.seconds[use] for use, name in _LOSSES.items()}
    parts["in compiling again"] = books.lost - sum(parts.values())
    named = [f"{phrases.length(seconds)} {name}" for name, seconds in parts.items() if seconds >= _WORTH_NAMING]
    lost = phrases.length(books.lost) if books.is_whole else f"at least {phrases.length(books.lost)}"
    went = "succeeded after" if has_succeeded else "had"
    said = f"the job {went} {phrases.counted(restarts, 'restart')}, and lost {lost}"
    return f"{said}: {', '.join(named)}" if named[1:] else f"{said} {max(parts, key=parts.__getitem__)}"


def _describe(wait: e.Wait) -> str:
    if wait.finding:
        return wait.finding.message
    return _WAITS[wait.what].format(subject=wait.subject, ranks=phrases.numbered("rank", wait.ranks))
