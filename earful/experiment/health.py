"""The one place that judges a run's health.

The trainer asks it whether to stop, the run's status whether later stages may build on the run, and the
report prints its verdicts.
"""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from earful.experiment.history import History
from earful.experiment.quality import MEASURES, merit
from earful.io.json_lines import Line
from earful.settings import Settings, setting

Grade = Literal["good", "watch", "bad"]

UNUSABLE = ("non-finite", "collapsed", "trivial", "blanks")  # A run that ends with one has that status.
_NONFINITE_WINDOW = 100  # Updates
_RECENT = 10  # Log lines
_CLEAR_LEAD = 0.2  # Of the trivial accuracy. A constant guess comes this close to it by chance.
_ONLY_BLANKS = 0.99
_FEWEST_CODES = 0.1  # Of the codebook


@dataclass(frozen=True)
class HealthConfig(Settings):
    """Health"""

    max_nonfinite: int = setting(
        10,
        f"stop at so many non-finite updates among the last {_NONFINITE_WINDOW}",
        at_least=1,
        at_most=_NONFINITE_WINDOW,
    )
    inf_check: bool = setting(
        False,
        "name the module behind every non-finite update; slow",
        needs=("--compile 0", lambda s: not (s.compile is True and s.inf_check)),
    )
    collapse_patience: int = setting(
        5000, "stop after so many collapsed updates in a row; 0 is never", at_least=0
    )
    max_unreadable: int = setting(100, "stop when more cuts than this cannot be read", at_least=0)
    sanity_check: bool = setting(False, "try the largest micro-batches first, to run out of memory early")
    print_diagnostics: bool = setting(False, "print the size of activations, weights and gradients, and stop")

    def has_diverged(self, nonfinite: Sequence[int]) -> bool:
        """`nonfinite` holds the numbers of the attempted updates whose gradient was not finite, in order."""
        latest = nonfinite[-self.max_nonfinite :]
        return len(latest) == self.max_nonfinite and latest[-1] - latest[0] < _NONFINITE_WINDOW

    def has_lost_its_audio(self, unreadable: int, cuts: int, share_of_audio: float) -> bool:
        return unreadable > min(self.max_unreadable, cuts // 2) or share_of_audio > 0.5


class Verdict(NamedTuple):
    check: str
    grade: Grade
    text: str
    problem: str | None = None  # Its name, if a run that ends so must be warned of it.


def judge(run: History) -> list[Verdict]:
    checks = [_state, _numerics, _gradient, _data]
    if not _ends_non_finite(run):  # Otherwise these would judge the lines before the divergence.
        checks[1:1] = [_learning, _validation, _collapse, _quality]
    return [verdict for check in checks for verdict in check(run)]


def final_problems(lines: Sequence[Line]) -> dict[str, str]:
    """What is wrong with a run that has ended with these metrics: a warning for each problem's name."""
    verdicts = judge(History(status="finished", lines=lines))
    return {verdict.problem: verdict.text for verdict in verdicts if verdict.problem}


def collapsed_since(lines: Sequence[Line]) -> int | None:
    """The update from which the objective has reported a collapse in every line, up to the latest."""
    since = None
    for line in reversed(lines):
        if line.get("collapsed"):
            since = line["update"]
        elif "collapsed" in line:
            break
    return since


def _ends_non_finite(run: History) -> bool:
    return any(run.latest_line(split).get("loss", 0) is None for split in ("train", "valid"))


def _recent(run: History, metric: str) -> float | None:
    values = [value for _, value in run.series("train", metric)[-_RECENT:]]
    return statistics.median(values) if values else None


def _good_if(is_good: bool, check: str, text: str, otherwise: str) -> Verdict:
    return Verdict(check, "good", text) if is_good else Verdict(check, "watch", f"{text} {otherwise}")


def _state(run: History) -> Iterator[Verdict]:
    if run.failure:
        yield Verdict("State", "bad", f"It failed after update {run.updates:,}. {run.failure}")
    elif run.status == "unusable":
        yield Verdict("State", "bad", f"It ended at update {run.updates:,}, and must not be built on.")
    else:
        text = f"It is {run.status}, at update {run.updates:,}."
        is_known = run.status in ("finished", "running", "stopped")
        yield _good_if(is_known, "State", text, "If it was killed, its command resumes it.")


def _learning(run: History) -> Iterator[Verdict]:
    accuracy = run.latest("accuracy")
    trivial = run.latest("trivial_accuracy")
    explained = run.latest("explained_variance")
    blank_share = run.latest("blank_share") or 0
    wer = run.latest("wer")
    early = "That is normal only early on."
    if run.has_ended and _never_beat_guessing(run):
        text = (
            f"The model never clearly beat the trivial accuracy: it ends at {accuracy:.1%}, where guessing "
            f"gives {trivial:.1%}. Do not build on it. If the run was short, train for more updates; "
            "otherwise lower the learning rate, and check the audio and any labels."
        )
        yield Verdict("Learning", "bad", text, "trivial")
    elif run.has_ended and blank_share >= _ONLY_BLANKS and (run.latest("cer") or 0) > 0.9:
        text = (
            f"The recogniser still emits only blanks ({blank_share:.1%} of frames), so it writes next to "
            "nothing. Every recogniser begins so: train for more updates, with fewer masks (--mask-prob 0) "
            "or another learning rate, or start from a pretrained model."
        )
        yield Verdict("Learning", "bad", text, "blanks")
    elif wer is not None:
        yield _good_if(wer < 0.95, "Learning", f"The validation WER is {wer:.1%}.", early)
    elif accuracy is None:
        yield Verdict("Learning", "watch", "Nothing is logged yet.")
    elif explained is not None:
        text = f"The student explains {explained:.1%} of its targets' variance."
        yield _good_if(explained >= 0.1, "Learning", text, early)
    elif trivial is not None:
        text = f"Accuracy is {accuracy:.1%}, where guessing gives {trivial:.1%}."
        yield _good_if(accuracy >= 2 * trivial, "Learning", text, early)


def _never_beat_guessing(run: History) -> bool:
    split = "valid" if run.latest_line("valid") else "train"
    accuracy = dict(run.series(split, "accuracy"))
    clear_leads = [
        accuracy[update] - trivial > _CLEAR_LEAD * min(trivial, 1 - trivial)
        for update, trivial in run.series(split, "trivial_accuracy")
        if update in accuracy
    ]
    return bool(clear_leads) and not any(clear_leads)


def _validation(run: History) -> Iterator[Verdict]:
    metric, name = ("wer", "WER") if run.series("valid", "wer") else ("loss", "loss")
    points = run.series("valid", metric)
    if len(points) < 2 or run.has_teacher:
        return
    update, best = min(points, key=lambda point: point[1])
    if points[-1][1] > 1.1 * best:
        text = f"Its {name} is over 10% above that of update {update:,}. It may be overfitting."
        yield Verdict("Validation", "watch", text)
    else:
        yield Verdict("Validation", "good", f"Its {name} is at or near its lowest.")


def _collapse(run: History) -> Iterator[Verdict]:
    since = collapsed_since(run.lines)
    if since is None:
        yield from _spread(run)
        yield from _codebook(run)
        return
    text = f"The model has been collapsed since update {since:,}: its outputs hardly depend on the audio."
    rates = [rate for _, rate in run.series("train", "lr")[-2:]]
    is_warming_up = len(rates) == 2 and rates[0] < rates[1]
    if is_warming_up and not run.has_ended:
        yield Verdict("Collapse", "watch", f"{text} Early in the warm-up that often passes.")
    else:
        remedy = "If the run was short, train for more updates; otherwise lower the learning rate."
        yield Verdict("Collapse", "bad", f"{text} Do not build on it. {remedy}", "collapsed")


def _spread(run: History) -> Iterator[Verdict]:
    """The evidence that a run has not collapsed, if its objective logs any."""
    evidence = {
        "target_deviation": "Its targets vary over time, with a deviation of {:.2f}.",
        "prediction_perplexity": "Its predictions vary, with a perplexity of {:,.1f}.",
        "code_perplexity": "Its codes vary, with a perplexity of {:,.1f}.",
    }
    for metric, text in evidence.items():
        value = run.latest(metric)
        if value is not None:
            yield Verdict("Collapse", "good", text.format(value))
            return


def _codebook(run: History) -> Iterator[Verdict]:
    """A line cannot show more codes than it has targets, so one with too few of them is not judged."""
    for line in (run.latest_line("valid"), run.latest_line("train")):
        used = line.get("code_perplexity")
        size = line.get("codebook_size")
        if used and size and (line.get("targets") or 0) >= size:
            break
    else:
        return
    text = f"It uses about {used:,.0f} of {size:,.0f} codes"
    if used >= _FEWEST_CODES * size:
        yield Verdict("Codebook", "good", f"{text}.")
        return
    if "loss_diversity" in line:
        remedy = "Train again with a lower learning rate, or raise --diversity-weight."
    elif run.has_teacher:
        remedy = "Train again with a lower learning rate, an EMA --teacher-decay nearer 1, or larger updates."
    else:
        remedy = (
            "A fixed codebook, such as BEST-RQ's, does not change in training. Check the audio for much "
            "silence, or draw more targets with --num-codebooks."
        )
    yield Verdict("Codebook", "watch", f"{text}, which flatters its accuracy. {remedy}", "codes")


def _quality(run: History) -> Iterator[Verdict]:
    if not run.probe or not run.probe.get("chosen_by"):
        return
    name = run.probe["chosen_by"]
    measure = MEASURES[name]
    best = max(run.probe["layers"], key=lambda layer: merit(layer, name))
    baseline = run.probe["baseline"]
    text = (
        f"{measure.title} is {measure.show(best[name])} in layer {best['layer']}, and "
        f"{measure.show(baseline[name])} for filter banks."
    )
    yield Verdict("Quality", "good" if merit(best, name) > merit(baseline, name) else "watch", text)


def _numerics(run: History) -> Iterator[Verdict]:
    skipped = run.latest("skipped")
    scale = _recent(run, "loss_scale")
    if _ends_non_finite(run):
        text = (
            "The last loss is not finite. Do not build on it. Train again with a lower learning rate; "
            "--print-diagnostics 1 shows where values grow."
        )
        yield Verdict("Numerics", "bad", text, "non-finite")
    elif run.since_start("diverged"):
        yield Verdict("Numerics", "bad", "Non-finite gradients stopped it.")
    elif scale is not None and scale < 8:
        text = f"The fp16 loss scale is down to {scale:g}. Try --precision bf16, or --inf-check 1."
        yield Verdict("Numerics", "bad", text)
    elif skipped is not None:
        expected = 15 + run.updates / 500 if scale else 0  # fp16 overflows on purpose, to find its scale.
        text = f"{skipped:,} updates were skipped."
        if 0 < skipped <= expected:
            text += " That is usual in fp16."
        yield _good_if(skipped <= expected, "Numerics", text, "--inf-check 1 names the cause.")


def _gradient(run: History) -> Iterator[Verdict]:
    norms = [norm for _, norm in run.series("train", "grad_norm")]
    if len(norms) < 2 * _RECENT:
        return
    usual = statistics.median(norms[:-_RECENT])
    if usual:
        growth = statistics.median(norms[-_RECENT:]) / usual
        text = f"Its norm is {growth:.2g} times what it used to be."
        yield _good_if(growth < 5, "Gradient", text, "That often precedes divergence.")


def _data(run: History) -> Iterator[Verdict]:
    wait = _recent(run, "data_wait")
    if wait is not None:
        text = f"It waits for audio {wait:.0%} of the time."
        yield _good_if(wait < 0.1, "Data", text, "Raise --num-workers.")
    unreadable = {event["cut"]: event["reason"] for event in run.every("unreadable")}
    if unreadable:
        cut, reason = min(unreadable.items())
        text = f"{len(unreadable):,} cuts could not be read. {cut} was skipped, as {reason}."
        yield Verdict("Data", "watch", text)
