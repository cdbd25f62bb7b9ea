"""The losses of short whole runs, with every random part on. Other arithmetic or draws show here."""

import itertools
import json

import numpy as np
import pytest
from kit import CLUSTERS, CONFORMER, NO_DROPOUT, ROOT, SUCCESSORS, metrics

from earful.data.cuts import read_cuts
from earful.data.label_folder import write_labels
from earful.data.manifest import find_manifests

TRACES = ROOT / "tests/stored/losses.json"
RUN = {"max_updates": 6, "accum_grad": 2, "max_duration": 6, "max_keep_size": 48_000, "valid_interval": 3}
TRANSFORMER = {**dict.fromkeys(NO_DROPOUT, 0.2), "dropout_features": None}
BACKBONES = {
    "conv-transformer": {**TRANSFORMER, "conv_abs_limit": 0.5},
    "fbank-transformer": {"frontend": "fbank", **TRANSFORMER},
    "conv-zipformer": {"encoder": "zipformer", "ref_duration": 0.01},
    "fbank-zipformer": {"encoder": "zipformer", "frontend": "fbank", "ref_duration": 0.01},
}
HEADS = {"use_ctc": True, "use_transducer": True, "freeze_finetune_updates": 2, "mask_prob": 0.2}
CONFORMERS = {"kaldi-conformer": CONFORMER | TRANSFORMER}
RUNS = [
    *itertools.product(["bestrq", "recognition"], CONFORMERS),
    *itertools.product(["hubert", "wav2vec2", "recognition"], BACKBONES),
    *itertools.product(SUCCESSORS, ["conv-transformer"]),
    *itertools.product(["bestrq", "dinosr"], ["fbank-zipformer"]),
]


@pytest.mark.parametrize(("objective", "backbone"), RUNS)
def test_a_run_has_the_losses_that_it_had(train, finetune, corpus, exp, tmp_path, objective, backbone):
    flags = RUN | (BACKBONES | CONFORMERS)[backbone]
    if objective in ("hubert", "wavlm"):  # The labels of k-means depend on the machine.
        cuts, rng = read_cuts(find_manifests(corpus / "manifests")), np.random.default_rng(0)
        labels = (rng.integers(CLUSTERS, size=samples // 320) for samples in cuts.samples)
        write_labels(
            tmp_path, zip(cuts.ids, labels, strict=True), {"num_clusters": CLUSTERS, "label_rate": 50}
        )
        train(objective=objective, label_dir=tmp_path, **flags)
    elif objective == "wav2vec2":
        train(objective=objective, latent_temp=(2, 0.5, 0.8), **flags)
    elif objective == "recognition":
        finetune(**HEADS, **flags)
    else:
        train(objective=objective, **flags)
    losses = {split: [line["loss"] for line in metrics(exp, split)] for split in ("train", "valid")}
    for split, expected in json.loads(TRACES.read_text())[f"{objective}-{backbone}"].items():
        assert losses[split] == pytest.approx(expected, rel=3e-5)  # Other CPUs are within a tenth of that.
