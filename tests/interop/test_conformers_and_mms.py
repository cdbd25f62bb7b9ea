"""w2v-BERT 2.0, wav2vec2-conformer and MMS, in both directions."""

import json

import pytest
import soundfile
import torch
from kit import W2V_BERT, WAV2VEC2_CONFORMER, assert_near, stored, syllables, write_audio
from safetensors.torch import save_file

import earful
from earful.config.model import load_recogniser
from earful.interop import hf_import
from earful.interop.licence import read_licence
from earful.interop.sources import open_model
from earful.text.vocabulary import Vocabulary

AUDIO = torch.from_numpy(syllables(2)[None, :30_000]).float()  # An even number of mel frames.
LETTERS = Vocabulary.of_characters(["DO RE MI'"])
RECOGNISER = {"objective": "recognition", "vocabulary": LETTERS}
MMS = {"layer_norm_first": True, "extractor_mode": "layer_norm", "adapter_dim": 4}
CONVS = {"output_adapter_dim": 16, "output_adapter_convs": 2}
TOKENS = {"<pad>": 0, "<unk>": 1, "|": 2, "a": 3, "b": 4}
# Two languages have heads of one size, and the third has its blank elsewhere.
LANGUAGES = {
    "eng": TOKENS,
    "swh": {"<pad>": 0, "<unk>": 1, "|": 2, "k": 3, "u": 4},
    "tur": {"ç": 0, "ğ": 1, "ş": 2, "|": 3, "<unk>": 4, "<pad>": 5},
}


@pytest.fixture
def peer(tmp_path):
    """Save a micro model of transformers in tmp_path/hf, and return it with its inputs for `AUDIO`."""
    import transformers

    def write(name, **changes):
        kind = getattr(transformers, name)
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
        if "Bert" in name:
            extractor = transformers.SeamlessM4TFeatureExtractor(padding_value=1)
        else:
            extractor = transformers.Wav2Vec2FeatureExtractor()
            sizes |= {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
        torch.manual_seed(0)
        model = kind(kind.config_class(**sizes | {"vocab_size": 5} | changes)).eval().requires_grad_(False)
        for key, weight in model.state_dict().items():
            if weight.is_floating_point() and not key.endswith("inv_freq"):
                weight.add_(0.1 * torch.randn_like(weight))
        for part in (model, extractor):
            part.save_pretrained(tmp_path / "hf")
        (tmp_path / "hf/vocab.json").write_text(json.dumps(TOKENS))
        return model, extractor(AUDIO[0].numpy(), sampling_rate=16_000, return_tensors="pt")

    return write


def log_probs(path):
    recogniser = load_recogniser(open_model(path), path)
    return recogniser.ctc(recogniser.backbone.extract_features(AUDIO)[0])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("Wav2Vec2BertModel", {}),
        ("Wav2Vec2BertModel", {"position_embeddings_type": "rotary", "hidden_act": "gelu"}),
        ("Wav2Vec2BertForCTC", {"position_embeddings_type": "relative"}),
        ("Wav2Vec2BertForCTC", {"add_adapter": True, "left_max_position_embeddings": 5}),
        ("Wav2Vec2BertForCTC", {"add_adapter": True, "output_hidden_size": 16}),
        ("Wav2Vec2ConformerForPreTraining", {"feat_extract_norm": "layer", "hidden_act": "swish"}),
        ("Wav2Vec2ConformerForCTC", {"position_embeddings_type": "rotary", "conv_depthwise_kernel_size": 5}),
    ],
)
@pytest.mark.slow
def test_a_conformer_comes_in_and_goes_out(cli, peer, tmp_path, name, changes):
    model, inputs = peer(name, **changes)
    cli("import", tmp_path / "hf", tmp_path / "out.pt")
    assert_near(earful.load(tmp_path / "out.pt")(AUDIO)[0], model.base_model(**inputs).last_hidden_state)
    if "CTC" in name:
        assert_near(log_probs(tmp_path / "out.pt"), model(**inputs).logits.log_softmax(-1))
    cli("export", tmp_path / "out.pt", tmp_path / "back")
    assert json.loads((tmp_path / "back/config.json").read_text())["architectures"] == [name]
    torch.testing.assert_close(open_model(tmp_path / "back")["model"], stored(tmp_path / "out.pt")["model"])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("Wav2Vec2BertModel", {"position_embeddings_type": None}),
        ("Wav2Vec2BertModel", {"use_intermediate_ffn_before_adapter": True, "add_adapter": True}),
        ("Wav2Vec2BertModel", {"num_adapter_layers": 2, "add_adapter": True}),
        ("Wav2Vec2BertModel", {"rotary_embedding_base": 500, "position_embeddings_type": "rotary"}),
        ("Wav2Vec2ConformerModel", {"add_adapter": True}),
        ("Wav2Vec2ConformerModel", {"hidden_act": "relu"}),
    ],
)
def test_a_variant_that_earful_lacks_is_named(cli, peer, tmp_path, name, changes):
    peer(name, **changes)
    assert next(iter(changes)) in cli("import", tmp_path / "hf", tmp_path / "out.pt", fails=True).err


@pytest.mark.parametrize(
    ("model", "named"),
    [
        (W2V_BERT | {"attention_positions": "rotary"}, "--attention-positions rotary"),
        (W2V_BERT | {"depthwise_causal": False}, "--depthwise-causal 0"),
        (WAV2VEC2_CONFORMER | {"depthwise_norm": "layer"}, "--depthwise-norm layer"),
        (WAV2VEC2_CONFORMER | RECOGNISER | {"output_adapter_dim": 16}, "--output-adapter-dim 16"),
        (RECOGNISER | {"output_adapter_dim": 16}, "--output-adapter-dim 16"),
        (MMS | {"layer_norm_first": False}, "--adapter-dim"),
        (MMS | {"position_bias": "gated"}, "--adapter-dim 4"),
        ({"frontend": "kaldi"}, "a kaldi front end and a transformer"),
    ],
)
def test_a_variant_that_transformers_lacks_is_named(cli, save, tmp_path, model, named):
    assert named in cli("export", save(**model), tmp_path / "hf", fails=True).err


@pytest.mark.parametrize(
    "model",
    [W2V_BERT, W2V_BERT | {"output_adapter_dim": 16}, WAV2VEC2_CONFORMER, MMS, W2V_BERT | CONVS, MMS | CONVS],
    ids=["w2v-bert", "adapter", "wav2vec2-conformer", "mms", "w2v-bert-convs", "mms-convs"],
)
@pytest.mark.slow
def test_the_pipeline_gives_our_words(cli, save, tmp_path, model):
    from transformers import pipeline

    said = cli("export", source := save(**model | RECOGNISER), folder := tmp_path / "hf").out
    trust = "trust_remote_code=True" in said
    assert trust == any(folder.glob("*.py")) == ("trust_remote_code" in (folder / "README.md").read_text())
    theirs = pipeline("automatic-speech-recognition", str(folder), trust_remote_code=trust)
    for samples in (30_000, 29_840, 29_520):  # An even number of mel frames, and two odd ones.
        file = write_audio(tmp_path / "talk.wav", AUDIO[0, :samples].numpy())
        audio = soundfile.read(file, dtype="float32")[0]
        ours = cli("transcribe", source, file).out.split()[1:]
        assert theirs(audio)["text"].replace("<unk>", "").split() == ours != []
        logits = theirs.model(**theirs.feature_extractor(audio, sampling_rate=16_000, return_tensors="pt"))[0]
        assert logits.size(1) == earful.load(source)(AUDIO[:, :samples])[0].size(1)


@pytest.mark.slow
def test_an_export_with_convolutions_needs_its_code_ignores_padding_and_comes_back(cli, save, tmp_path):
    import transformers

    cli("export", source := save(**W2V_BERT | RECOGNISER | CONVS), folder := tmp_path / "hf")
    assert not any(str(tmp_path) in file.read_text() for file in folder.glob("*.json"))
    with pytest.raises(ValueError, match="trust_remote_code"):
        transformers.AutoModelForCTC.from_pretrained(folder, trust_remote_code=False)
    model = transformers.AutoModelForCTC.from_pretrained(folder, trust_remote_code=True)
    processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    rows = [AUDIO[0].numpy(), syllables(3).astype("float32")]
    inputs = processor.feature_extractor(rows, sampling_rate=16_000, return_tensors="pt")
    ours = log_probs(source)
    assert_near(model(**inputs).logits[:1, : ours.size(1)].log_softmax(-1), ours)
    processor.save_pretrained(folder)
    assert_near(log_probs(folder), ours)
    refusal = cli("export", source, tmp_path / "features", "--backbone-only", 1, fails=True).err
    assert "--output-adapter-convs" in refusal


@pytest.mark.slow
def test_w2v_bert_trains_on_teaches_and_is_cut_down_fine_tuned_and_exported(cli, peer, corpus, exp, tmp_path):
    peer("Wav2Vec2BertModel", num_hidden_layers=3)
    (tmp_path / "hf/README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    run = ("--preset", "tiny", "--precision", "fp32", "--max-updates", 2, "--tensorboard", 0)
    data = ("--manifest-dir", corpus / "manifests")
    said = cli("pretrain", *data, *run, "--init-from", tmp_path / "hf", "--exp-dir", exp)
    assert (said.out + said.err).count("forbids commercial use") == 1
    assert stored(exp / "last.pt")["settings"]["objective"] == "bestrq"
    cli(
        "label",
        *data,
        "--checkpoint",
        tmp_path / "hf",
        "--label-dir",
        tmp_path / "labels",
        "--num-clusters",
        5,
    )
    cli("pretrain", *data, *run, "--label-dir", tmp_path / "labels", "--exp-dir", tmp_path / "hubert")
    data = ("--manifest-dir", corpus / "transcribed", "--max-duration", 21)
    parts = ("--keep-layers", 2, "--freeze-layers", 1, "--lora-rank", 2, "--output-adapter-dim", 16)
    cli("finetune", *data, *run, *parts, "--pretrained-dir", tmp_path / "hf", "--exp-dir", tmp_path / "ctc")
    assert "cc-by-nc-4.0" in cli("export", tmp_path / "ctc", tmp_path / "out").err
    assert read_licence(tmp_path / "out") == "cc-by-nc-4.0"
    assert_near(log_probs(tmp_path / "out"), log_probs(tmp_path / "ctc"))


@pytest.mark.slow
@pytest.mark.parametrize("convs", [0, 1])
def test_onnx_has_the_filter_banks_the_conformer_and_its_adapter(cli, save, tmp_path, convs):
    model = save(**W2V_BERT | RECOGNISER, output_adapter_dim=16, output_adapter_convs=convs, encoder_layers=1)
    assert "off by" in cli("export", model, tmp_path / "model.onnx").out


@pytest.fixture
def mms(peer, tmp_path):
    """The main weights are those of eng."""
    changes = {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "adapter_attn_dim": 4}
    model, inputs = peer("Wav2Vec2ForCTC", **changes)
    (tmp_path / "hf/vocab.json").write_text(json.dumps(LANGUAGES))
    (tmp_path / "hf/tokenizer_config.json").write_text('{"target_lang": "eng"}')
    for language in ("swh", "tur"):
        size = len(LANGUAGES[language])
        weights = {name: torch.randn_like(w) for name, w in model.state_dict().items() if "adapter" in name}
        weights |= {"lm_head.weight": torch.randn(size, 32), "lm_head.bias": torch.randn(size)}
        save_file(weights, tmp_path / f"hf/adapter.{language}.safetensors")
    return model, inputs


@pytest.mark.parametrize(("language", "order"), [("swh", [0, 1, 2, 3, 4]), ("tur", [5, 0, 1, 2, 3, 4])])
def test_mms_takes_one_languages_adapter_head_and_letters(cli, mms, tmp_path, language, order):
    model, inputs = mms
    cli("import", tmp_path / "hf", tmp_path / "out.pt", "--language", language)
    theirs = type(model).from_pretrained(tmp_path / "hf", target_lang=language, ignore_mismatched_sizes=True)
    assert_near(log_probs(tmp_path / "out.pt"), theirs(**inputs).logits.log_softmax(-1)[..., order])
    letters = {token for token in LANGUAGES[language] if token.isalpha()}
    assert set(filter(str.isalpha, stored(tmp_path / "out.pt")["data"]["vocabulary"]["tokens"])) == letters


def test_mms_is_refused_without_a_language_that_it_has_in_full(cli, mms, peer, tmp_path):
    command = ("import", tmp_path / "hf", tmp_path / "out.pt")
    with pytest.raises(earful.UserError, match=f"earful import {tmp_path}/hf OUT.pt --language CODE"):
        earful.load(tmp_path / "hf")
    assert "no language swa" in cli(*command, "--language", "swa", fails=True).err
    assert "adapter.eng.safetensors" in cli(*command, "--language", "eng", fails=True).err
    head = {"lm_head.weight": torch.randn(5, 32), "lm_head.bias": torch.randn(5)}
    for language, message in (("swh", "lacks encoder.layers.0.adapter_layer"), ("tur", "6 tokens for tur")):
        save_file(head, tmp_path / f"hf/adapter.{language}.safetensors")
        assert message in cli(*command, "--language", language, fails=True).err
    cli(*command, "--backbone-only", 1)
    peer("Wav2Vec2ForCTC")
    assert "--language has no effect" in cli(*command, "--language", "eng", fails=True).err


def test_the_hub_is_asked_for_one_adapter_and_for_no_weights_before_a_choice(mms, tmp_path, monkeypatch):
    import huggingface_hub

    def fetch(name, file):
        if not (tmp_path / "hf" / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        fetched.append(file)
        return tmp_path / "hf" / file

    fetched = []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch)
    with pytest.raises(earful.UserError, match="earful import someone/mms "):
        hf_import.download("someone/mms")
    hf_import.download("someone/mms", language="tur")
    assert [file for file in fetched if "safetensors" in file] == [
        "adapter.tur.safetensors",
        "model.safetensors",
    ]


@pytest.mark.parametrize(
    ("metadata", "said"),
    [
        ("tags:\n- mms\nlicense: cc-by-nc-4.0", "'cc-by-nc-4.0', which forbids"),
        ('license:\n- "other"', "'other', which may restrict"),
        ("license: cc-by-4.0", None),
        ("license: mit", None),
        ("license:\nlanguage: en\n---\nlicense: other", None),
    ],
)
def test_a_licence_that_is_not_free_is_printed_once(cli, peer, tmp_path, metadata, said):
    peer("Wav2Vec2BertModel")
    (tmp_path / "hf/README.md").write_text(f"---\n{metadata}\n---\n# A model\n")
    audio = write_audio(tmp_path / "talk.wav", AUDIO[0].numpy())
    imported = cli("import", tmp_path / "hf", tmp_path / "out.pt").err
    used = cli("extract", audio, "--checkpoint", tmp_path / "out.pt", "--out-dir", tmp_path / "out").err
    for messages in (imported, used):
        assert messages.count(said or "licence '") == bool(said)
