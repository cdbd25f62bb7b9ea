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
from earful.batch import Needs, TargetDrawer, Targets
from earful.cli.main import main
from earful.data import index
from earful.data.cuts import read_cuts
from earful.data.labels import labels_in_memory
from earful.data.loader import CroppingLoader
from earful.data.manifest import find_manifests
from earful.data.plan import CropConfig, plan_epoch

keep_labels = TargetDrawer(
    Needs(labels=True), lambda examples, rng: Targets({"labels": examples.labels}, examples.rows)
)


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


@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(st.integers(1, 64), st.integers(1, 4), st.integers(0, 99))
def test_updates_take_every_cut_once_on_any_number_of_ranks(corpus, ranks, accum, seed):
    cuts = read_cuts(find_manifests(corpus / "manifests"))
    loader = CroppingLoader(cuts, keep_labels, CropConfig(max_duration=6))
    loader.workers = 2 * (ranks < 4)
    plan, size = loader.plan(seed, 1), ranks * accum
    updates = [
        [batch for share in shares for batch in share.batches if batch.targets.count]
        for shares in zip(*(loader.updates(plan, rank, ranks, accum) for rank in range(ranks)), strict=True)
    ]
    assert [{batch.seed for batch in update} for update in updates] == [
        {planned.seed for planned in plan[first : first + size]} for first in range(0, len(plan), size)
    ]
    assert sorted(id for update in updates for batch in update for id in batch.cut_ids) == list(cuts.ids)


@pytest.fixture(scope="module", params=[8000, 16_000, 44_100])
def clock(request, tmp_path_factory):
    """Five seconds whose samples say what time it is, from a second into a file."""
    folder, rate = tmp_path_factory.mktemp("clock"), request.param
    write_audio(folder / "a.wav", np.arange(7 * rate) / rate / 10, rate, subtype="FLOAT")
    (folder / "list.csv").write_text("id,path,start,end\na,a.wav,1,6")
    main(["prepare", str(folder / "list.csv"), "--manifest-dir", str(folder)])
    return read_cuts(find_manifests(folder))


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(st.sampled_from([25, 50, 100]), st.floats(0.1, 6), st.integers(0, 999))
def test_crops_keep_audio_and_labels_aligned(clock, rate, seconds, seed):
    store = labels_in_memory({"a": np.arange(5 * rate)}, {"num_clusters": 500, "label_rate": rate}, "", "")
    loader = CroppingLoader(clock, keep_labels, CropConfig(seconds), store)
    (batch,) = next(loader.updates(loader.plan(seed, 1))).batches
    labels = batch.targets.tensors["labels"][0]
    times = 10 * batch.waveforms[0, ::320][: len(labels)].numpy() - 1
    np.testing.assert_array_equal(labels, np.floor((times + 1e-3) * rate))
    assert rate != 25 or labels[0] == labels[1]  # So a pair of frames has one label.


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


def test_the_index_of_large_manifests_is_kept_until_they_change(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_WORTH_KEEPING", 0)
    lines = gzip.decompress(find_manifests(corpus / "manifests")[0].read_bytes()).splitlines(keepends=True)
    (manifest := tmp_path / "cuts.jsonl").write_bytes(b"".join(reversed(lines)))
    built = read_cuts([manifest])
    with monkeypatch.context() as patch:
        patch.setattr(index, "read_manifest", None)
        kept = read_cuts([manifest])
    assert kept.identity() == built.identity() == read_cuts(find_manifests(corpus / "manifests")).identity()
    assert list(kept.ids) == sorted(kept.ids) and kept.paths[3].endswith("clip03.wav")
    manifest.write_bytes(b"".join(lines[:5]))
    assert len(read_cuts([manifest])) == 5 and built.ids[23] == "clip23"
    (kept_file,) = (path for path in tmp_path.glob(".index-*") if not path.suffix)
    kept_file.write_bytes(b"damaged")
    assert len(read_cuts([manifest])) == 5
