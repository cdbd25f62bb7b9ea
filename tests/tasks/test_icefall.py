"""icefall's manifests and commands work as they are."""

import os
import subprocess
import sys

import lhotse
import pytest
from kit import ROOT, stored

from earful.data.label_folder import read_labels
from earful.tasks.resolution import resolve

USERS_COMMAND = """--world-size 4 --num-epochs 100 --start-epoch 30 --use-fp16 1
    --exp-dir zipformer/exp3/pretrain --manifest-dir data/raw --full-libri 1 --max-duration 300
    --accum-grad 4 --do-normalize 0 --mask-prob 0.8 --dropout-input 0.1 --dropout-features 0.1
    --feature-grad-mult 0.1 --untie-final-proj 1 --num-encoder-layers 2,2,3,4,3,2
    --feedforward-dim 512,768,1024,1536,1024,768 --encoder-dim 192,256,448,768,448,192
    --encoder-unmasked-dim 192,192,256,256,256,192 --base-lr 0.045"""


@pytest.fixture
def raw(corpus, tmp_path):
    """Writes icefall's manifests, with each cut's label string passed through `change`."""
    labels = read_labels(corpus / "labels")
    cuts = list(lhotse.load_manifest(corpus / "manifests/audio_cuts_train.jsonl.gz"))

    def write(change=str):
        for cut in cuts:
            cut.custom = {"kmeans": change(" ".join(map(str, labels[cut.id][::2])))}
        (tmp_path / "data/raw").mkdir(parents=True, exist_ok=True)
        for split, part in {
            "train-clean-100": cuts[:8],
            "train-other-500": cuts[8:20],
            "dev-clean": cuts[20:],
        }.items():
            lhotse.CutSet(part).to_file(tmp_path / f"data/raw/librispeech_cuts_{split}.jsonl.gz")
        return {"manifest_dir": tmp_path / "data/raw", "label_dir": None}

    return write


@pytest.mark.slow
def test_a_users_command(raw, tmp_path):
    raw()
    command = [
        sys.executable,
        ROOT / "zipformer/pretrain.py",
        *USERS_COMMAND.split(),
        "--start-epoch=1",
        "--dry-run=1",
    ]
    out = subprocess.check_output(
        command, cwd=tmp_path, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    # icefall counts 94,561,917, of which 7,041 are never used.
    assert "94.6 M parameters (94,554,876)" in out and "up to 4,800 s" in out


def test_labels_in_the_cuts_need_no_label_dir(train, raw, exp):
    assert "train: 8 cuts" in train(max_updates=2, full_libri=False, encoder="zipformer", **raw()).out
    assert stored(exp / "last.pt")["model"]["head.weight"].size(0) == 504
    relabelled = raw(lambda text: text.replace("3", "4"))
    assert "labels differ" in train(full_libri=False, encoder="zipformer", fails=True, **relabelled).err


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (str, {"label_rate": 100}, "Check --label-rate"),
        (str, {"num_classes": 5}, "out of range"),
        (lambda text: text + " x", {}, "line 1: custom.kmeans of cut clip00 is not whole numbers"),
        (lambda text: "-1 " + text, {}, "from 0 to 65,535"),
        (lambda text: None if len(text) > 1500 else text, {}, "no labels for the cuts"),
    ],
)
def test_bad_labels_in_the_cuts_are_refused(train, raw, change, flags, message):
    assert message in train(fails=True, **raw(change), **flags).err


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("adamw", "linear")),
        ({"base_lr": 0.045}, ("scaled-adam", "eden")),
        ({"encoder": "zipformer"}, ("scaled-adam", "eden")),
        ({"encoder": "zipformer", "optimizer": "adamw"}, ("adamw", "linear")),
    ],
)
def test_the_optimiser_follows_the_encoder_and_base_lr(given, expected):
    choices = resolve(given).run.model.choices
    assert (choices.optimizer, choices.scheduler) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"encoder": "zipformer", "lr": 1e-3}, "needs --optimizer adamw"),
        ({"optimizer": "adamw", "base_lr": 0.045}, "needs --optimizer scaled-adam"),
        ({"encoder": "zipformer", "num_heads": "2,2"}, "--num-heads has 2 numbers"),
        ({"encoder": "zipformer", "cnn_module_kernel": 4}, "must be odd"),
        ({"encoder": "zipformer", "encoder_unmasked_dim": 20}, "exceeds"),
        ({"label_rate": 50}, "is at 100 Hz"),
        ({"full_libri": False}, "train-clean-100"),
        ({"mask_selection": "poisson"}, "must be one of static"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(train, flags, message):
    assert message in train(fails=True, **flags).err
