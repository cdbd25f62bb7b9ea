"""Decoding with an untrained recogniser: the plumbing. test_recognition.py has trained ones."""

import json
import shutil
from pathlib import Path

import lhotse
import numpy as np
import pytest
import torch
from kit import finetune_flags, make_objective, melody, stored, write_arpa, write_audio

from earful.audio.reading import Clip
from earful.cli.main import main
from earful.inference import Inference, InferenceConfig
from earful.tasks.average import WeightsConfig, read_weights
from earful.text.rule import AS_WRITTEN, UPPER_CASE, TextRule
from earful.text.vocabulary import Vocabulary


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    exp = tmp_path_factory.mktemp("recogniser")
    flags = {
        "num_epochs": 3,
        "average_period": 1,
        "save_every_n": 1,
        "keep_last_k": 99,
        "accum_grad": 4,
        "lr": 1e-5,
    }
    main(finetune_flags(corpus, exp, **flags))
    return exp


@pytest.fixture
def cuts(corpus):
    return corpus / "transcribed/audio_cuts_train.jsonl.gz"


def test_batched_and_single_decoding_agree_and_short_clips_count(cli, run, cuts, tmp_path):
    whole = list(lhotse.load_manifest(cuts))
    short = whole[0].truncate(duration=0.01).with_id("short")
    short.supervisions = [whole[0].supervisions[0].trim(0.01)]
    lhotse.CutSet([*whole, short]).to_file(tmp_path / "cuts.jsonl")
    for name, seconds in (("batched", 100), ("single", 0.01)):
        cli(
            "decode",
            "--exp-dir",
            run,
            "--cuts",
            tmp_path / "cuts.jsonl",
            "--out-dir",
            tmp_path / name,
            "--max-duration",
            seconds,
        )
    hypotheses = (tmp_path / "batched/hypotheses.txt").read_text()
    assert hypotheses == (tmp_path / "single/hypotheses.txt").read_text()
    assert hypotheses.endswith("short\t\n") and len(hypotheses) > 1000
    scores = json.loads((tmp_path / "batched/scores.json").read_text())
    assert scores["words"] == sum(len(cut.supervisions[0].text.split()) for cut in [*whole, short])
    assert scores["wer"] == scores["errors"] / scores["words"]
    assert (tmp_path / "batched/errors.txt").read_text().count("->") == scores["errors"]


def test_a_checkpoint_moved_alone_transcribes(cli, finetune, corpus, exp, tmp_path):
    cli("bpe", "--manifest-dir", corpus / "transcribed", "--bpe-model", exp / "bpe.model")
    finetune(bpe_model=exp / "bpe.model", max_updates=1)
    moved = shutil.move(exp / "last.pt", tmp_path)
    shutil.rmtree(exp)
    stereo = write_audio(tmp_path / "a b.flac", np.stack([melody(2, rate=44_100)] * 2, 1), 44_100)
    empty = write_audio(tmp_path / "empty.wav", np.zeros(0))
    first, second = cli("transcribe", moved, stereo, empty).out.splitlines()
    assert first.startswith(f"{stereo}\t") and first.split("\t")[1] and second == f"{empty}\t"


def test_averaging_follows_icefall(run):
    def mean(names):
        models = [stored(run / name)["model"] for name in names]
        return {key: sum(model[key].double() for model in models) / len(models) for key in models[0]}

    ends = [stored(run / f"epoch-{epoch}.pt")["progress"]["updates"] for epoch in (1, 3)]
    for changes, names in (
        ({"avg": 2, "use_averaged_model": False}, ["epoch-2.pt", "epoch-3.pt"]),
        ({"avg": 2}, [f"checkpoint-{n}.pt" for n in range(ends[0] + 1, ends[1] + 1)]),
        ({"avg": 3}, [f"checkpoint-{n}.pt" for n in range(1, ends[1] + 1)]),
    ):
        weights = read_weights(WeightsConfig(exp_dir=run, epoch=3, **changes))[0]["model"]
        torch.testing.assert_close(weights, mean(names), rtol=0, atol=1e-6)


@pytest.mark.parametrize("seconds", [3.9, 4.03, 4.5, 31])
@pytest.mark.parametrize("pauses", [False, True])
def test_chunks_cover_every_frame_once(tmp_path, seconds, pauses):
    # With an encoder that passes its input on, chunked features must equal whole ones.
    backbone = make_objective(extractor_mode="layer_norm").backbone.eval()
    backbone.encoder.forward = lambda x, *_: x
    audio = melody(seconds)
    audio[np.arange(len(audio)) % 40_000 > 32_000] *= 1 - pauses
    clip = Clip(str(write_audio(tmp_path / "a.wav", audio)), len(audio))
    chunked, whole = (Inference(backbone, InferenceConfig(), torch.device("cpu"), size) for size in (4, 99))
    torch.testing.assert_close(*(next(inference.features([clip])) for inference in (chunked, whole)))


def test_only_a_missing_reference_is_skipped_and_spaces_need_not_count(planted):
    result = planted([("", "ja"), ("...", "ja"), (None, "ja"), ("<breath> ja [door]", "ja")]).decode()
    assert (result.words, result.insertions, result.utterances) == (1, 2, 3) and "test2" in result.err
    result = planted([("明早，坐船", "明早坐船"), ("明早 坐 船", "明早坐船")]).decode()  # noqa: RUF001
    assert result.cer > 0 == result.cer_without_spaces and "95% interval" in result.out


def test_what_is_left_out_is_counted(planted):
    result = planted([("ja", "ja"), (None, "ja"), ("IGNORE_TIME_SEGMENT_IN_SCORING", "ja")]).decode()
    assert (result.words, result.errors, result.seconds, result.update) == (1, 0, 1, 1)
    one = {"cuts": 1, "seconds": 1}
    reasons = {"no transcript": one, "ignore_time_segment_in_scoring": one}
    assert result.left_out == {"cuts": 2, "seconds": 2, "reasons": reasons}
    assert "2 cuts" in result.out


def test_entries_that_prepare_rejected_mark_the_wer(cli, run, tmp_path):
    for number, name in enumerate(["train/a", "train/b", "train/c", "test/d", "test/e", "test/f", "dev/g"]):
        (tmp_path / "c" / name).parent.mkdir(parents=True, exist_ok=True)
        write_audio(tmp_path / f"c/{name}.wav", melody(1 + number / 2, number))
        (tmp_path / f"c/{name}.txt").write_text("do re")

    def decode(split):
        cuts = tmp_path / f"m/c_cuts_{split}.jsonl.gz"
        printed = cli("decode", "--exp-dir", run, "--cuts", cuts, "--out-dir", tmp_path / split).out
        count = json.loads((tmp_path / split / "scores.json").read_text())["rejected_entries"]
        assert (f"{count} entries" in printed) == bool(count)
        return count

    prepare = ["prepare", tmp_path / "c", "--manifest-dir", tmp_path / "m", "--min-usable", 0]
    for name in ("train/c", "test/e"):
        (tmp_path / f"c/{name}.wav").write_bytes(b"")
    (tmp_path / "c/test/f.wav").unlink()
    cli(*prepare)
    assert (decode("test"), decode("dev")) == (2, 0)
    write_audio(tmp_path / "c/test/e.wav", melody(6, 20))
    (tmp_path / "c/test/f.txt").unlink()
    cli(*prepare)
    assert decode("test") == 0


@pytest.mark.parametrize(
    ("rule", "hypothesis", "errors_under_it"),
    [
        (TextRule(), "a well-known fall of 3 5", 0),
        (TextRule(UPPER_CASE), "A WELL KNOWN FALL OF 3 5", 0),
        (TextRule(AS_WRITTEN), "a well-known fall, of 3 5", 4),
    ],
)
def test_one_rule_scores_every_model(planted, tmp_path, rule, hypothesis, errors_under_it):
    result = planted(
        [("A well-known fall of -3.5%.", hypothesis)], Vocabulary.of_characters([hypothesis], rule)
    ).decode()
    assert (result.scoring_rule, result.words, result.errors) == ("earful-1", 6, 2)
    assert (
        "a well known fall of (" in (errors := (tmp_path / "out/errors.txt").read_text())
        and "(-3.5%->" in errors
    )
    assert result.under_text_rule["errors"] == errors_under_it
    assert ("own signs and case" in result.out) == (rule.name == AS_WRITTEN)
    assert str(tmp_path) not in (tmp_path / "out/scores.json").read_text()


@pytest.mark.slow
def test_an_average_is_a_checkpoint_for_every_command(cli, finetune, run, cuts, corpus, tmp_path):
    model = tmp_path / "average.pt"
    cli("average", run / "epoch-2.pt", run / "epoch-3.pt", "--out", model)
    plain = read_weights(WeightsConfig(exp_dir=run, epoch=3, avg=2, use_averaged_model=False))[0]["model"]
    torch.testing.assert_close(stored(model)["model"], plain, check_dtype=False)
    cli("average", "--exp-dir", run, "--epoch", 3, "--avg", 2, "--out", model)
    for name, flags in (("a", ["--checkpoint", model]), ("b", ["--exp-dir", run, "--epoch", 3, "--avg", 2])):
        cli("decode", *flags, "--cuts", cuts, "--out-dir", tmp_path / name)
    assert (tmp_path / "a/hypotheses.txt").read_text() == (tmp_path / "b/hypotheses.txt").read_text()
    cli("extract", corpus / "audio/clip00.wav", "--checkpoint", model, "--out-dir", tmp_path)
    cli("export", model, tmp_path / "exported")
    assert "head is reset" not in finetune(pretrained_dir=model, max_updates=1).out
    finetune(tmp_path / "wider", max_updates=1, encoder_embed_dim=48)
    for arguments, message in (
        ([model, tmp_path / "wider/last.pt", "--out", tmp_path / "x.pt"], "wider/last.pt"),
        ([model, model, "--out", run / "last.pt"], "last.pt"),
        (["--exp-dir", run], "--epoch"),
    ):
        assert message in cli("average", *arguments, fails=True).err
    (tmp_path / "a/last.pt").hardlink_to(model)
    assert str(tmp_path / "a") in finetune(tmp_path / "a", fails=True).err


def test_a_flag_at_its_default_changes_nothing(cli, planted, tmp_path):
    test = planted([("do re", "do mi/do re")])
    arpa = write_arpa(tmp_path / "lm.arpa", ["do re"] * 9 + ["mi"])
    results = []
    for flags in ([], ["--precision", "auto", "--word-score", "none", "--decoding-method", "none"]):
        cli("decode", "--checkpoint", test.model, "--cuts", test.cuts, "--lm", arpa, *flags)
        (scores,) = test.model.parent.glob("decode/*/scores.json")
        results.append(json.loads(scores.read_text()))
    assert results[0] == results[1] and results[0]["errors"] == 0
    settings = results[0]["settings"]
    assert (settings["decoding_method"], settings["lm_weight"]) == ("beam_search", 1)


def test_mistakes(cli, train, run, cuts, corpus, exp, tmp_path):
    train(max_updates=1)
    foreign = write_arpa(tmp_path / "lm.arpa", ["да нет"])
    for flags, message in (
        (["--exp-dir", exp], "earful finetune"),
        ([], "--checkpoint"),
        (["--exp-dir", run, "--epoch", 9], "epoch-9.pt"),
        (["--exp-dir", run, "--avg", 2], "--avg"),
        (["--exp-dir", run, "--beam-size", 2], "--beam-size"),
        (["--exp-dir", run, "--head", "transducer"], "--use-transducer"),
        (["--exp-dir", run, "--encoder", "zipformer"], "transformer"),
        (["--exp-dir", run, "--lm", foreign], str(foreign)),
        (["--exp-dir", run, "--tune-on", cuts], "--tune-on"),
        (["--exp-dir", run, "--lm", corpus / "labels/info.json"], "info.json"),
        (["--exp-dir", run, "--cuts", corpus / "manifests" / cuts.name], cuts.name),
    ):
        assert message in cli("decode", "--cuts", cuts, *flags, fails=True).err
    assert "gone.wav" in cli("transcribe", run / "last.pt", "gone.wav", fails=True).err


def test_a_name_stays_one_cell_of_text(cli, run, cuts, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"-7K": "-7K", "=1+1": "=1+1", "a\tb": "a\\tb", "c\nd": "c\\nd"}
    cut = next(iter(lhotse.load_manifest(cuts)))
    lhotse.CutSet([cut.with_id(name) for name in names]).to_file("cuts.jsonl")
    files = [write_audio(Path(f"{name}.wav"), melody(1)).resolve() for name in names]
    cli("decode", "--exp-dir", run, "--cuts", "cuts.jsonl", "--out-dir", ".")
    cli("extract", *files, "--label-dir", corpus / "labels", "--out-dir", ".")
    outputs = [Path(name).read_text() for name in ("hypotheses.txt", "errors.txt", "clusters.txt")]
    printed = cli("transcribe", run / "last.pt", "--", *(file.name for file in files)).out
    cli("align", run, "--cuts", "cuts.jsonl", "--out-dir", ".")
    assert all(f"\n'{name}\t" in Path("fit.tsv").read_text() for name in ("-7K", "=1+1"))
    for output in [*outputs, printed.replace(".wav", "")]:
        assert [first for first, _ in (line.split("\t") for line in output.splitlines())] == list(
            names.values()
        )
