"""The rules about steps: the meter of one attempt, the job's ledger, repeats, and ruined weights."""

import ast
import random
import textwrap
from dataclasses import replace

import pytest

from ptlaunch.diagnosis.training import evaluation_loops, ledger, merging, repeats, resuming
from ptlaunch.diagnosis.training.meter import Meter, Moment, Sight
from ptlaunch.diagnosis.training.numerics import NumericsRules, Place
from ptlaunch.diagnosis.training.step_times import StepTimes
from ptlaunch.model.finding import Finding
from ptlaunch.model.frames import Frame
from ptlaunch.model.job import AttemptRecord
from ptlaunch.model.numerics import Mark, NonFinite, Numerics, RankNumerics, Replica
from ptlaunch.model.pace import StackSample
from ptlaunch.model.training import STEPS_UNTIL_NUMBERED, Count, Notes, Save, Spent, Training, Use
from ptlaunch.probe.training.numbering import LAST_STEP_READ
from ptlaunch.report import wording
from ptlaunch.rollcall.lead.missing_steps import MissingSteps
from ptlaunch.rollcall.lead.roster import MemberRecord
from ptlaunch.rollcall.messages import Join, Report

TICK = 0.25
EPOCH = 1_800_000_000.0


def at(function, file="/job/train.py", **facts):
    return StackSample(0.0, stack=(Frame(file, 7, function),), **facts)


WORKS, SLEEPS, WAITS = at("train"), at("train", is_asleep=True), at("train", activity="waiting")
SAVES, EVALUATES, COMPILES = at("save_model"), at("validate"), at("compile_inner", "torch/_dynamo/convert_frame.py")


def metered(script):
    """Each entry is a sample and its seconds, and ends with a step if it has a third element."""
    meter, times, count, now, ends_at = Meter(0.0), StepTimes(), Count(), 0.0, 0.0
    for sample, seconds, *steps in script:
        ends_at += seconds
        while now + TICK <= ends_at:
            now += TICK
            times.take(count)
            meter.take(Moment(now, EPOCH + now, [Sight(0, times, sample)]))
        if steps:
            count = Count(count.steps + 1, count.first_at or ends_at, ends_at, count.notes)
        if sample is SAVES:
            count = replace(count, notes=Notes(saved_after=count.steps, saved_at=EPOCH + ends_at))
    return meter.training


def stepping(number, seconds):
    return [(WORKS, seconds, "step")] * number


@pytest.mark.parametrize("seed", range(20))
def test_any_script_is_accounted_for_within_a_twentieth(seed):
    dice = random.Random(seed)
    step = dice.choice([0.01, 0.1, 0.7, 3.0])
    script, truth = [(WORKS, 9), (COMPILES, 12), *stepping(10, step)], {"first_compiling": 12, "stepping": 10 * step}
    pauses = {"saving": SAVES, "evaluating": EVALUATES, "compiling": COMPILES, "stalled": SLEEPS, "unknown": WORKS}
    for name in dice.choices(list(pauses), k=8):
        seconds, number = dice.uniform(8, 30), round(20 / step) + 5
        script += [(pauses[name], seconds), *stepping(number, step)]
        truth[name] = truth.get(name, 0) + seconds
        truth["stepping"] += number * step
    spent, whole = metered(script).spent, sum(entry[1] for entry in script)
    assert spent.total == pytest.approx(whole, abs=TICK + 0.01)
    assert {name: getattr(spent, name) for name in truth} == pytest.approx(truth, abs=0.05 * whole)


@pytest.mark.parametrize(
    ("sample", "unexplained"), [(SLEEPS, 20), (WAITS, 20), (WORKS, 20), (SAVES, 0), (EVALUATES, 0)]
)
def test_only_a_pause_with_no_reason_is_unexplained(sample, unexplained):
    training = metered([*stepping(20, 0.5), (sample, 20)])
    assert training.is_regular and training.unexplained == pytest.approx(unexplained, abs=1)


def test_a_hang_in_the_middle_of_a_long_step_is_unexplained_from_its_start():
    lines = [StackSample(0.0, stack=(Frame("/job/train.py", line, "train"),)) for line in range(4)]
    training = metered([*stepping(9, 2.0), *((line, 0.4) for line in lines), (SLEEPS, 12)])
    assert training.unexplained > 11 and training.spent.evaluating == 0


LOOPS = """
    @torch.no_grad()
    def estimate_loss():
        model.eval()
        for k in range(200):  # evaluates
            losses[k] = model(x).item()  # evaluates
    @torch.no_grad()
    def update_average():
        for weight, average in zip(model.parameters(), averages):
            average.lerp_(weight, 0.1)
    @torch.inference_mode()
    def predict(x):
        return model(x)
    for epoch in range(9):
        fit(loader)
        if is_due:
            estimate_loss()
    for batch in loader:
        model(batch).backward()
        with torch.no_grad():
            total += loss.item()
        if is_due:
            with autocast(), inference_mode():
                while more():  # evaluates
                    judge(model(x))  # evaluates
            for x in held_out:  # evaluates
                with torch.no_grad():  # evaluates
                    model(x)  # evaluates
            with torch.no_grad():
                scores = [judge(model(x)) for x in held_out]  # evaluates
            for x in held_out:  # evaluates
                predict(x)  # evaluates
            while not os.path.exists("go"):
                time.sleep(1)
    for batch in loader:
        with torch.no_grad():
            wanted = teacher(batch)
        train_step(batch, wanted)
"""


def test_the_loops_that_evaluate():
    source = textwrap.dedent(LOOPS)
    marked = {number for number, line in enumerate(source.splitlines(), 1) if "# evaluates" in line}
    assert evaluation_loops.lines(ast.parse(source)) == marked


def test_steps_that_cannot_be_counted_are_no_stall():
    assert metered([*stepping(5, 0.5), (WAITS, 3600)]).spent.stalled == 0


def test_steps_of_any_length_are_not_regular():
    assert not metered(
        [(WORKS, seconds, "step") for seconds in (1, 9, 0.5, 30, 2, 14, 0.3, 20)] + [(WORKS, 1)]
    ).is_regular


@pytest.mark.parametrize(("step", "is_regular", "limit"), [(0.1, True, 15), (4.0, True, 40), (0.1, False, None)])
def test_missing_steps_are_overdue_in_time_for_a_survey(step, is_regular, limit):
    missing, training = MissingSteps(0.0, is_on=True), Training(50, step_seconds=step, is_regular=is_regular)
    missing.heard(MemberRecord(Join("", "a", 0, 1, 1), 0, 0.0, report=Report(training=training)), 100.0)
    overdue = [seconds for seconds in range(60) if missing.are_overdue(100.0 + seconds)]
    assert (limit * 0.7 <= overdue[0] <= limit - 3) if limit else not overdue


def test_a_node_that_waits_takes_the_word_of_the_one_that_knows_why():
    waiting = Training(50, spent=Spent(stepping=50, stalled=40))
    saver = Training(50, save=Save(40, 1, 2), spent=Spent(stepping=50, saving=10, stalled=30))
    evaluator = Training(50, spent=Spent(stepping=50, evaluating=25, stalled=15))
    whole = merging.merged([waiting, None, saver, evaluator])
    assert whole.spent == Spent(stepping=50, saving=10, evaluating=25, stalled=5) and whole.save.steps == 40


def test_a_step_counts_once_every_node_has_made_it():
    ahead, lost = Training(25, spent=Spent(stepping=50)), Training(22, spent=Spent(stepping=45))
    assert merging.merged([ahead, replace(ahead, steps=24), lost]).steps == 24


def failure(message="rank 1 (node 1, b) raised ValueError: 17 is odd", line=7):
    return Finding("worker-exception", message, "", (f"at train.py:{line} in step",), host="b")


def history(*runs, cause=failure):
    """Each run is its first step, its steps of a second, and those before its save; 5 s start it, and 1 s follows."""
    records, now = [], EPOCH
    for number, (before, made, saved, *facts) in enumerate(runs):
        save = saved and Save(saved, now + 5 + saved, now + 6 + saved)
        training = Training(made, before, save=save, spent=Spent(importing=5, stepping=made), **dict(facts))
        records.append(AttemptRecord(number, 2, ("a", "b"), 5 + made, "failed", cause(), (), now, training))
        now += 6 + made
    return records


LOADS_THE_SAVE = ("loaded_from", EPOCH + 5 + 80.5)


@pytest.mark.parametrize(
    ("later", "useful", "redone", "unknown"),
    [
        ((80, 50, None), 130, 20, 0),
        ((0, 50, None), 50, 100, 0),
        ((40, 50, None), 90, 60, 0),
        ((None, 50, None, LOADS_THE_SAVE), 130, 20, 0),
        ((0, 50, None, LOADS_THE_SAVE), 130, 20, 0),
        ((None, 50, None, ("had_state", True)), 130, 0, 20),
        ((None, 50, None), 50, 0, 100),
        ((0, 50, None, ("loaded_from", EPOCH + 45)), 50, 0, 100),
        ((0, 50, None, ("loaded_from", EPOCH - 9000)), 50, 100, 0),
    ],
    ids=["resumed", "afresh", "older", "by file", "weights", "restored", "no sign", "older weights", "pretrained"],
)
def test_what_is_redone(later, useful, redone, unknown):
    books = ledger.of(history((0, 100, 80), later), waited=3, lived=164, goes_on=False)
    wanted = {"useful": useful, "redone": redone, "unknown": unknown, "waiting": 3, "starting": 5, "recovering": 6}
    assert {use.value: seconds for use, seconds in books.seconds.items() if seconds} == pytest.approx(
        {use: seconds for use, seconds in wanted.items() if seconds}
    )
    assert books.lost == pytest.approx(6 + redone) and books.is_whole == (not unknown)


@pytest.mark.parametrize(
    ("runs", "useful", "redone_by_attempt"),
    [
        ([(0, 45, 40), (0, 10, None), (40, 20, None)], 60, [5, 10]),
        ([(0, 45, 40), (0, 10, None), (0, 12, None), (40, 20, None)], 60, [5, 10, 12]),
        ([(0, 45, 40), (20, 10, None), (40, 20, None)], 60, [5, 10]),
        ([(0, 45, 40), (0, 15, 10), (10, 20, None)], 30, [45, 5]),
        ([(0, 45, 40), (40, 10, None), (60, 20, None)], 70, [5, 0]),
    ],
    ids=["afresh", "afresh twice", "from an older save", "overwritten", "steps that no node told of"],
)
def test_an_attempt_that_no_later_one_builds_on_undoes_nothing(runs, useful, redone_by_attempt):
    records = history(*runs)
    records = [replace(one, cause=replace(one.cause, host=str(one.attempt))) for one in records]
    books = ledger.of(records, waited=0, lived=0, goes_on=False)
    assert books.seconds[Use.USEFUL] == pytest.approx(useful)
    lost = [loss.seconds for loss in sorted(books.losses, key=lambda loss: loss.host)]
    assert lost[:-1] == pytest.approx([6 + seconds for seconds in redone_by_attempt])


CHANGED = ("changed_optimizer", True)


@pytest.mark.parametrize(
    ("runs", "redone", "unknown"),
    [
        ([(0, 100, 80, CHANGED), (0, 50, None)], 0, 100),
        ([(0, 100, 80), (0, 50, None, CHANGED)], 0, 100),
        ([(0, 100, 80, CHANGED), (10, 50, None, LOADS_THE_SAVE)], 20, 0),
        ([(0, 100, 80, CHANGED), (10, 50, None, ("had_state", True))], 0, 20),
    ],
    ids=["skips what it finished", "shows it later", "resumes a later stage", "restored"],
)
def test_step_numbers_place_nothing_in_a_job_that_changes_its_optimizer(runs, redone, unknown):
    seconds = ledger.of(history(*runs), 0, 0, False).seconds
    assert (seconds[Use.REDONE], seconds[Use.UNKNOWN]) == (redone, unknown) and not resuming.not_resumed(history(*runs))


def test_the_lead_waits_for_as_many_steps_as_the_probe_reads():
    assert STEPS_UNTIL_NUMBERED == LAST_STEP_READ


def test_steps_are_lost_only_once_and_the_last_line_has_them():
    books = ledger.of(history((0, 100, 80), (80, 10, None), (0, 0, None), (0, 200, None)), 0, 0, False)
    assert (books.seconds[Use.REDONE], books.seconds[Use.USEFUL]) == (110, 200)
    assert wording.recovery(3, books).endswith("lost 2 min: 18 s in recovering, 110 s in steps that were done again")


def test_a_job_with_no_steps_is_unknown_and_not_useful():
    records = [replace(one, training=Training(spent=Spent(2, 98))) for one in history((0, 95, None), (0, 95, None))]
    books = ledger.of(records, 0, 201, False)
    assert books.seconds[Use.UNKNOWN] == 196 and "at least 3 s in recovering" in wording.recovery(1, books)


@pytest.mark.parametrize(
    ("runs", "began_at"),
    [
        ([(0, 100, 80), (0, 3, None)], 0),
        ([(500, 100, 80), (500, 3, None)], 500),
        ([(0, 100, 80), (0, 0, None), (0, 3, None)], 0),
        ([(0, 100, 80), (77, 3, None)], None),
        ([(0, 100, None), (0, 3, None)], None),
        ([(0, 100, 80), (None, 3, None)], None),
        ([(0, 100, 80), (0, 3, None, LOADS_THE_SAVE)], None),
        ([(0, 100, 80), (80, 9, None), (80, 3, None)], None),
    ],
)
def test_not_resumed(runs, began_at):
    finding = resuming.not_resumed(history(*runs))
    assert f"began at step {began_at}," in finding.message if began_at is not None else not finding


@pytest.mark.parametrize(
    ("runs", "count"),
    [
        ([(0, 100, 80), (80, 20, None), (80, 20, None)], 3),
        ([(0, 100, 80), (80, 40, 30), (110, 10, None)], 2),
        ([(0, 100, 80), (80, 0, None), (80, 0, None)], 3),
        ([(0, 10, 5), (5, 10, 5), (10, 10, 5)], 1),
        ([(None, 10, 5), (None, 10, 5)], 1),
        ([(None, 10, None), (None, 10, None)], 1),
        ([(0, 100, 80), (0, 100, 80)], 2),
        ([(None, 0, None), (None, 0, None)], 2),
    ],
)
def test_failures_without_progress(runs, count):
    assert repeats.without_progress(history(*runs)) == count


def test_a_sweep_that_saves_each_model_under_its_own_name_makes_progress():
    first, second = history((0, 20, 20), (0, 20, 20))
    elsewhere = replace(second.training, save=replace(second.training.save, path=1))
    assert repeats.without_progress([first, replace(second, training=elsewhere)]) == 1


def test_a_long_job_with_no_steps_is_not_known_to_be_stuck():
    records = [replace(one, training=Training(spent=Spent(2, 3600))) for one in history((0, 0, None), (0, 0, None))]
    assert repeats.without_progress(records) == 1


@pytest.mark.parametrize(
    ("other", "is_alike"),
    [
        (replace(failure("rank 6 (node 3, d) raised ValueError: 3 is odd"), host="d"), True),
        (failure(line=8), False),
        (failure("rank 1 (node 1, b) raised KeyError: 17 is odd"), False),
    ],
)
def test_like_failures(other, is_alike):
    first, second = history((0, 10, None), (0, 10, None))
    assert bool(repeats.describe([first, replace(second, cause=other)])) == is_alike


def told(*nodes):
    rules = NumericsRules()
    for number, numerics in enumerate(nodes):
        rules.take(Place(number, f"host{number}"), numerics, 0.0)
    found = rules.due(10.0, 1000, is_over=False)
    assert not rules.due(20.0, 1000, is_over=True)
    return found[0] if found else None


def spoilt(step, own=None, clean_at=None, all_clean_at=None):
    clean_at = step - 1 if clean_at is None else clean_at
    return NonFinite(step, clean_at, clean_at if all_clean_at is None else all_clean_at, "gradients", "w", own)


@pytest.mark.parametrize(
    ("ranks", "blamed"),
    [
        ([spoilt(9, False), spoilt(9, True), spoilt(9, False)], 1),
        ([spoilt(10), spoilt(10), spoilt(9)], None),
        ([None, spoilt(9), None], None),
        ([None, spoilt(9, True), None], 1),
        ([spoilt(9)], 0),
        ([spoilt(9), spoilt(9), spoilt(9)], None),
        ([spoilt(9, True), spoilt(9, True), spoilt(9, False)], None),
        ([spoilt(9), spoilt(9, True), spoilt(9, False)], None),
        ([spoilt(12, clean_at=5), spoilt(9), spoilt(12, clean_at=5)], None),
        ([spoilt(9, False), spoilt(10, True), spoilt(10, True)], None),
    ],
)
def test_a_rank_is_blamed_for_a_nan_only_if_the_others_are_known_to_be_clean(ranks, blamed):
    finding = told(*(Numerics((RankNumerics(rank, 20, found),)) for rank, found in enumerate(ranks)))
    assert finding.rank == blamed and "in step 1009" in finding.message and finding.severity == "warning"


def test_the_only_rank_that_looked_before_a_quick_job_ended_is_not_blamed():
    ranks = [None, spoilt(20, True, clean_at=12), None]
    assert told(*(Numerics((RankNumerics(rank, 20, found),)) for rank, found in enumerate(ranks))).rank is None


CANNOT_TELL = "it was first seen on ranks 0-2; ptlaunch cannot tell where it began"
MAY_BE_EARLIER = "it may have begun earlier in another parameter, since all were last checked after step 1003"


@pytest.mark.parametrize(
    ("ranks", "evidence"),
    [
        ([spoilt(9, True)] * 3, (CANNOT_TELL,)),
        ([spoilt(9, True, clean_at=5)] * 3, (CANNOT_TELL,)),
        ([spoilt(9, True, all_clean_at=3)] * 3, (CANNOT_TELL, MAY_BE_EARLIER)),
        ([spoilt(9, all_clean_at=3)], (MAY_BE_EARLIER,)),
        ([spoilt(9, own, all_clean_at=3) for own in (True, True, False)], ("it began on ranks 0-1",)),
        ([spoilt(9, own, all_clean_at=3) for own in (False, True, False)], ()),
    ],
)
def test_only_a_sound_rank_shows_that_a_nan_has_not_come_through_the_weights(ranks, evidence):
    finding = told(*(Numerics((RankNumerics(rank, 20, found),)) for rank, found in enumerate(ranks)))
    assert finding.evidence[1:] == evidence


@pytest.mark.parametrize(
    ("found", "said"),
    [
        (spoilt(9), "came into the gradients in step 1009"),
        (spoilt(9, clean_at=5), "came into the gradients between steps 1006 and 1009"),
        (NonFinite(1, 0, 0, "weights", "w"), "is in the weights after step 1001, and may have been from the start"),
    ],
)
def test_the_parameter_in_which_a_nan_was_seen_is_not_given_as_its_source(found, said):
    finding = told(Numerics((RankNumerics(0, 20, found),)))
    assert said in finding.message and finding.evidence == ("it was seen in w, and other parameters may have it too",)


@pytest.mark.parametrize(
    ("sums", "blamed", "text"),
    [
        (["aaaabbbb", "aaaabbbb", "aaaacccc"], 2, "the first that differs is second"),
        (["aaaabbbb", "ddddbbbb"], None, "no majority"),
        (["aaaabbbb"] * 3 + ["ddddbbbb", "eeeebbbb"], None, "ranks 3-4 differ from the other 3"),
        (["aaaabbbb"] * 3, None, None),
    ],
)
def test_the_odd_replica(sums, blamed, text):
    replicas = [Replica("k", len(sums), ("first", "second"), (Mark(8, one, (n,)),)) for n, one in enumerate(sums)]
    finding = told(*(Numerics((RankNumerics(n, 9),), (replica,)) for n, replica in enumerate(replicas)))
    assert (finding.rank == blamed and text in "\n".join(finding.evidence)) if text else not finding


def test_sums_of_other_steps_or_groups_are_not_compared():
    marks = [("k", 8, "aaaa"), ("k", 16, "bbbb"), ("other", 8, "cccc")]
    replicas = [Replica(key, 2, (), (Mark(step, sums, (n,)),)) for n, (key, step, sums) in enumerate(marks)]
    assert not told(*(Numerics((), (replica,)) for replica in replicas))
