"""A stored recogniser of the bundled sample. docs/results.md says how it was trained.

Training differs between CPUs. With fixed weights, the counts are exact.
"""

import json

import numpy as np
import pytest
import torch
from kit import ROOT, stored, write_arpa, write_audio

from earful.cli.main import main
from earful.data.cuts import read_cuts
from earful.data.manifest import find_manifests
from earful.text.edits import aligned_errors, count_errors

pytestmark = pytest.mark.slow
RECOGNISER = ROOT / "tests/stored/sample-recogniser.pt"


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    main(["prepare", "sample", "--manifest-dir", str(folder)])
    write_arpa(folder / "lm.arpa", read_cuts(find_manifests(folder, "train")).texts)
    return folder


@pytest.fixture
def errors(cli, sample, tmp_path):
    """In the 323 words of the dev split."""

    def decode(checkpoint, *flags):
        cli(
            "decode",
            "--checkpoint",
            checkpoint,
            "--cuts",
            *find_manifests(sample, "dev"),
            "--out-dir",
            tmp_path,
            *flags,
        )
        return json.loads((tmp_path / "scores.json").read_text())["errors"]

    return decode


def test_better_searches_make_fewer_errors(errors, sample, tmp_path):
    found = {
        head: [
            errors(RECOGNISER, "--head", head, "--decoding-method", search)
            for search in ("greedy_search", "beam_search")
        ]
        for head in ("ctc", "transducer")
    }
    assert found == {"ctc": [43, 33], "transducer": [3, 3]}
    assert errors(RECOGNISER, "--lm", sample / "lm.arpa") == 3
    assert json.loads((tmp_path / "scores.json").read_text())["without_lm"]["errors"] == 43


def test_a_long_recording_loses_and_doubles_nothing_at_the_joins(cli, errors, sample, tmp_path):
    """It is made of the sentences that the recogniser gets right one by one.

    That has never seen one sentence follow another, so only a closed vocabulary makes it write the space.
    """
    cuts = read_cuts(find_manifests(sample, "dev"))
    search = ("--lm", sample / "lm.arpa", "--unknown-score", -100)
    errors(RECOGNISER, *search)
    cuts = cuts.take(
        np.array(["->" not in line for line in (tmp_path / "errors.txt").read_text().splitlines()])
    )
    audio = write_audio(tmp_path / "long.flac", np.concatenate([cuts.audio(row) for row in range(len(cuts))]))
    hypothesis = cli("transcribe", RECOGNISER, audio, *search).out.split("\t")[1].strip()
    counts = count_errors([(" ".join(cuts.texts), hypothesis)])
    assert len(cuts) > 40 and counts["insertions"] == counts["deletions"] == 0, aligned_errors(
        " ".join(cuts.texts), hypothesis
    )


def test_both_heads_learn_from_nothing_on_its_encoder(cli, errors, sample, exp, tmp_path):
    checkpoint = stored(RECOGNISER)
    checkpoint["model"] = {name: w for name, w in checkpoint["model"].items() if name.startswith("backbone.")}
    torch.save(checkpoint, tmp_path / "encoder.pt")
    flags = "--use-ctc 1 --use-transducer 1 --ctc-loss-scale 1 --total-updates 200 --lr 1e-2 --max-duration 8"
    flags += " --freeze-finetune-updates 190 --precision fp32 --epoch-interval 99"
    run = ("--pretrained-dir", tmp_path / "encoder.pt", "--manifest-dir", sample, "--exp-dir", exp)
    assert "The head is reset" in cli("finetune", *run, *flags.split()).out
    assert all(errors(exp / "last.pt", "--head", head) < 0.3 * 323 for head in ("ctc", "transducer"))
