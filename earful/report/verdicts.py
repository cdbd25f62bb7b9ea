"""A plain verdict on each aspect of a run's health."""

import statistics
from collections.abc import Iterator
from typing import Literal, NamedTuple

from earful.experiment.quality import MEASURES, merit
from earful.report.run import Run

Grade = Literal["good", "watch", "bad"]
Findings = Iterator[tuple[Grade, str]]
_RECENT = 10  # Log lines


class Verdict(NamedTuple):
    check: str
    grade: Grade
    text: str


def judge(run: Run) -> list[Verdict]:
    progress = (
        () if run.ends_non_finite else (_learning, _validation, _collapse, _quality)
    )  # They would judge old lines.
    checks = (_state, *progress, _numerics, _gradient, _data)
    return [Verdict(check.__name__.strip("_").title(), *found) for check in checks for found in check(run)]


def _recent(run: Run, figure: str) -> float | None:
    values = [value for _, value in run.series("train", figure)[-_RECENT:]]
    return statistics.median(values) if values else None


def _state(run: Run) -> Findings:
    if run.failure:
        yield "bad", f"It failed after update {run.updates:,}. {run.failure}"
    elif run.status == "unusable":
        yield "bad", f"It ended at update {run.updates:,}, and must not be built on."
    elif run.status in ("finished", "running", "stopped"):
        yield "good", f"It is {run.status}, at update {run.updates:,}."
    else:
        yield (
            "watch",
            f"It is {run.status}, at update {run.updates:,}. If it was killed, its command resumes it.",
        )


def _learning(run: Run) -> Findings:
    accuracy, trivial, wer = (run.latest(figure) for figure in ("accuracy", "trivial_accuracy", "wer"))
    if run.has_ended and (amiss := run.shortfalls.get("trivial") or run.shortfalls.get("blanks")):
        yield "bad", amiss
    elif wer is not None and wer >= 0.95:
        yield "watch", f"The WER is {wer:.0%}. That is normal only early on, or in the frozen phase."
    elif wer is not None:
        yield "good", f"The validation WER is {wer:.1%}."
    elif accuracy is None:
        yield "watch", "Nothing is logged yet."
    elif (explained := run.latest("explained_variance")) is not None:
        text = f"The student explains {explained:.1%} of its targets' variance."
        yield ("good", text) if explained >= 0.1 else ("watch", f"{text} That is normal only early on.")
    elif trivial is not None:
        text = f"Accuracy is {accuracy:.1%}, where guessing gives {trivial:.1%}."
        yield (
            ("good", text) if accuracy >= 2 * trivial else ("watch", f"{text} That is normal only early on.")
        )


def _validation(run: Run) -> Findings:
    figure, name = ("wer", "WER") if run.series("valid", "wer") else ("loss", "loss")
    if len(points := run.series("valid", figure)) > 1 and not run.has_teacher:
        update, best = min(points, key=lambda point: point[1])
        if points[-1][1] > 1.1 * best:
            yield "watch", f"Its {name} is over 10% above that of update {update:,}. It may be overfitting."
        else:
            yield "good", f"Its {name} is at or near its lowest."


def _collapse(run: Run) -> Findings:
    if lines := [line for line in run.lines if "collapsed" in line]:
        healthy = max((line["update"] for line in lines if not line["collapsed"]), default=0)
        text, rates = f"It has looked collapsed since update {healthy:,}.", run.series("train", "lr")[-2:]
        if lines[-1]["collapsed"] and len(rates) == 2 and rates[0][1] < rates[1][1]:
            yield "watch", f"{text} Early in the warm-up that often passes."
        elif lines[-1]["collapsed"]:
            yield "bad", f"{text} Its loss then means nothing. Go back, with a lower learning rate."
        elif "codes" in run.shortfalls:
            yield "watch", run.shortfalls["codes"]
        elif (spread := run.latest("target_deviation")) is not None:
            yield "good", f"Its targets vary over time, with a deviation of {spread:.2f}."
        elif (used := run.latest("code_perplexity")) and (size := run.latest("codebook_size")):
            yield (
                "good",
                f"Its predictions are well spread, and it uses about {used:,.0f} of {size:,.0f} codes.",
            )
        elif run.latest("trivial_accuracy") is not None:
            yield "good", "Its predictions or codes are well spread."


def _quality(run: Run) -> Findings:
    if run.probe and (name := run.probe.get("chosen_by")) and (best := run.best_layer):
        measure, baseline = MEASURES[name], run.probe["baseline"]
        text = f"{measure.title} is {measure.show(best[name])} in layer {best['layer']}"
        grade: Grade = "good" if merit(best, name) > merit(baseline, name) else "watch"
        yield grade, f"{text}, and {measure.show(baseline[name])} for filter banks."


def _numerics(run: Run) -> Findings:
    if run.ends_non_finite:
        yield "bad", "Its latest loss is not finite. --print-diagnostics 1 shows where values grow."
    elif run.since_start("diverged"):
        yield "bad", "Non-finite gradients stopped it."
    elif (skipped := run.latest("skipped")) is None:
        return
    elif (scale := _recent(run, "loss_scale")) is not None and scale < 8:
        yield "bad", f"The fp16 loss scale is down to {scale:g}. Try --precision bf16, or --inf-check 1."
    elif skipped > (15 + run.updates / 500 if scale else 0):  # fp16 overflows on purpose, to find its scale.
        yield "watch", f"{skipped:,} updates were skipped. --inf-check 1 names the cause of non-finite ones."
    else:
        yield "good", f"{skipped:,} updates were skipped{', as is usual in fp16' * bool(skipped)}."


def _gradient(run: Run) -> Findings:
    norms = [norm for _, norm in run.series("train", "grad_norm")]
    if len(norms) >= 2 * _RECENT and (usual := statistics.median(norms[:-_RECENT])):
        growth = statistics.median(norms[-_RECENT:]) / usual
        text = f"Its norm is {growth:.2g} times what it used to be."
        yield ("good", text) if growth < 5 else ("watch", f"{text} That often precedes divergence.")


def _data(run: Run) -> Findings:
    if (wait := _recent(run, "data_wait")) is not None:
        text = f"It waits for audio {wait:.0%} of the time."
        yield ("good", text) if wait < 0.1 else ("watch", f"{text} Raise --num-workers.")
    if unreadable := {event["cut"]: event["reason"] for event in run.every("unreadable")}:
        cut, reason = min(unreadable.items())
        yield "watch", f"{len(unreadable):,} cuts could not be read. {cut} was skipped, as {reason}."
