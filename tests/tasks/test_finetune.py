import lhotse
import pytest
from kit import assert_near, assert_same_weights, melody, metrics, stored, write_audio

from earful.tasks.resolution import resolve


@pytest.fixture
def retold(corpus, tmp_path):
    """A manifest folder with some transcripts replaced."""

    def write(**texts):
        cuts = list(lhotse.load_manifest(corpus / "transcribed/audio_cuts_train.jsonl.gz"))
        for cut in cuts:
            cut.supervisions[0].text = texts.get(cut.id, cut.supervisions[0].text)
        lhotse.CutSet(cuts[:20]).to_file(tmp_path / "x_cuts_train.jsonl.gz")
        lhotse.CutSet(cuts[20:]).to_file(tmp_path / "x_cuts_dev.jsonl.gz")
        return tmp_path

    return write


@pytest.mark.parametrize("encoder", ["transformer", "zipformer"])
def test_the_architecture_comes_from_the_checkpoint_and_the_freezing_does_not(
    train, finetune, exp, tmp_path, encoder
):
    train(tmp_path / "pre", encoder=encoder, max_updates=1, feature_grad_mult=0)
    before = stored(tmp_path / "pre/last.pt")["model"]

    def changed():
        after = stored(exp / "last.pt")["model"]
        return {
            name.split(".")[1] for name in before if name in after and not after[name].equal(before[name])
        }

    flags = {"pretrained_dir": tmp_path / "pre/last.pt", "freeze_finetune_updates": 21}
    result = finetune(max_updates=21, **flags)
    assert not changed() and "no gradient" not in result.err
    assert "--pretrained-dir" in finetune(encoder=encoder, fails=True).err
    finetune(max_updates=23, **flags)
    assert {"frontend", "encoder"} <= changed()
    assert {"wer", "cer", "blank_share", "accuracy"} <= metrics(exp, "valid")[-1].keys()
    assert "ref: " in result.out


@pytest.mark.parametrize("heads", [{}, {"use_transducer": True}, {"use_transducer": True, "use_ctc": True}])
def test_fine_tuning_resumes_exactly(finetune, exp, tmp_path, heads):
    flags = {"mask_channel_prob": 0.3, "average_period": 2, **heads}
    finetune(tmp_path / "whole", max_updates=6, **flags)
    for updates in (2, 6):
        finetune(max_updates=updates, **flags)
    assert_same_weights(exp / "last.pt", tmp_path / "whole/last.pt")
    line = metrics(exp, "train")[0]
    assert ("loss_ctc" in line) == (len(heads) != 1) and ("loss_transducer" in line) == bool(heads)
    if len(heads) == 2:
        assert line["loss"] == pytest.approx(line["loss_transducer"] + 0.2 * line["loss_ctc"])


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ({"clip00": "DO " * 40}, "more tokens than fit their frames: clip00"),
        ({"clip00": "O" * 60}, "more tokens than fit their frames: clip00"),
        ({"clip21": "DÖ"}, "outside the vocabulary, in validation: Ö, which count as errors"),
        ({"clip01": "..."}, "have no words: clip01"),
        ({"clip02": None}, "no transcript, and are left out: clip02"),
        ({"clip03": "ignore_time_segment_in_scoring"}, "no transcript, and are left out: clip03"),
    ],
)
def test_bad_transcripts_are_named_before_training(finetune, retold, texts, message):
    assert message in finetune(manifest_dir=retold(**texts), dry_run=True).err


def test_a_bpe_model_of_another_language_is_refused(cli, finetune, retold, tmp_path):
    folder = retold(**{f"clip{number:02}": "ЖЯ ЮЩ" for number in range(24)})
    cli("bpe", "--manifest-dir", folder, "--bpe-model", tmp_path / "bpe.model")
    assert "outside the vocabulary" in finetune(bpe_model=tmp_path / "bpe.model", fails=True).err


def test_validation_scores_cuts_with_unseen_characters(finetune, retold, exp):
    finetune(manifest_dir=retold(clip21="DÖ"), max_updates=1)
    assert stored(exp / "last.pt")["data"]["valid"]["description"].startswith("4 cuts")


@pytest.mark.parametrize("tokens", ["characters", "pieces"])
def test_a_recogniser_keeps_its_heads_and_gains_rows(cli, finetune, retold, corpus, exp, tmp_path, tokens):
    cli("bpe", "--manifest-dir", corpus / "transcribed", "--bpe-model", tmp_path / "bpe.model")
    own = {"use_ctc": True, "use_transducer": True, "joiner_dim": 8}
    finetune(
        tmp_path / "old",
        max_updates=1,
        bpe_model=tmp_path / "bpe.model" if tokens == "pieces" else None,
        **own,
    )
    flags = {"pretrained_dir": tmp_path / "old/last.pt", "manifest_dir": retold(clip00="dö-re"), "lr": 1e-9}
    assert "New ones: - Ö" in finetune(max_updates=1, **flags).out
    finetune(max_updates=2, **flags)
    old, new = (stored(run / "last.pt")["model"] for run in (tmp_path / "old", exp))
    assert (
        len(new["ctc.output.bias"])
        == len(new["transducer.embedding.weight"])
        == len(old["ctc.output.bias"]) + 2
    )
    for name, weight in old.items():
        assert_near(new[name][: len(weight)], weight, name)
    heard = {
        cli("transcribe", run, corpus / "audio/clip05.wav", "--head", "ctc").out
        for run in (tmp_path / "old", exp)
    }
    assert len(heard) == 1
    assert "head is reset" in finetune(tmp_path / "reset", max_updates=1, new_head=True, **flags).out


def test_the_rule_stays_with_the_run_and_its_model(finetune, retold, exp, tmp_path):
    folder = retold(**{f"clip{number:02}": "Sayf sayf $ams" for number in range(24)})
    result = finetune(manifest_dir=folder, dry_run=True)
    assert (
        "a f m s y" in result.out and "Removed 20 signs: $ 20." in result.out and "as-written" in result.err
    )
    finetune(manifest_dir=folder, max_updates=1, text_rule="as-written")
    assert "ref: Sayf sayf $ams" in finetune(manifest_dir=folder, max_updates=2).out
    assert (
        "ref: Sayf sayf $ams"
        in finetune(tmp_path / "next", manifest_dir=folder, max_updates=1, pretrained_dir=exp / "last.pt").out
    )
    assert "transcripts differ" in finetune(manifest_dir=folder, text_rule="default", fails=True).err


def test_other_mistakes(finetune, corpus, retold):
    for changes, message in (
        ({"manifest_dir": corpus / "manifests"}, "no transcripts for training"),
        ({"max_duration": 1}, "longer than --max-duration 1"),
        ({"pretrained_dir": "none.pt"}, "none.pt does not exist"),
        ({"bpe_model": corpus / "labels/info.json"}, "not a sentencepiece model"),
        ({"ctc_loss_scale": 0.5}, "needs --use-ctc 1 and --use-transducer 1"),
        ({"use_ctc": False, "use_transducer": False}, "both 0"),
        ({"max_sample_size": 9000}, "needs `earful pretrain`"),
    ):
        assert message in finetune(fails=True, **changes).err
    finetune(manifest_dir=retold(), max_updates=1)
    assert "transcripts differ" in finetune(manifest_dir=retold(clip00="MI MI MI"), fails=True).err


@pytest.mark.parametrize(
    ("subset", "expected"),
    [
        ("1h", (13_000, 5e-5, 10_000, 0.25, 0.1)),
        ("10h", (20_000, 5e-5, 10_000, 0.5, 0.05)),
        ("100h", (80_000, 3e-5, 0, 0.5, 0.1)),
    ],
)
def test_published_settings(train, exp, subset, expected):
    train(max_updates=1)
    given = {
        "objective": "recognition",
        "preset": "base",
        "subset": subset,
        "pretrained_dir": exp / "last.pt",
    }
    run, with_eden = resolve(given).run, resolve(given | {"base_lr": 1e-3}).run
    names = ("total_updates", "lr", "freeze_finetune_updates", "mask_channel_prob", "encoder_layerdrop")
    assert tuple(map(run.to_values().get, names)) == expected
    assert (with_eden.loop.max_updates, with_eden.loop.num_epochs, run.loop.max_updates) == (
        expected[0],
        None,
        None,
    )
    backbone = run.model.backbone
    assert (run.audio_per_update, backbone.common.feature_grad_mult, backbone.encoder.dropout) == (1600, 0, 0)


def test_librispeech_subsets_serve_fine_tuning_and_pretraining_reads_them_once(
    cli, train, finetune, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "earful.prepare.manifests.SUBSET_HOURS", {"finetune-1h": 2.5 / 3600, "finetune-10h": 4.5 / 3600}
    )
    for speaker, (split, count) in enumerate(
        {"train-clean-100": 6, "train-other-500": 3, "dev-clean": 1}.items()
    ):
        for number in range(count):
            chapter = write_audio(
                tmp_path / f"corpus/{split}/{speaker}/1/{speaker}-1-{number}.flac",
                melody(1, 10 * speaker + number),
            ).parent
        (chapter / "a.trans.txt").write_text("".join(f"{speaker}-1-{number} DO\n" for number in range(count)))
    cli("prepare", tmp_path / "corpus", "--manifest-dir", tmp_path)
    flags = {"manifest_dir": tmp_path, "dry_run": True}
    for changes, cuts in (({}, 6), ({"subset": "1h"}, 2), ({"subset": "10h"}, 4), ({"full_libri": True}, 9)):
        assert f"train: {cuts} cuts" in finetune(**flags, **changes).out
    assert "train: 9 cuts" in train(objective="wav2vec2", **flags).out
