import numpy as np
import pytest
from kit import metrics

from earful.data.cuts import read_cuts
from earful.data.mixing import Mixer, MixingConfig


def test_an_overlay_has_the_published_chance_length_and_level():
    rng, shares, levels = np.random.default_rng(0), [], []
    for _ in range(1000):
        rows = [np.full(1000, 1.0), np.full(1000, -30.0)]
        Mixer(MixingConfig(mix_prob=0.3), None)(rows, rng)
        if (added := rows[0][rows[0] != 1] - 1).size:
            shares.append(added.size / 1000)
            levels.append(-20 * np.log10(abs(added[0])))
    assert len(shares) == pytest.approx(300, abs=45) and 0.45 < max(shares) <= 0.5
    assert -5 <= min(levels) < -4.5 and 4.5 < max(levels) <= 5


def test_silence_adds_nothing_and_noises_are_used(corpus):
    rows, rng = [np.zeros(8000, np.float32) for _ in range(20)], np.random.default_rng(0)
    Mixer(MixingConfig(mix_prob=1), None)(rows, rng)
    assert not np.any(rows)
    rows = [np.ones(8000, np.float32) for _ in range(20)]
    Mixer(MixingConfig(mix_prob=1, mix_noise_prob=1), read_cuts(list(corpus.glob("manifests/*.gz"))))(
        rows, rng
    )
    assert np.unique(rows).size > 1000


def test_mixing_changes_training_and_not_validation(train, tmp_path):
    flags = {"max_updates": 2, "lr": 1e-30, "max_keep_size": 48_000}
    for name, chance in (("clean", 0), ("mixed", 1)):
        train(tmp_path / name, mix_prob=chance, **flags)
    for split in ("train", "valid"):
        clean, mixed = (metrics(tmp_path / name, split)[0] for name in ("clean", "mixed"))
        assert (clean["loss"] == mixed["loss"]) == (split == "valid")
        assert clean["trivial_accuracy"] == mixed["trivial_accuracy"]
