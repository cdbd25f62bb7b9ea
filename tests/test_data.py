"""Audio, manifests, the epoch plan, and labels lined up with crops."""

import gzip
import json

import lhotse
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import melody, write_audio

from earful import UserError
from earful.batch import Targets
from earful.data.audio import UnreadableAudio, read_audio
from earful.data.cuts import find_manifests, read_cuts
from earful.data.labels import read_labels, write_labels
from earful.data.loader import CroppingLoader
from earful.data.plan import CropConfig, plan_epoch
from earful.data.splits import SplitConfig, read_splits


def keep_labels(rows, samples, labels, rng):
    return Targets({"labels": labels}, rows)


@pytest.mark.parametrize("rate", [8000, 16_000, 22_050, 44_100])
def test_any_window_is_a_slice_of_the_16_khz_mono_signal(tmp_path, rate):
    tone = 0.4 * np.sin(2 * np.pi * 440 * np.arange(2 * rate) / rate)
    path = str(write_audio(tmp_path / "a.flac", np.stack([tone, 0 * tone], 1), rate))
    expected = 0.2 * np.sin(2 * np.pi * 440 * np.arange(32_000) / 16_000)
    np.testing.assert_allclose(read_audio(path, 4321, 9000), expected[4321:13_321], atol=1e-3)
    np.testing.assert_allclose(read_audio(path, 320, 999, channel=0), 2 * expected[320:1319], atol=2e-3)
    with pytest.raises(UnreadableAudio, match="ends before"):
        read_audio(path, 31_000, 2000)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(1600, 500_000), min_size=1, max_size=80), st.floats(0.1, 100), st.integers(0, 99))
def test_a_plan_holds_every_cut_once_within_the_cap(lengths, max_duration, seed):
    lengths, config = np.array(lengths), CropConfig(max_duration=max_duration)
    plan = plan_epoch(lengths, config, seed, 1)
    assert sorted(np.concatenate([planned.rows for planned in plan])) == list(range(len(lengths)))
    assert len(plan) == len(plan_epoch(lengths, config, 0, 0))
    for planned in plan:
        assert len(planned.rows) * planned.samples <= max_duration * 16_000
        usable = np.minimum(lengths[planned.rows], min(config.max_sample_size, max_duration * 16_000))
        assert (usable >= planned.samples).all() and (usable <= 1.13 * planned.samples + 320).all()


def test_plans_differ_by_seed_and_epoch_alone():
    def order(seed, epoch):
        return [
            p.rows.tolist() for p in plan_epoch(np.arange(32_000, 300_000, 999), CropConfig(), seed, epoch)
        ]

    assert order(1, 1) == order(1, 1)
    assert order(1, 2) != order(1, 1) != order(2, 1)


@pytest.mark.parametrize(("ranks", "accum"), [(1, 4), (2, 2), (4, 1)])
def test_updates_take_the_same_micro_batches_on_any_number_of_ranks(corpus, ranks, accum):
    cuts = read_cuts(find_manifests(corpus / "manifests"))
    loader = CroppingLoader(cuts, keep_labels, CropConfig(max_duration=20))
    loader.workers = 2
    plan = loader.plan(0, 1)[:9]
    updates = zip(*(loader.shares(plan, rank, ranks, accum) for rank in range(ranks)), strict=True)
    seeds = [{b.seed for share in shares for b in share.batches if b.targets.count} for shares in updates]
    assert seeds == [{planned.seed for planned in plan[first : first + 4]} for first in (0, 4, 8)]


@pytest.mark.parametrize("rate", [50, 100])
def test_crops_keep_audio_and_labels_aligned(cli, tmp_path, rate):
    # Both the samples and the labels say what time it is.
    write_audio(tmp_path / "audio/a.wav", np.arange(80_000) / 80_000, subtype="FLOAT")
    cli("prepare", tmp_path / "audio", "--manifest-dir", tmp_path)
    write_labels(tmp_path, [("a", np.arange(5 * rate - 1))], {"num_clusters": 500, "label_rate": rate})
    loader = CroppingLoader(
        read_cuts(find_manifests(tmp_path)), keep_labels, CropConfig(2), read_labels(tmp_path)
    )
    starts = set()
    for epoch in range(10):
        (batch,) = next(loader.shares(loader.plan(0, epoch))).batches
        labels = batch.targets.tensors["labels"][0]
        np.testing.assert_allclose(labels / rate, 5 * batch.waveforms[0, ::320][: len(labels)], atol=1e-4)
        starts.add(labels[0])
    assert len(starts) > 5


def test_lhotse_cuts_read_as_lhotse_reads_them(tmp_path):
    audio = np.stack([melody(3, 0), melody(3, 1)], 1)
    whole = lhotse.Recording.from_file(write_audio(tmp_path / "a.wav", audio)).to_cut()
    cut = whole.to_mono()[1].truncate(offset=0.5, duration=2)
    lhotse.CutSet([cut]).to_file(tmp_path / "cuts.jsonl.gz")
    np.testing.assert_array_equal(read_cuts([tmp_path / "cuts.jsonl.gz"]).audio(0), cut.load_audio()[0])
    for unsupported, message in ((cut.perturb_speed(1.1), "Speed transform"), (cut.pad(5), "MixedCut")):
        lhotse.CutSet([unsupported]).to_file(tmp_path / "cuts.jsonl.gz")
        with pytest.raises(UserError, match=f"line 1: .*{message}"):
            read_cuts([tmp_path / "cuts.jsonl.gz"])


def test_repeated_cuts_are_read_once_and_repeated_ids_refused(corpus, tmp_path):
    (manifest,) = find_manifests(corpus / "manifests")
    assert len(read_cuts([manifest, manifest])) == 24
    cut = json.loads(gzip.decompress(manifest.read_bytes()).splitlines()[0])
    (tmp_path / "other.jsonl").write_text(json.dumps(cut | {"duration": 1.0}))
    with pytest.raises(UserError, match="id clip00"):
        read_cuts([manifest, tmp_path / "other.jsonl"])
    (tmp_path / "cut.jsonl.gz").write_bytes(manifest.read_bytes()[:-30])
    with pytest.raises(UserError, match="damaged"):
        read_cuts([tmp_path / "cut.jsonl.gz"])


def test_the_held_out_set_shares_no_speaker_with_training(cli, tmp_path):
    for number in range(80):
        write_audio(tmp_path / f"audio/speaker{number % 40}/{number}.wav", melody(0.2, number))
    cli("prepare", tmp_path / "audio", "--manifest-dir", tmp_path)
    train, valid = read_splits(SplitConfig(tmp_path, min_keep_size=1600))
    assert (len(train), len(valid)) == (76, 4)
    assert set(train.speakers).isdisjoint(valid.speakers)
