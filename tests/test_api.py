"""A loaded model inside someone else's program, and `earful extract`."""

import copy
import json

import numpy as np
import pytest
import soundfile
import torch
from kit import assert_near, gradients, melody, write_arpa

import earful
from earful.data.label_folder import read_labels
from earful.decoding import transcriber
from earful.text.vocabulary import Vocabulary

MODELS = {
    "post-norm": {"encoder_layerdrop": 0.5},
    "pre-norm": {"encoder_layerdrop": 0.5, "layer_norm_first": True, "extractor_mode": "layer_norm"},
    "zipformer": {"encoder": "zipformer", "frontend": "fbank", "fbank_dropout": 0.0},
}
AUDIO = 0.1 * torch.randn(2, 9000, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(8000),), "shape"),
        ((torch.zeros(1, 8000, dtype=torch.int16),), "floating-point"),
        ((torch.zeros(1, 399),), "399"),
        ((torch.zeros(1, 8000), [8001]), "lengths"),
        ((torch.zeros(1, 8000), torch.tensor([1.0])), "lengths"),
        ((torch.zeros(1, 8000), None, 0), "from 1 to 2"),
    ],
)
def test_extract_features_refuses_what_it_would_misread(save, arguments, message):
    with pytest.raises(earful.UserError, match=message):
        earful.load(save()).extract_features(*arguments)


@pytest.mark.parametrize("changes", MODELS.values(), ids=MODELS)
def test_a_classifier_trains_every_parameter_of_a_model_saved_frozen(save, changes):
    encoder = earful.WeightedSum(earful.load(save(feature_grad_mult=0, **changes)))
    torch.manual_seed(0)
    audio = AUDIO * torch.tensor([[1], [0.01]]) + torch.tensor([[0], [0.1]]) * torch.arange(9000).sin()
    classifier = torch.nn.ModuleList([encoder, torch.nn.Linear(encoder.output_dim, 2)]).train()
    optimizer, losses = torch.optim.Adam(classifier.parameters(), 3e-3), []
    for _ in range(20):
        optimizer.zero_grad()
        features, frames = encoder(audio, [9000, 5000])
        loss = torch.nn.functional.cross_entropy(
            classifier[1](features.sum(1) / frames[:, None]), torch.arange(2)
        )
        loss.backward()
        idle = [name for name, p in classifier.named_parameters() if p.grad is None or not p.grad.any()]
        assert idle == ["0.model.backbone.mask_vector"]
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0] and encoder.weights.std() > 0
    assert not encoder.model.backbone.mask_vector.requires_grad


@pytest.mark.parametrize("changes", MODELS.values(), ids=MODELS)
def test_training_mode_has_the_true_gradient(save, changes, monkeypatch):
    monkeypatch.setattr("earful.models.zipformer.encoder._POSITION_DROPOUT", 0)
    monkeypatch.setattr("earful.models.zipformer.layer._FEED_FORWARD_DROPOUT", 0)
    model = earful.load(save(feature_grad_mult=0.1, **changes)).double().train()
    first = next(model.backbone.frontend.parameters())
    probe, direction = torch.randn_like(model(AUDIO)[0]), torch.randn_like(first)
    (model(AUDIO)[0] * probe).sum().backward()
    values = []
    with torch.no_grad():
        for step in (1e-6, -2e-6):
            first += step * direction
            values.append((model(AUDIO)[0] * probe).sum())
    assert_near((first.grad * direction).sum(), (values[0] - values[1]) / 2e-6)


@pytest.mark.parametrize("changes", MODELS.values(), ids=MODELS)
def test_all_layers_are_the_numbered_layers(save, changes):
    model = earful.load(save(**changes))
    layers, frames = model.extract_layers(AUDIO, [9000, 5000])
    assert len(layers) == model.num_layers and frames.tolist() == [27, 15]
    for number, output in enumerate(layers, 1):
        assert output.equal(model.extract_features(AUDIO, [9000, 5000], number)[0])


def test_layerdrop_masks_and_freezing_happen_on_request(save):
    plain = earful.load(save()).train()
    for options in ({"layerdrop": 0.99}, {"mask_prob": 0.8}):
        model = earful.load(save(), **options)
        assert model(AUDIO)[0].equal(plain(AUDIO)[0])
        layers, _ = model.train().extract_layers(AUDIO, [9000, 0])
        assert len(layers) == 2 and not layers[1][0].allclose(plain(AUDIO)[0][0], atol=1e-3)
    plain.freeze_frontend()(AUDIO)[0].sum().backward()
    assert gradients(plain.backbone.encoder) and not gradients(plain.backbone.frontend)
    assert not plain.freeze()(AUDIO)[0].requires_grad
    with pytest.raises(earful.UserError, match="layerdrop"):
        earful.load(save(encoder="zipformer"), layerdrop=0.1)


def test_extract_writes_features(cli, save, corpus, tmp_path):
    files = [corpus / f"audio/clip0{number}.wav" for number in range(3)]
    (tmp_path / "list").write_text(f"{files[1]}\n\n{files[2]}\n")
    cli("extract", files[0], f"@{tmp_path}/list", "--checkpoint", save(), "--layer", 1, "--out-dir", tmp_path)
    for file in files:
        audio = torch.from_numpy(soundfile.read(file, dtype="float32")[0])
        expected = earful.load(save()).extract_features(audio[None], layer=1)[0][0]
        assert_near(torch.from_numpy(np.load(tmp_path / f"{file.stem}.npy")), expected)


@pytest.mark.parametrize("normalize", [0, 1])
@pytest.mark.parametrize("mfcc", [True, False])
def test_extract_writes_the_ids_that_label_stores(cli, save, corpus, tmp_path, mfcc, normalize):
    model, labels = [] if mfcc else ["--checkpoint", save()], tmp_path
    folders = ("--manifest-dir", corpus / "manifests", "--label-dir", labels)
    cli("label", *folders, "--num-clusters", 12, "--normalize-features", normalize, *model)
    cuts = corpus / "manifests/audio_cuts_train.jsonl.gz"
    command = ("extract", "--cuts", cuts, "--label-dir", labels, "--out-dir", tmp_path)
    cli(*command, *model)
    id, _, text = (tmp_path / "clusters.txt").read_text().splitlines()[3].partition("\t")
    assert np.mean(read_labels(labels)[id] == np.array(text.split(), int)) > 0.98
    message = cli(*command, "--checkpoint", save(layer_norm_first=True, conv_pos=3), fails=True).err
    assert ("has no effect" if mfcc else "another model") in message
    file = corpus / f"audio/{id}.wav"
    with pytest.raises(earful.UserError, match="MFCC" if mfcc else "another model"):
        earful.load(save(conv_pos=3)).units(file, labels=labels)
    if not mfcc:
        units = earful.load(save()).units([soundfile.read(file)[0], np.zeros(9)], 16_000, labels=labels)
        assert np.mean(units[0].numpy() == np.array(text.split(), int)) > 0.98
        assert units[0].dtype == torch.int64 and units[1].tolist() == []


@pytest.fixture
def recogniser(save):
    return save(Vocabulary.of_characters(["DO RE MI"]), objective="recognition", dropout=0.5)


def test_transcribe_gives_the_commands_words_for_files_and_arrays(cli, recogniser, tmp_path):
    file = tmp_path / "a.wav"
    soundfile.write(file, melody(2.5, rate=22_050), 22_050)
    printed = json.loads(cli("transcribe", recogniser, file, "--format", "json", "--chunk-duration", 1).out)
    model = earful.load(recogniser).train()
    floats, rate = soundfile.read(file)
    integers = soundfile.read(file, dtype="int16")[0]
    audio = [floats[:9000], str(file), floats, np.zeros(0), integers, torch.tensor(floats)[None]]
    short, whole, array, empty, *others = model.transcribe(audio, rate, chunk_duration=1)
    for result in (whole, array, *others, model.transcribe(file, chunk_duration=1)):
        assert result.text == printed["text"] != short.text
        found = [[word.start, word.end, word.confidence] for word in result.words]
        expected = [[word["start"], word["end"], word["confidence"]] for word in printed["words"]]
        np.testing.assert_allclose(found, expected, atol=2e-3)
    assert empty == earful.Transcription("", []) and model.transcribe([]) == []
    assert all(module.training for module in model.modules())
    assert all(name.startswith("backbone.") for name in model.state_dict())


def test_transcribe_follows_the_weights_and_reads_a_language_model_once(recogniser, tmp_path, monkeypatch):
    read, load = [], transcriber.LanguageModel
    monkeypatch.setattr(transcriber, "LanguageModel", lambda *given: read.append(given) or load(*given))
    model, audio = earful.load(recogniser), melody(1)
    greedy = model.transcribe(audio, 16_000).text
    arpa = write_arpa(tmp_path / "lm.arpa", ["do re"] * 20 + ["mi do"])
    texts = [model.transcribe(audio, 16_000, lm=arpa, lm_weight=3).text for _ in range(2)]
    assert texts[0] == texts[1] != greedy and len(read) == 1
    assert copy.deepcopy(model).double().transcribe(audio, 16_000).text == greedy
    model.backbone.projection.weight.data.neg_()
    assert model.transcribe(audio, 16_000).text != greedy


def test_transcribe_refuses_what_it_would_misread(recogniser, save):
    model, audio = earful.load(recogniser), melody(1)
    for arguments, keywords, message in [
        ([audio], {}, "give its sample_rate"),
        ([audio, 16], {}, "from 8000"),
        (["a.wav", 8000], {}, "is for arrays"),
        (["absent.wav"], {}, "absent.wav"),
        ([AUDIO, 16_000], {}, "shape"),
        ([[audio, audio * 2**15], 16_000], {}, r"audio\[1\] has samples of up to"),
        ([audio * np.nan, 16_000], {}, "NaN"),
        ([audio.astype(int), 16_000], {}, "int64"),
        ([audio.tolist(), 16_000], {}, "not float"),
        ([audio, 16_000], {"lm_weight": 2}, "no effect"),
        ([audio, 16_000], {"beam": 2}, "mean beam_size"),
        ([audio, 16_000], {"max_duration": "long"}, "a number"),
        ([audio, 16_000], {"device": "cpu"}, "model.to"),
    ]:
        with pytest.raises(earful.UserError, match=message):
            model.transcribe(*arguments, **keywords)
    with pytest.raises(earful.UserError, match="earful finetune"):
        earful.load(save()).transcribe(audio, 16_000)
