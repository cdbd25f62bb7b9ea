"""Each export compares itself with its source, so these tests add what a user would do next."""

import json

import pytest
import soundfile
import torch
from kit import ROOT, assert_near, stored

import earful
from earful.config.layers import Defaults
from earful.interop import hf_export
from earful.interop.sources import open_model
from earful.models.conv_frontend import standard_layout
from earful.text.vocabulary import Vocabulary

AUDIO = 0.1 * torch.randn(2, 21_000, generator=torch.Generator().manual_seed(0))
LETTERS = Vocabulary.of_characters(["DO RE MI'"])
PRE_NORM = {"layer_norm_first": True, "extractor_mode": "layer_norm", "conv_bias": True}


@pytest.mark.parametrize(
    "changes",
    [{"conv_feature_layers": standard_layout(32), "conv_pos": 7}, {"objective": "wav2vec2", **PRE_NORM}],
)
def test_automodel_loads_an_export_and_it_comes_back(cli, save, tmp_path, changes):
    from transformers import AutoModel

    cli("export", save(**changes), tmp_path / "hf", "--format", "hf")
    expected = earful.load(save(**changes))(AUDIO)[0]
    assert_near(AutoModel.from_pretrained(tmp_path / "hf")(AUDIO).last_hidden_state, expected)
    assert_near(earful.load(tmp_path / "hf")(AUDIO)[0], expected)
    if "objective" in changes:
        torch.testing.assert_close(open_model(tmp_path / "hf")["model"], stored(save(**changes))["model"])


FAMILIES = {
    "WavLM": {"objective": "wavlm", "bias_buckets": 16, "bias_distance": 40},
    "WavLM, pre-norm": {"objective": "wavlm", **PRE_NORM},
    "Data2VecAudio": {
        "objective": "dinosr",
        "conv_pos_stack": 3,
        "conv_pos": 6,
        "extractor_mode": "layer_norm",
    },
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("head", [{}, {"objective": "recognition", "vocabulary": LETTERS}], ids=["", "CTC"])
def test_wavlm_and_data2vec_go_out_and_come_in(cli, save, tmp_path, family, head):
    from transformers import AutoModel

    bias = {"position_bias": "gated"} if "WavLM" in family else {}
    cli("export", source := save(**FAMILIES[family] | bias | head), tmp_path / "hf")
    peer, audio = AutoModel.from_pretrained(tmp_path / "hf"), AUDIO.repeat(1, 14)  # Past the farthest bucket.
    assert type(peer).__name__ == f"{family.partition(',')[0]}Model"
    expected = peer(audio[:1]).last_hidden_state[0], peer(audio[1:, :9000]).last_hidden_state[0]
    peer.save_pretrained(tmp_path / "theirs")
    for model in (source, tmp_path / "hf", tmp_path / "theirs"):
        padded, frames = earful.load(model)(audio, [audio.size(1), 9000])
        for row in (0, 1):
            torch.testing.assert_close(padded[row, : frames[row]], expected[row], atol=1e-4, rtol=0)


def test_what_transformers_lacks_is_named(cli, save, tmp_path):
    assert (
        "--position-bias alibi" in cli("export", save(objective="data2vec2"), tmp_path / "hf", fails=True).err
    )
    model = save(**FAMILIES["Data2VecAudio"], layer_norm_first=True)
    assert "--layer-norm-first 1" in cli("export", model, tmp_path / "hf", fails=True).err


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["wavlm", "data2vec2"])
def test_onnx_has_the_position_biases(cli, save, tmp_path, objective):
    model = save(objective=objective, encoder_layers=1, conv_feature_layers=((8, 10, 5), (8, 79, 64)))
    cli("export", model, tmp_path / "model.onnx")
    content = (tmp_path / "model.onnx").read_bytes()
    assert not [path for path in (bytes(ROOT), bytes(tmp_path), b"/torch/") if path in content]


@pytest.mark.parametrize("bpe", [False, True])
def test_the_pipeline_gives_our_words(cli, save, corpus, tmp_path, bpe):
    from transformers import pipeline

    cli("bpe", "--manifest-dir", corpus / "transcribed", "--bpe-model", tmp_path / "bpe.model")
    model = save(Vocabulary.of_bpe_model(tmp_path / "bpe.model") if bpe else LETTERS, objective="recognition")
    (tmp_path / "hf").mkdir()
    cli("export", model, tmp_path / "hf")
    assert "automatic-speech-recognition" in (tmp_path / "hf/README.md").read_text()
    file = corpus / "audio/clip00.wav"
    words = cli("transcribe", model, file).out.split()[1:]
    theirs = pipeline("automatic-speech-recognition", str(tmp_path / "hf"))(
        soundfile.read(file, dtype="float32")[0]
    )
    assert theirs["text"].replace("<unk>", "").split() == words != []
    assert cli("transcribe", tmp_path / "hf", file).out.split()[1:] == words


@pytest.mark.slow
@pytest.mark.parametrize(("frontend", "encoder"), [("conv", "transformer"), ("fbank", "zipformer")])
def test_onnx_takes_any_batch_and_length(cli, save, tmp_path, encoder, frontend):
    import onnxruntime

    heads = (
        {"vocabulary": LETTERS, "objective": "recognition"}
        if (frontend, encoder) == ("conv", "transformer")
        else {}
    )
    stacks = {"downsampling_factor": (1, 4), "encoder_dim": (24, 16)}  # Tracing is slow.
    model = save(encoder=encoder, frontend=frontend, do_normalize=True, **heads, **stacks)
    cli("export", model, tmp_path / "model.onnx", "--format", "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    lengths = torch.tensor([7000, 21_000])
    outputs, frames = session.run(None, {"waveforms": AUDIO.numpy(), "lengths": lengths.numpy()})
    features, expected_frames = earful.load(model)(AUDIO, lengths)
    assert frames.tolist() == expected_frames.tolist()
    if heads:
        assert json.loads(session.get_modelmeta().custom_metadata_map["tokens"]) == LETTERS.tokens
        assert outputs.shape == (2, 65, len(LETTERS.tokens))
    else:
        assert_near(torch.from_numpy(outputs), features)


def test_an_export_that_differs_is_not_kept(cli, save, tmp_path, monkeypatch):
    config = hf_export._config
    monkeypatch.setattr(hf_export, "_config", lambda *given: config(*given) | {"hidden_act": "tanh"})
    assert "differ" in cli("export", save(), tmp_path / "out/hf", fails=True).err
    assert not list((tmp_path / "out").iterdir())


def test_unsupported_pairs_are_refused(cli, save, tmp_path):
    out = tmp_path / "out"
    assert "--format onnx" in cli("export", save(encoder="zipformer"), out, fails=True).err
    assert "--format onnx" in cli("export", save(frontend="fbank"), out, fails=True).err
    transducer = save(LETTERS, objective="recognition", use_ctc=False, use_transducer=True)
    assert "--use-ctc" in cli("export", transducer, out, fails=True).err
    cli("export", transducer, out, "--backbone-only", 1)
    assert str(out) in cli("export", transducer, out, fails=True).err


@pytest.mark.parametrize("change", ["unnamed", "nested", "named language", "other blank"])
def test_odd_vocabularies_import(cli, save, tmp_path, change):
    model = stored(save(Vocabulary(["<blank>", "<s>", *LETTERS.tokens[1:]]), objective="recognition"))
    model["model"]["ctc.output.bias"][int(change == "other blank")] = 50
    torch.save(model, tmp_path / "saved.pt")
    cli("export", tmp_path / "saved.pt", tmp_path / "hf")
    table, expected = (
        json.loads((path := tmp_path / "hf/vocab.json").read_text()),
        model["data"]["vocabulary"]["tokens"],
    )
    if change == "unnamed":
        expected[table.pop("R")] = f"<unnamed-{len(expected) - 1}>"
    elif change != "other blank":
        table = {
            "xx": {"a": 0} if change == "nested" else dict(zip(table, reversed(table.values()), strict=True)),
            "en": table,
        }
    path.write_text(json.dumps(table))
    if change == "named language":
        assert "target_lang" in cli("import", tmp_path / "hf", tmp_path / "out.pt", fails=True).err
        (tmp_path / "hf/tokenizer_config.json").write_text('{"target_lang": "en"}')
    cli("import", tmp_path / "hf", tmp_path / "out.pt", "--keep-signs", "$")
    imported = stored(tmp_path / "out.pt")
    assert imported["data"]["vocabulary"]["tokens"][: len(expected)] == expected
    assert (
        imported["model"]["ctc.output.bias"].argmax() == 0
        and imported["data"]["vocabulary"]["rule"]["keep"] == "$"
    )


def test_an_export_gives_the_same_on_quiet_audio_or_is_refused(cli, save, tmp_path):
    from transformers import AutoFeatureExtractor, AutoModel

    usual = Defaults.of({"preset": "tiny"}).run.model.backbone.common.normalize_eps
    cli("export", source := save(do_normalize=True, normalize_eps=usual, **PRE_NORM), tmp_path / "hf")
    quiet = 3e-3 * AUDIO[:1]
    inputs = AutoFeatureExtractor.from_pretrained(tmp_path / "hf")(
        quiet[0].numpy(), sampling_rate=16_000, return_tensors="pt"
    )
    theirs = AutoModel.from_pretrained(tmp_path / "hf")(**inputs).last_hidden_state
    assert_near(theirs, earful.load(source)(quiet)[0])
    command = ("export", save(do_normalize=True, normalize_eps=1e-5, **PRE_NORM), tmp_path / "other")
    assert "--normalize-eps 1e-05" in cli(*command, fails=True).err and not (tmp_path / "other").exists()
    cli(*command, "--check-quiet-audio", 0)
