"""The name and the keys of each event in `--events`. They are part of the contract."""

from typing import Any

from ptlaunch.model import events as e
from ptlaunch.model import exits
from ptlaunch.model.finding import Finding
from ptlaunch.model.job import AttemptRecord
from ptlaunch.report import documents, wording

Fields = tuple[str, dict[str, Any]]
_NAMES: dict[type, str] = {
    e.Waiting: "waiting",
    e.StillWaiting: "still-waiting",
    e.LeadLost: "lead-lost",
    e.RankKilled: "rank-killed",
}


def of(event: e.Event) -> Fields:
    match event:
        case e.Found(finding):
            return "finding", {"finding": documents.finding(finding)}
        case e.TroubleEnded(code, text, rank):
            return "finding-ended", {"code": code, "message": text, "rank": rank}
        case e.StageEntered(stage):
            return "stage", {"stage": stage.value}
        case e.AttemptStarted(assignment):
            return "attempt-started", {"nnodes": assignment.nnodes}
        case e.AttemptEnded(record, goes_on):
            return of_ended_attempt(record, goes_on)
        case e.StopOrdered(why):
            return "stopping", {"message": f"stopping the workers: {why}"}
        case e.SignalReceived(number):
            return "signal", {"signal": exits.signal_name(number)}
        case e.Waiting(e.Wait(finding=Finding() as finding)):
            return "finding", {"finding": documents.finding(finding.as_warning())}
    said = (words for words in wording.of(event) if isinstance(words, str))
    return _NAMES.get(type(event), "note"), {"message": "; ".join(said)}


def of_ended_attempt(record: AttemptRecord, goes_on: bool) -> Fields:
    return "attempt-ended", documents.attempt(record) | {"goes_on": goes_on}
