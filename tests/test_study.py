"""What keeps the study fair and resumable. Its runs are too long for a test."""

from types import SimpleNamespace

import lhotse
import pytest
from lhotse.testing.dummies import dummy_cut, dummy_supervision

from benchmarks.study.__main__ import measure, table
from benchmarks.study.corpus import MINUTES, split_labelled
from benchmarks.study.steps import Steps
from benchmarks.study.trials import TRIALS


def test_a_step_is_done_once_and_refuses_other_settings(tmp_path):
    assert Steps(tmp_path, 1).once("score", ["a"], lambda: {"cer": 1})["cer"] == 1
    assert Steps(tmp_path, 1).once("score", ["a"], lambda: {"cer": 2})["cer"] == 1
    with pytest.raises(SystemExit, match="other settings"):
        Steps(tmp_path, 1).once("score", ["b"], dict)


def test_no_dev_speaker_is_trained_on(tmp_path):
    cuts = [dummy_cut(n, duration=30, supervisions=[dummy_supervision(n)]) for n in range(150)]
    for n, cut in enumerate(cuts):
        cut.supervisions[0].speaker = str(n % 15)
    for split in ("train", "test"):
        lhotse.CutSet(cuts).to_file(tmp_path / f"corpus_cuts_{split}.jsonl.gz")
    dev = split_labelled(tmp_path, tmp_path)["dev_speakers"]
    assert len(dev) == 4
    for minutes in MINUTES:
        subset = lhotse.load_manifest(tmp_path / f"{minutes}.jsonl")
        assert sum(cut.duration for cut in subset) == 60 * minutes
        assert not subset.speakers & set(dev)


def test_a_baseline_gets_as_many_updates_as_any_row():
    for row, by_minutes in TRIALS.items():
        for minutes, trials in by_minutes.items():
            baseline = TRIALS[f"{row.partition('-')[0]}-scratch"][minutes]
            assert max(trial.updates for trial in baseline) >= max(trial.updates for trial in trials)


def test_the_repeated_row_is_chosen_on_dev_and_has_no_teacher():
    dev_and_test = {"hubert": (0.6, 0.1), "iteration2": (0.5, 0.9), "teacher": (0.1, 0.1), "scratch": (1, 1)}

    def row(name, seed, first=None):
        dev, test = dev_and_test[name.partition("-")[2]]
        tuned = {f"{minutes}min": {"dev_cer": dev, "cer": test, "wer": 1} for minutes in MINUTES}
        return {"pnmi": 0.5, "phone_accuracy": 0.5, "baseline": {"pnmi": 0.3, "phone_accuracy": 0.3}, **tuned}

    rows = SimpleNamespace(row=row)
    results = measure(rows, ["zipformer-hubert", "zipformer-iteration2", "zipformer-teacher"], [1, 2])
    repeated = [name for name in results if name.endswith("seed 2")]
    assert repeated == ["zipformer-scratch, seed 2", "zipformer-iteration2, seed 2"]
    assert "zipformer-teacher, seed 1 (its teacher saw transcripts)" in table(results)
