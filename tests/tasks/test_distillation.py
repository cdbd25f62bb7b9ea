"""`earful pretrain --teacher`."""

import shutil

import pytest
import torch
from kit import (
    CAUSAL,
    CONFORMER,
    FIRST_PASS,
    W2V_BERT,
    assert_same_weights,
    make_batch,
    melody,
    metrics,
    micro,
    stored,
)

import earful
from earful.config.model import load_recogniser
from earful.decoding.transcriber import SearchConfig, Transcriber
from earful.experiment.checkpoint import write_checkpoint
from earful.inference import InferenceConfig
from earful.interop.licence import licence_of
from earful.interop.sources import open_model, pretrained_with
from earful.tasks.distillation import build_student
from earful.tasks.resolution import resolve
from earful.text.vocabulary import Vocabulary

LETTERS = Vocabulary.of_characters(["DO RE MI FA SOL"])
ZIPFORMER = {"encoder": "zipformer", "frontend": "fbank"}


@pytest.fixture
def teacher(save):
    return save(LETTERS, objective="recognition", preset="tiny", encoder_layers=4)


@pytest.fixture
def distil(cli, corpus, exp, teacher):
    def run(*flags, exp_dir=exp, teacher=teacher, fails=False):
        folders = ["--teacher", teacher, "--manifest-dir", corpus / "manifests", "--exp-dir", exp_dir]
        short = ["--max-duration", 5, "--max-keep-size", 48_000, "--precision", "fp32", "--tensorboard", 0]
        return cli("pretrain", *folders, *short, *flags, fails=fails)

    return run


def student_of(teacher, **flags):
    return build_student(resolve({"teacher": teacher, **flags}, resumes=False).run)[0]


def means(student, samples=16_080):
    loss = student(make_batch(student, samples=samples), FIRST_PASS)
    return {name: total.item() / count for name, (total, count) in loss.statistics.items()}


def test_the_usual_student_is_half_the_teacher_and_hears_through_its_front_end(teacher):
    student, theirs = student_of(teacher), stored(teacher)["model"]
    assert student.targets == [1, 3] and student.shares_frontend
    for name, weight in student.state_dict().items():
        if not name.startswith("heads."):
            assert weight.equal(theirs[name.replace("layers.1", "layers.2")]), name
    shared = means(student)
    student.shares_frontend = False
    assert means(student) == shared


@pytest.mark.parametrize(
    ("theirs", "depth"),
    [
        ({"layer_norm_first": True, "do_normalize": True}, {"encoder_layers": 2}),
        (CONFORMER | {"frame_rate": 25}, {"encoder_layers": 2}),
        (ZIPFORMER, {}),
    ],
)
def test_a_whole_copy_has_nothing_to_learn(save, theirs, depth):
    student = student_of(save(LETTERS, objective="recognition", preset="tiny", **theirs), **depth).eval()
    assert means(student)["loss_layers"] < 1e-8 and abs(means(student)["loss_kl"]) < 1e-6
    assert means(student)["accuracy"] == 1


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {"frame_rate": 25}),
        ({}, {"do_normalize": True}),
        ({}, {"conv_feature_layers": ((8, 10, 5), (8, 200, 64))}),  # It has fewer frames.
        ({}, ZIPFORMER | micro(ZIPFORMER)),
        (W2V_BERT | {"output_adapter_dim": 32}, {"encoder": "transformer", "frontend": "conv"}),
        (ZIPFORMER | {"frame_rate": 25}, CONFORMER),
    ],
)
def test_any_student_learns_from_any_teacher(save, theirs, ours):
    student = student_of(save(LETTERS, objective="recognition", preset="tiny", **theirs), **ours)
    assert not student.shares_frontend
    for samples in (8080, 8400):
        student(make_batch(student, samples=samples), FIRST_PASS).total.backward()
    assert all(
        p.grad is not None and p.grad.isfinite().all() for p in student.parameters() if p.requires_grad
    )


def test_the_teachers_words_count_for_more_than_their_timing(teacher):
    student = student_of(teacher)
    student.ctc.output = torch.nn.Identity()

    def scores(*path):
        return (20.0 * torch.eye(len(LETTERS.tokens))[list(path)]).log_softmax(1)[None]

    wanted = scores(0, 2, 2, 0, 3, 0)
    late, divergence = student._score_tokens(scores(0, 0, 0, 2, 0, 3), wanted)
    assert late < 1e-3 and divergence > 50
    assert student._score_tokens(scores(0, 2, 2, 0, 0, 0), wanted)[0] > 15
    assert student._score_tokens(scores(0, 0), scores(0, 0))[0] < 1e-3


def test_by_default_a_student_learns_its_teachers_words(distil, exp):
    distil("--num-epochs", 4, "--warmup-updates", 2, "--lr", 0.003)
    first, *_, last = metrics(exp, "valid")
    assert last["loss_ctc"] < 0.9 * first["loss_ctc"]
    assert last["loss"] == pytest.approx(last["loss_layers"] + last["loss_ctc"], rel=1e-4)


def test_a_frozen_front_end_with_other_weights_is_run(teacher):
    student = student_of(teacher)
    student.load_state_dict({name: 2 * weight for name, weight in student.state_dict().items()})
    assert not student.shares_frontend


def test_a_front_end_that_a_files_table_changes_is_trained(teacher, tmp_path):
    (tmp_path / "my.toml").write_text('[conv]\nconv-feature-layers = "[(8,10,5), (8,79,64)]"')
    frontend = student_of(teacher, config=[tmp_path / "my.toml"]).backbone.frontend
    assert all(parameter.requires_grad for parameter in frontend.parameters())


def test_a_student_learns_and_is_a_recogniser_without_its_teacher(
    distil, cli, finetune, teacher, corpus, exp, tmp_path
):
    weights = "--teacher-ctc-weight", 0.01, "--teacher-kl-weight", 1  # A random teacher's words are noise.
    distil("--num-epochs", 4, "--warmup-updates", 2, "--lr", 0.003, "--average-period", 1, *weights)
    first, *_, last = metrics(exp, "valid")
    assert last["loss_layers"] < 0.9 * first["loss_layers"] and last["loss_kl"] < 0.9 * first["loss_kl"]
    checkpoint = stored(exp / "last.pt")
    assert not any("teacher" in name for key in ("model", "optimizer") for name in checkpoint[key])
    assert str(tmp_path).encode() not in (exp / "last.pt").read_bytes()

    student = student_of(teacher).eval()
    student.load_state_dict(checkpoint["model"])
    teacher.unlink()
    audio = torch.tensor(melody(1), dtype=torch.float32)[None]
    recogniser = load_recogniser(open_model(exp), exp)
    expected = student.ctc(student.backbone.extract_features(audio)[0])
    assert recogniser.ctc(earful.load(exp).extract_features(audio)[0]).equal(expected)
    cuts = ["--cuts", corpus / "transcribed/audio_cuts_train.jsonl.gz"]
    assert "WER" in cli("decode", "--exp-dir", exp, "--epoch", 4, "--avg", 2, *cuts).out
    assert "keeps its" in finetune(tmp_path / "tuned", pretrained_dir=exp, max_updates=1).out


def test_a_run_resumes_exactly_and_only_with_its_teacher(distil, teacher, exp, tmp_path):
    distil("--max-updates", 4, "--dropout", 0.1, exp_dir=tmp_path / "whole")
    distil("--max-updates", 2, "--dropout", 0.1)
    moved = shutil.copy(teacher, tmp_path / "moved.pt")
    changed = stored(teacher)
    changed["model"]["ctc.output.bias"] += 1
    write_checkpoint(teacher, changed)
    assert "the teacher's weights differ" in distil("--max-updates", 4, fails=True).err
    distil("--max-updates", 4, "--dropout", 0.1, teacher=moved)
    assert_same_weights(exp / "last.pt", tmp_path / "whole/last.pt")


def test_a_student_goes_on_with_its_own_head(distil, exp, tmp_path):
    distil("--max-updates", 1, "--warmup-updates", 0, "--lr", 0.01)
    distil("--max-updates", 1, "--lr", 1e-12, "--init-from", exp / "last.pt", exp_dir=tmp_path / "next")
    before, after = (open_model(run / "last.pt")["model"] for run in (exp, tmp_path / "next"))
    torch.testing.assert_close(after, before)


def test_the_student_of_a_pretrained_model_inherits_its_objective_and_licence(distil, save, exp):
    pretrained = stored(path := save(objective="wav2vec2", preset="tiny"))
    pretrained["data"]["source"] = {"licence": "cc-by-nc-4.0"}
    write_checkpoint(path, pretrained)
    assert "a teacher with a CTC head" in distil("--teacher-ctc-weight", 2, fails=True).err
    assert "needs `earful finetune`" in distil("--max-updates", 1).out
    student = open_model(exp)
    assert pretrained_with(student) == "wav2vec2" and licence_of(student) == "cc-by-nc-4.0"


def test_the_objective_and_the_teacher_need_each_other(train, teacher):
    assert "needs --teacher" in train(objective="distill", fails=True).err
    assert "needs --objective distill" in train(objective="hubert", teacher=teacher, fails=True).err


@pytest.mark.parametrize(
    ("flags", "layers", "updates", "trains_frontend"),
    [
        ({}, 2, 4000, False),
        ({"preset": "base", "encoder_layers": 3}, 3, 4000, False),
        ({"encoder": "conformer"}, 12, 50_000, False),
        ({"frame_rate": 25}, 2, 50_000, True),
        ({"preset": "small"}, 4, 2500, True),
    ],
)
def test_the_defaults_suit_the_student(save, corpus, exp, flags, layers, updates, trains_frontend):
    folders = {"teacher": save(encoder_layers=4), "manifest_dir": corpus / "manifests", "exp_dir": exp}
    values = resolve(folders | flags).run.to_values()
    assert (values["encoder_layers"], values["total_updates"]) == (layers, updates)
    assert bool(values["feature_grad_mult"]) == trains_frontend


def test_a_student_streams_or_not_whatever_its_teacher_does(save):
    offline = save(preset="tiny", do_normalize=True, **CONFORMER, attention_positions="transformer-xl")
    assert student_of(offline, causal=True).backbone.encoder.config.causal
    causal = save(preset="tiny", **CAUSAL, chunk_size=[4])
    assert student_of(causal).backbone.encoder.config.chunk_size == (4,)
    assert not student_of(causal, encoder="transformer").backbone.frontend.causal
    run = resolve({"objective": "recognition", "pretrained_dir": causal}, resumes=False).run
    assert run.model.backbone.encoder.chunk_size == (4,)


def test_filter_banks_convolutions_train_if_they_end_in_another_width(save):
    teacher = save(preset="tiny", frontend="fbank")
    assert not student_of(teacher).backbone.frontend.out.weight.requires_grad
    assert student_of(teacher, encoder_embed_dim=48).backbone.frontend.out.weight.requires_grad


def test_a_student_hears_long_audio_in_its_teachers_chunks(teacher, distil, exp):
    checkpoint = stored(teacher)
    checkpoint["data"]["transcripts"] = {"longest_seconds": 5.0}
    write_checkpoint(teacher, checkpoint)
    distil("--max-updates", 1)
    student = Transcriber(open_model(exp / "last.pt"), exp, SearchConfig(), InferenceConfig())
    assert student._inference.chunk_seconds == 5
