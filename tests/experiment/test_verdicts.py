"""The trainer, the run's status and the report reach one verdict."""

import json

import pytest
from kit import metrics

from earful.experiment.health import HealthConfig, collapsed_since, final_problems, judge
from earful.experiment.history import History
from earful.objectives.hubert import Hubert
from earful.objectives.recognition.ctc import CtcHead
from earful.report.run import find_runs

GOOD = {"split": "train", "update": 1, "loss": 1.0, "accuracy": 0.3, "trivial_accuracy": 0.1}


def grades(status, *lines):
    return {verdict.check: verdict.grade for verdict in judge(History(status=status, lines=lines))}


@pytest.mark.parametrize(
    ("used", "targets", "grade"),
    [(2000, 10_000, "good"), (300, 10_000, "watch"), (300, 400, None), (2000, 3000, None), (300, None, None)],
)
def test_a_codebook_is_judged_only_on_enough_targets(used, targets, grade):
    line = GOOD | {"code_perplexity": used, "codebook_size": 8192, "targets": targets}
    assert grades("finished", line).get("Codebook") == grade
    assert ("codes" in final_problems([line])) == (grade == "watch")


def test_a_small_dev_split_leaves_the_codebook_to_the_training_lines():
    train = GOOD | {"code_perplexity": 2000, "codebook_size": 8192, "targets": 10_000}
    valid = train | {"split": "valid", "code_perplexity": 300, "targets": 400}
    assert grades("finished", train, valid)["Codebook"] == "good"


@pytest.mark.parametrize(
    ("sign", "flag"),
    [
        ("loss_diversity", "--diversity-weight"),
        ("teacher_decay", "--teacher-decay"),
        ("lr", "--num-codebooks"),
    ],
)
def test_the_remedy_for_few_codes_suits_the_objective(sign, flag):
    line = GOOD | {"code_perplexity": 9, "codebook_size": 128, "targets": 500, sign: 0.9}
    assert flag in final_problems([line])["codes"]


def test_a_collapse_in_the_warm_up_is_bad_once_the_run_has_ended():
    lines = [GOOD | {"update": n, "lr": n / 100, "collapsed": int(n != 2)} for n in (1, 2, 3, 4)]
    assert collapsed_since(lines) == 3 and collapsed_since(lines[:2]) is None
    assert grades("running", *lines)["Collapse"] == "watch"
    assert grades("unusable", *lines)["Collapse"] == "bad"


def test_divergence_counts_recent_updates_only():
    config = HealthConfig(max_nonfinite=3)
    assert config.has_diverged([5, 50, 104])
    assert not config.has_diverged([5, 50, 105]) and not config.has_diverged([5, 6])


def test_a_collapse_is_timed_across_a_resume(train, exp, monkeypatch):
    monkeypatch.setattr(Hubert, "collapse", lambda self, metrics: "Planted.")
    train(max_updates=3, collapse_patience=4)
    train(max_updates=20, collapse_patience=4, fails=True)
    assert metrics(exp, "train")[-1]["update"] == 5


@pytest.mark.parametrize("problem", ["trivial", "blanks"])
def test_the_log_the_status_and_the_report_agree(train, finetune, exp, monkeypatch, problem):
    monkeypatch.setattr(CtcHead, "greedy_search", lambda self, rows: [[] for _ in rows])
    result = train(max_updates=2, lr=1e-9) if problem == "trivial" else finetune(max_updates=1)
    (run,) = find_runs([exp])
    verdict = next(verdict for verdict in judge(run) if verdict.problem == problem)
    assert verdict.grade == "bad" and run.status == "unusable" and verdict.text in result.err
    ending = json.loads((exp / "events.jsonl").read_text().splitlines()[-1])
    assert verdict.text in ending["warnings"]
    assert all(line["targets"] > 0 for line in run.lines)
