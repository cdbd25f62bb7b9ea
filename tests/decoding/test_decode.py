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
from earful.decoding.language_model import LanguageModelSearch
from earful.decoding.weights import WeightsConfig, read_weights
from earful.inference import Inference, InferenceConfig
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


@pytest.mark.parametrize("bpe", [False, True])
def test_the_language_model_settles_a_doubt_whatever_its_case(cli, corpus, tmp_path, bpe):
    cli("bpe", "--manifest-dir", corpus / "transcribed", "--bpe-model", tmp_path / "bpe.model")
    vocabulary = (
        Vocabulary.of_bpe_model(tmp_path / "bpe.model") if bpe else Vocabulary.of_characters(["DO RE MI"])
    )
    paths = [
        torch.tensor([[t, t, t, 0] for t in vocabulary.encode(text)]).flatten() for text in ("DO RE", "DO MI")
    ]
    right, wrong = (torch.nn.functional.one_hot(path, len(vocabulary.tokens)) for path in paths)
    log_probs = (0.48 * right + 0.52 * wrong + 1e-4).log()
    arpa = write_arpa(tmp_path / "lm.arpa", ["do re"] * 20 + ["mi do"])
    assert LanguageModelSearch(arpa, vocabulary, 20, lm_weight=0, word_score=0)(log_probs) == "DO MI"
    assert LanguageModelSearch(arpa, vocabulary, 20, lm_weight=1, word_score=0)(log_probs) == "DO RE"


def test_mistakes(cli, train, run, cuts, corpus, exp, tmp_path):
    train(max_updates=1)
    foreign = write_arpa(tmp_path / "lm.arpa", ["да нет"])
    for flags, message in (
        (["--exp-dir", exp], "Run `earful finetune`"),
        ([], "either --checkpoint or --exp-dir"),
        (["--exp-dir", run, "--epoch", 9], "epoch-9.pt does not exist"),
        (["--exp-dir", run, "--avg", 2], "needs --epoch"),
        (["--exp-dir", run, "--beam-size", 2], "needs --decoding-method beam_search"),
        (["--exp-dir", run, "--head", "transducer"], "no transducer head"),
        (["--exp-dir", run, "--encoder", "zipformer"], "has a transformer"),
        (["--exp-dir", run, "--lm", foreign], "can spell only 0 words"),
        (["--exp-dir", run, "--lm", corpus / "labels/info.json"], "neither an ARPA"),
        (["--exp-dir", run, "--cuts", corpus / "manifests" / cuts.name], "no transcripts"),
    ):
        assert message in cli("decode", "--cuts", cuts, *flags, fails=True).err
    assert "Cannot read gone.wav" in cli("transcribe", run / "last.pt", "gone.wav", fails=True).err


def test_a_name_stays_one_cell_of_text(cli, run, cuts, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"=1+1": "'=1+1", "a\tb": "a\\tb", "c\nd": "c\\nd"}
    cut = next(iter(lhotse.load_manifest(cuts)))
    lhotse.CutSet([cut.with_id(name) for name in names]).to_file("cuts.jsonl")
    files = [write_audio(Path(f"{name}.wav"), melody(1)) for name in names]
    cli("decode", "--exp-dir", run, "--cuts", "cuts.jsonl", "--out-dir", ".")
    cli("extract", *files, "--label-dir", corpus / "labels", "--out-dir", ".")
    outputs = [Path(name).read_text() for name in ("hypotheses.txt", "errors.txt", "clusters.txt")]
    for output in [*outputs, cli("transcribe", run / "last.pt", *files).out.replace(".wav", "")]:
        assert [first for first, _ in (line.split("\t") for line in output.splitlines())] == list(
            names.values()
        )
