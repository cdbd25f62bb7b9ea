import shutil

import numpy as np
import pytest
from kit import melody, metrics, write_audio

from earful import UserError
from earful.batch import Needs, TargetDrawer, Targets, Transcript
from earful.data.augmentation import AugmentationConfig, Augmenter, reverberated
from earful.data.cuts import read_cuts
from earful.data.loader import PaddingLoader
from earful.data.plan import PlanConfig
from earful.tasks.resolution import resolve


def test_an_overlay_has_the_published_chance_length_and_level():
    rng, shares, levels = np.random.default_rng(0), [], []
    for _ in range(1000):
        rows = [np.full(1000, 1.0), np.full(1000, -30.0)]
        Augmenter(AugmentationConfig(mix_prob=0.3), None)(rows, rng)
        if (added := rows[0][rows[0] != 1] - 1).size:
            shares.append(added.size / 1000)
            levels.append(-20 * np.log10(abs(added[0])))
    assert len(shares) == pytest.approx(300, abs=45) and 0.45 < max(shares) <= 0.5
    assert -5 <= min(levels) < -4.5 and 4.5 < max(levels) <= 5


def test_silence_adds_nothing_and_noises_are_used(corpus):
    rows, rng = [np.zeros(8000, np.float32) for _ in range(20)], np.random.default_rng(0)
    Augmenter(AugmentationConfig(mix_prob=1), None)(rows, rng)
    assert not np.any(rows)
    rows = [np.ones(8000, np.float32) for _ in range(20)]
    Augmenter(
        AugmentationConfig(mix_prob=1, mix_noise_prob=1, noise_prob=0),
        read_cuts(list(corpus.glob("manifests/*.gz"))),
    )(rows, rng)
    assert np.unique(rows).size > 1000


def test_mixing_changes_training_and_not_validation(train, tmp_path):
    flags = {"max_updates": 2, "lr": 1e-30, "max_keep_size": 48_000}
    for name, chance in (("clean", 0), ("mixed", 1)):
        train(tmp_path / name, mix_prob=chance, **flags)
    for split in ("train", "valid"):
        clean, mixed = (metrics(tmp_path / name, split)[0] for name in ("clean", "mixed"))
        assert (clean["loss"] == mixed["loss"]) == (split == "valid")
        assert clean["trivial_accuracy"] == mixed["trivial_accuracy"]


def prepared(cli, folder, audio):
    write_audio(folder / "extra/a.wav", audio, subtype="FLOAT")
    cli("prepare", folder / "extra", "--manifest-dir", folder)
    return folder / "extra_cuts_train.jsonl.gz"


def test_a_mix_has_the_asked_snr_and_chance(cli, tmp_path):
    rng = np.random.default_rng(0)
    noises = read_cuts([prepared(cli, tmp_path, 0.1 * rng.standard_normal(12_000))])

    def ratios(**flags):
        clean = [
            np.float32(gain * melody(seconds)) for gain in np.geomspace(0.01, 1, 100) for seconds in (0.5, 2)
        ]
        Augmenter(AugmentationConfig(**flags), noises)(rows := [row.copy() for row in clean], rng)
        pairs = ((old, new - old) for old, new in zip(clean, rows, strict=True))
        return np.array([10 * np.log10((old**2).sum() / (new**2).sum()) for old, new in pairs if new.any()])

    np.testing.assert_allclose(ratios(noise_prob=1, noise_snr=(7,)), np.full(200, 7), atol=1e-3)
    drawn = ratios()
    assert 75 < len(drawn) < 125 and 10 <= drawn.min() < 11 and 19 < drawn.max() <= 20


def test_a_room_keeps_the_direct_sound_in_place_and_the_loudness():
    response, click = np.zeros(3000), np.zeros(8000)
    response[[700, 1500]], click[2000] = (-0.4, 0.3), 1
    expected = np.zeros(8000)
    expected[[2000, 2800]] = -0.8, 0.6
    np.testing.assert_allclose(reverberated(click, response), expected, atol=1e-9)


def test_speeds_change_length_and_pitch_unless_the_text_would_not_fit(cli, tmp_path):
    cuts = read_cuts([prepared(cli, tmp_path, 0.1 * np.sin(2 * np.pi * 1000 * np.arange(32_000) / 16_000))])
    drawer = TargetDrawer(Needs(transcripts=True), lambda examples, _: Targets({}, 1, examples.transcripts))

    def heard(fewest_samples):
        def transcribe(text, samples):
            return Transcript(samples, [1], text)

        fits = lambda transcript: transcript.samples >= fewest_samples  # noqa: E731
        loader = PaddingLoader(cuts, drawer, PlanConfig(), transcribe, fits, (0.8, 1, 1.25))
        for share in loader.updates([loader.plan(0, epoch)[0] for epoch in range(20)]):
            samples, row = (
                share.batches[0].targets.transcripts[0].samples,
                share.batches[0].waveforms[0].numpy(),
            )
            assert not row[samples:].any()
            yield samples, round(np.abs(np.fft.rfft(row[:samples])).argmax() * 16_000 / samples)

    assert set(heard(0)) == {(40_000, 800), (32_000, 1000), (25_600, 1250)}
    assert set(heard(30_000)) == {(40_000, 800), (32_000, 1000)}


@pytest.mark.parametrize(
    "name", ["noise_cuts", "enable_musan", "rir_cuts", "speed_factors", "enable_spec_aug"]
)
def test_each_changes_fine_tuning_and_not_validation(name, cli, finetune, corpus, tmp_path):
    extra = prepared(cli, tmp_path, 0.1 * np.random.default_rng(0).standard_normal(4000))
    folder = shutil.copytree(corpus / "transcribed", tmp_path / "manifests")
    shutil.copy(extra, folder / "musan_cuts.jsonl.gz")
    value = extra if name.endswith("cuts") else 1.1 if name == "speed_factors" else 1
    for run, flags in (("clean", {}), ("changed", {name: value})):
        finetune(tmp_path / run, manifest_dir=folder, max_updates=3, lr=1e-30, **flags)
    for split in ("train", "valid"):
        clean, changed = (
            [line["loss"] for line in metrics(tmp_path / run, split)] for run in ("clean", "changed")
        )
        assert (clean == changed) == (split == "valid")


def test_spec_aug_off_removes_the_presets_masks():
    flags = {"objective": "recognition", "preset": "base", "enable_spec_aug": False}
    masks = resolve(flags, resumes=False).run.model.objective
    assert masks.mask_prob == masks.mask_channel_prob == 0
    with pytest.raises(UserError, match="--mask-prob"):
        resolve(flags | {"mask_prob": 0.5}, resumes=False)


def test_a_lost_noise_is_skipped_and_all_lost_are_refused(cli, train, tmp_path):
    for seed, name in enumerate("bc", 1):
        write_audio(tmp_path / f"extra/{name}.wav", melody(1, seed))
    noises = prepared(cli, tmp_path, melody(1))
    (tmp_path / "extra/b.wav").unlink()
    assert "b.wav" in train(noise_cuts=noises, noise_prob=1, max_updates=4).err
    shutil.rmtree(tmp_path / "extra")
    assert "are gone" in train(noise_cuts=noises, fails=True).err
