"""A recogniser that really learns the bundled sample. It is a Zipformer, which needs the fewest updates."""

import json

import numpy as np
import pytest
from kit import write_arpa, write_audio

from earful.cli.main import main
from earful.data.cuts import read_cuts
from earful.data.manifest import find_manifests
from earful.data.scoring import count_errors

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    main(["prepare", "sample", "--manifest-dir", str(folder)])
    write_arpa(folder / "lm.arpa", read_cuts(find_manifests(folder, "train")).texts)
    return folder


@pytest.fixture(scope="module")
def recogniser(sample):
    """CTC from scratch, then both heads on that encoder: a transducer's updates are slower."""
    first, both = sample / "ctc", sample / "both"
    common = [
        "finetune",
        f"--manifest-dir={sample}",
        "--scheduler=three-stage",
        "--precision=fp32",
        "--epoch-interval=99",
    ]
    model = "--preset tiny --encoder zipformer --frontend fbank --base-lr 0.045 --total-updates 1200"
    main([*common, *model.split(), f"--exp-dir={first}"])
    heads = "--use-ctc 1 --use-transducer 1 --ctc-loss-scale 1 --total-updates 600"
    main([*common, *heads.split(), f"--pretrained-dir={first}", f"--exp-dir={both}"])
    return both / "last.pt"


def test_both_heads_learn_and_better_searches_do_no_harm(cli, sample, recogniser, tmp_path):
    def wer(*flags):
        cli(
            "decode",
            "--checkpoint",
            recogniser,
            "--cuts",
            *find_manifests(sample, "dev"),
            "--out-dir",
            tmp_path,
            *flags,
        )
        return json.loads((tmp_path / "scores.json").read_text())["wer"]

    greedy = {head: wer("--head", head) for head in ("ctc", "transducer")}
    for head in greedy:
        assert greedy[head] < 0.3
        # The likelier hypothesis can be the wronger one by a word or two, and training differs between CPUs.
        assert wer("--head", head, "--decoding-method", "beam_search") <= greedy[head] + 2 / 323
    assert wer("--lm", sample / "lm.arpa") < greedy["ctc"]


def test_a_long_recording_loses_and_doubles_nothing_at_the_joins(cli, sample, recogniser, tmp_path):
    cuts = read_cuts(find_manifests(sample, "dev"))
    audio = write_audio(tmp_path / "long.flac", np.concatenate([cuts.audio(row) for row in range(len(cuts))]))
    heard = cli("transcribe", recogniser, audio, "--lm", sample / "lm.arpa").out.split("\t")[1].strip()
    counts = count_errors([(" ".join(cuts.texts), heard)])
    # The recogniser itself may slip once or twice. A fault at the joins would show at most of the 47.
    assert counts["insertions"] + counts["deletions"] <= 2
