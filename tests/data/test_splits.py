"""Which cuts a run trains and validates on, and what it may leave out."""

from functools import partial

import pytest
import torch
from kit import stored, write_cuts

from earful import UserError
from earful.data.splits import SplitConfig, SplitRules, read_splits


def origins(cuts):
    return {id.partition("-")[0] for id in cuts.ids}


@pytest.mark.parametrize("by", ["corpus", "language"])
def test_each_corpus_or_language_is_both_trained_and_validated(tmp_path, by):
    for name, count in {"eu": 200, "cs": 6, "cy": 2, "br": 1}.items():
        corpus, language = (name, None) if by == "corpus" else ("all", name)
        write_cuts(tmp_path, f"{corpus}/train", count, language=language, prefix=name)
    train, valid = read_splits(SplitConfig(tmp_path))
    assert (origins(train), origins(valid)) == ({"eu", "cs", "cy", "br"}, {"eu", "cs", "cy"})
    assert set(train.ids).isdisjoint(valid.ids) and len(train) + len(valid) == 209


@pytest.mark.parametrize(("speakers", "seconds", "trained"), [(3, 3, 3), (8, 3, 7), (8, 600, 8)])
def test_a_speaker_is_held_out_whole_only_if_that_costs_little(tmp_path, speakers, seconds, trained):
    write_cuts(tmp_path, "talks/train", 96, seconds, speakers)
    train, _ = read_splits(SplitConfig(tmp_path))
    assert len(set(train.speakers)) == trained and len(train) >= 84


@pytest.mark.parametrize(
    ("dev", "language", "validated"),
    [("czech", "cs", {"dev", "cy"}), ("other", "cs", {"dev", "cy"}), ("other", None, {"dev"})],
)
def test_cuts_are_held_out_where_no_dev_split_stands_for_them(tmp_path, dev, language, validated):
    write_cuts(tmp_path, "czech/train", 8, language="cs", prefix="cs")
    write_cuts(tmp_path, "welsh/train", 8, language="cy", prefix="cy")
    write_cuts(tmp_path, f"{dev}/dev", 2, language=language, prefix="dev")
    train, valid = read_splits(SplitConfig(tmp_path))
    assert origins(valid) == validated and len(train) + len(valid) == 18
    named = SplitConfig(tmp_path, valid_cuts=(tmp_path / f"{dev}_cuts_dev.jsonl",))
    assert list(map(len, read_splits(named))) == [16, 2]
    assert list(
        map(len, read_splits(SplitConfig(tmp_path), rules=SplitRules(validates_every_corpus=False)))
    ) == [16, 2]


def test_the_sample_joins_another_corpus_only_if_it_is_named(tmp_path):
    write_cuts(tmp_path, "sample/train", 8, prefix="awb")
    write_cuts(tmp_path, "sample/dev", 2, prefix="slt")
    assert list(map(origins, read_splits(SplitConfig(tmp_path)))) == [{"awb"}, {"slt"}]
    write_cuts(tmp_path, "own/train", 8, prefix="own")
    assert list(map(origins, read_splits(SplitConfig(tmp_path)))) == [{"own"}, {"own"}]
    both = SplitConfig(tmp_path, train_cuts=tuple(tmp_path.glob("*train*")))
    assert list(map(origins, read_splits(both))) == [{"awb", "own"}, {"slt", "own"}]
    assert origins(read_splits(SplitConfig(tmp_path), rules=SplitRules(skips_sample=False))[0]) == {
        "awb",
        "own",
    }


def test_a_folder_of_ones_own_may_be_called_sample(tmp_path):
    for name in ("sample", "own"):
        write_cuts(tmp_path, f"{name}/train", 8, prefix=name)
    assert origins(read_splits(SplitConfig(tmp_path))[0]) == {"sample", "own"}


def test_a_default_that_would_leave_out_most_of_the_audio_is_refused(tmp_path):
    write_cuts(tmp_path, "words/train", 30, seconds=1, prefix="short")
    write_cuts(tmp_path, "words/train", 4, seconds=2.5)
    with pytest.raises(UserError, match=r"75.0% of the audio.*--min-keep-size"):
        read_splits(SplitConfig(tmp_path))
    asked = SplitConfig.from_flags({"manifest_dir": tmp_path, "min_keep_size": 32_000})
    assert sum(map(len, read_splits(asked))) == 4


def test_fine_tuning_stops_if_a_few_long_cuts_hold_most_of_the_audio(finetune, tmp_path):
    write_cuts(tmp_path, "talks/train", 11, prefix="short")
    write_cuts(tmp_path, "talks/train", 2, seconds=60)
    assert "80.0% of the audio" in finetune(manifest_dir=tmp_path, fails=True).err


def test_a_dev_split_of_hours_long_cuts_gives_way_to_held_out_ones(finetune, corpus, tmp_path):
    (tmp_path / "audio_cuts_train.jsonl.gz").symlink_to(corpus / "transcribed/audio_cuts_train.jsonl.gz")
    write_cuts(tmp_path, "audio/dev", 3, seconds=3600)
    result = finetune(manifest_dir=tmp_path, max_updates=1)
    assert "3 validation cuts are left out" in result.err and "valid: loss" in result.out
    assert len(read_splits(SplitConfig(tmp_path, max_keep_size=400_000))[1]) == 1


def test_a_run_keeps_the_cuts_that_it_began_with(train, corpus, exp, tmp_path, monkeypatch):
    (tmp_path / "audio_cuts_train.jsonl.gz").symlink_to(corpus / "manifests/audio_cuts_train.jsonl.gz")
    write_cuts(tmp_path, "sample/train", 1, prefix="awb")
    flags = {"manifest_dir": tmp_path, "objective": "wav2vec2"}
    with monkeypatch.context() as earlier:
        earlier.setattr("earful.tasks.assembly.SplitRules", partial(SplitRules, skips_sample=False))
        train(max_updates=1, **flags)
    before = stored(exp / "last.pt")
    del before["data"]["train"]["rules"], before["defaults"]
    torch.save(before | {"format_version": 1}, exp / "last.pt")
    for updates in (2, 3):
        assert "sample_cuts_train" in train(max_updates=updates, **flags).out
    assert stored(exp / "last.pt")["data"]["train"]["identity"] == before["data"]["train"]["identity"]
