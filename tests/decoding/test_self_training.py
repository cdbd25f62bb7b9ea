"""A model's own transcripts: they are trained on, and never scored against."""

import json
import shlex
import shutil
from types import SimpleNamespace

import lhotse
import pytest
from kit import melody, syllables, write_arpa, write_audio, write_cuts

from earful import UserError
from earful.data.cuts import read_cuts
from earful.data.manifest import AUTOMATIC_KEY, Transcribed, read_manifest, read_manifest_cuts
from earful.data.splits import SplitConfig, read_splits
from earful.evaluation.sample import Sample
from earful.inference import Inference
from local.adaptation.splits import find_splits

# Written by a person; sure; unsure; no words; known to be silent; sure.
UTTERANCES = [("FA FA", "DO RE"), (None, "DO MI"), (None, "RE/MI"), (None, ""), ("", "MI"), (None, "RE RE")]


@pytest.fixture
def own(cli, planted, tmp_path):
    found = planted(UTTERANCES, name="train")
    out = tmp_path / "self/auto_cuts_train.jsonl.gz"

    def run(*flags, cuts=found.cuts, to=out, fails=False):
        found.passes.clear()
        return cli("transcribe", found.model, "--cuts", cuts, "--out-cuts", to, *flags, fails=fails)

    return SimpleNamespace(**vars(found), out=out, run=run)


def texts(*manifests):
    cuts = read_cuts(manifests)
    return dict(zip(cuts.ids, cuts.texts, strict=True))


def rewrite(manifest, target, change):
    """`change` edits each cut in place, and returns whether to keep it."""
    target.parent.mkdir(exist_ok=True)
    target.write_text("".join(json.dumps(cut) + "\n" for cut in read_manifest(manifest, dict) if change(cut)))
    return target


def marked(cut):
    cut["supervisions"][0]["custom"] = {AUTOMATIC_KEY: True}
    return True


def test_only_sure_transcripts_of_untranscribed_cuts_are_written_and_mix_in(own, tmp_path):
    flags = shlex.split(own.run().out.splitlines()[-1])
    assert texts(own.out) == {"train1": "DO MI", "train5": "RE RE"} and len(own.passes) == 4
    cut = lhotse.load_manifest(own.out)[0]
    assert cut.supervisions[0].custom[AUTOMATIC_KEY] and cut.supervisions[0].custom["confidence"] > 0.99
    assert cut.load_audio().shape == (1, 16_000) and own.model.name not in json.dumps(cut.to_dict())
    manifests = [tmp_path / word for word in flags[3::2]]
    assert manifests == [own.cuts, own.out]
    for order in (manifests, manifests[::-1]):
        both = read_cuts(order)
        assert list(both.texts) == ["FA FA", "DO MI", "", "", "", "RE RE"]
        assert both.identity() == read_cuts([own.cuts]).identity() and len(set(both.numbers("origin"))) == 1


def test_a_killed_run_resumes_and_another_search_starts_again(own, monkeypatch, tmp_path):
    features = Inference.features_by_batch

    def dying(self, clips):
        yield from features(self, list(clips)[:3])
        raise UserError("Killed.")

    with monkeypatch.context() as patch:
        patch.setattr(Inference, "features_by_batch", dying)
        own.run(fails=True)
    own.run()
    assert len(own.passes) == 1 and len(texts(own.out)) == 2
    own.run("--min-confidence", 0.4)
    assert not own.passes and texts(own.out)["train2"] == "RE"
    own.run("--min-confidence", 0.4, "--lm", write_arpa(tmp_path / "lm.arpa", ["MI", "DO MI", "MI RE"] * 3))
    assert len(own.passes) == 4 and texts(own.out)["train2"] == "MI"


def test_audio_with_a_transcript_or_a_test_cut_elsewhere_is_left_out(own):
    def elsewhere(cut):
        cut["supervisions"][0]["text"] = "SOL"
        cut["id"] += "-whole"
        return cut["id"] == "train1-whole"

    other = rewrite(own.cuts, own.cuts.with_name("book_cuts_long-train.jsonl"), elsewhere)
    own.run()
    assert list(texts(own.out)) == ["train5"]
    other.unlink()
    rewrite(own.cuts, own.cuts.with_name("book_cuts_test.jsonl"), lambda cut: cut["id"] == "train5")
    assert "repeats dev or test audio" in own.run().out and list(texts(own.out)) == ["train1"]


def test_mistakes_are_refused(own, cli, tmp_path):
    before = own.cuts.read_bytes()
    held_out = shutil.copy(own.cuts, tmp_path / "talks_cuts_dev.jsonl.gz")
    assert "must not become training data" in own.run(cuts=held_out, fails=True).err
    assert "must name training data" in own.run(to=tmp_path / "a_cuts_test.jsonl.gz", fails=True).err
    assert "another --out-cuts" in own.run(to=own.cuts, fails=True).err and own.cuts.read_bytes() == before
    assert "lower --min-confidence" in own.run("--min-confidence", 1, fails=True).err
    assert "no effect" in own.run("--format", "srt", fails=True).err
    assert "either audio files or" in own.run("a.wav", fails=True).err
    assert "--out-cuts" in cli("transcribe", own.model, "--cuts", own.cuts, fails=True).err
    own.run()
    again = own.run(cuts=own.out, to=tmp_path / "again.jsonl.gz", fails=True)
    assert "nothing to transcribe" in again.err


def test_decoding_tuning_and_language_models_leave_them_out_and_aligning_does_not(planted, cli, tmp_path):
    found = planted([("DO RE", "DO RE"), ("MI MI MI", "DO")])
    mixed = rewrite(found.cuts, tmp_path / "a/mixed.jsonl", lambda cut: cut["id"] == "test0" or marked(cut))
    only = rewrite(found.cuts, tmp_path / "a/only.jsonl", marked)
    scores = found.decode("--cuts", mixed)
    assert (scores.errors, scores.words) == (0, 2) and "an automatic transcript" in scores.left_out["reasons"]
    cli("lm", mixed, "--out", lm := tmp_path / "lm.arpa")
    assert "RE" in lm.read_text() and "MI" not in lm.read_text()
    for flags in (["--cuts", only], ["--cuts", mixed, "--lm", lm, "--tune-on", only]):
        assert "never scored against" in cli("decode", "--checkpoint", found.model, *flags, fails=True).err
    cli("align", found.model, "--cuts", only, "--out-dir", tmp_path / "aligned")
    assert "test0" in (tmp_path / "aligned/words.ctm").read_text()


@pytest.fixture
def mixed(tmp_path):
    """20 speakers have ten transcribed cuts each, and 20 automatic ones."""
    write_cuts(tmp_path, "talks/train", 600, speakers=20, prefix="t")
    everything = tmp_path / "talks_cuts_train.jsonl"

    def is_written(cut):
        return int(cut["id"].rpartition("-")[2]) < 200

    folder = tmp_path / "manifests"
    written = rewrite(everything, folder / everything.name, is_written)
    automatic = rewrite(
        everything, folder / "auto_cuts_train.jsonl", lambda c: not is_written(c) and marked(c)
    )
    return SimpleNamespace(folder=folder, written=written, automatic=automatic)


def test_validation_stays_as_it_is_without_them(mixed, tmp_path):
    def splits(*train, valid=()):
        return read_splits(SplitConfig(mixed.folder, train, valid), transcribed=True)

    train, valid = splits(mixed.automatic, mixed.written)
    assert list(valid.ids) == list(splits(mixed.written)[1].ids)
    assert train.automatic.sum() == 380 and set(train.speakers).isdisjoint(valid.speakers)
    with pytest.raises(UserError, match="too few others to validate"):
        splits(mixed.automatic)
    write_cuts(tmp_path, "talks/dev", 5, prefix="d")
    dev = rewrite(tmp_path / "talks_cuts_dev.jsonl", mixed.folder / "talks_cuts_dev.jsonl", marked)
    assert list(splits(mixed.written)[1].ids) == list(valid.ids)
    with pytest.raises(UserError, match="only automatic transcripts"):
        splits(mixed.written, valid=(dev,))


@pytest.mark.slow
def test_adapting_and_probing_score_none_of_them(mixed, tmp_path):
    splits = find_splits(mixed.folder, tmp_path / "derived")
    train, dev = read_cuts(splits.train), read_cuts([splits.dev])
    assert len(dev) == 20 and not dev.automatic.any() and train.automatic.sum() == 360
    sample = Sample.of(read_cuts([mixed.written, mixed.automatic]), {}, 900)
    assert [bool(text) for text in sample.texts] == list(~sample.cuts.automatic) and len(sample.cuts) == 300


def test_a_persons_transcript_wins_in_either_order(mixed, tmp_path):
    def misheard(cut):
        cut["supervisions"][0]["text"] = "LA"
        return marked(cut)

    rival = rewrite(mixed.written, tmp_path / "rival.jsonl", misheard)
    assert texts(rival, mixed.written) == texts(mixed.written, rival) == texts(mixed.written)


def test_the_mark_outlasts_preparing_and_packing(cli, prepare, tmp_path):
    for name, audio in (("a", melody(1)), ("b", syllables(1, 1))):
        write_audio(tmp_path / f"talks/{name}.wav", audio).with_suffix(".txt").write_text("DO RE")
    prepare(tmp_path / "talks")
    source = tmp_path / "out/talks_cuts_train.jsonl.gz"
    source = rewrite(source, tmp_path / "source/x_cuts_train.jsonl", lambda c: c["id"] == "a" or marked(c))
    cli("prepare", source, "--manifest-dir", tmp_path / "packed", "--pack")
    shutil.copytree(next(tmp_path.glob("packed/*/*/*.tar")).parent, tmp_path / "shards")
    cli("prepare", tmp_path / "shards", "--manifest-dir", tmp_path / "unpacked")
    for folder in ("packed", "unpacked"):
        (manifest,) = tmp_path.glob(f"{folder}/*.jsonl.gz")
        found = [(cut.text, cut.transcript) for cut in read_manifest_cuts(manifest)]
        assert found == [("DO RE", Transcribed.YES), ("DO RE", Transcribed.AUTOMATIC)]
