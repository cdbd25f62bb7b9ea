"""A folder that transformers loads: weights, processor and model card."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from earful.batch import FRAME_RATE, SAMPLE_RATE
from earful.errors import UserError, optional_package
from earful.interop import hf_names
from earful.interop.exportable import Exportable, Runner
from earful.interop.foreign import Weights, to_their_names
from earful.interop.licence import MODEL_CARD, licence_of
from earful.models.conformer.attention import frequencies
from earful.settings import Values, flag, spell
from earful.text.rule import BOUNDARY
from earful.text.vocabulary import BLANK, Vocabulary

logger = logging.getLogger(__name__)

_CUSTOM_CODE = Path(__file__).with_name("custom_code")
_CONV_ADAPTER, _EXTRACTOR = "modeling_conv_adapter", "feature_extraction_unpadded"


def write_transformers(model: Exportable, folder: Path) -> Runner:
    settings = model.settings.to_values()
    weights = model.checkpoint["model"]
    has_convs = bool(model.ctc and settings["output_adapter_convs"])
    family = _family(settings, has_convs)
    library = optional_package("transformers", "hf", "--format hf")
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    if model.ctc:
        name = f"{family.name}ForCTC"
    elif "quantiser.codebook" in weights and family.objective == "wav2vec2" and not model.backbone_only:
        name = f"{family.name}ForPreTraining"
    else:
        name = f"{family.name}Model"
    bare = name.endswith("Model")
    if bare and not model.backbone_only and not all(key.startswith("backbone.") for key in weights):
        logger.warning("The pretraining head is left out, as transformers has none.")

    config = getattr(library, f"{family.name}Config")(**_config(settings, family, model.vocabulary))
    with torch.device("meta"):
        if has_convs:
            their_model = _conv_adapter_model(library, config, family, folder)
        else:
            their_model = getattr(library, name)(config)
    their_weights = _weights(weights, settings["encoder_embed_dim"], family, bare)
    their_model.load_state_dict(_shaped_like(their_weights, their_model.state_dict()), assign=True)
    their_model.save_pretrained(folder)
    extractor, processor_class = _feature_extractor(library, settings, folder)
    extractor.save_pretrained(folder)
    if model.vocabulary:
        processor_class(extractor, _tokenizer(library, model.vocabulary, folder)).save_pretrained(folder)
    (folder / MODEL_CARD).write_text(_model_card(model, name, settings), encoding="utf-8")
    if _has_custom_code(settings):
        logger.info("The export carries code for transformers. Load it with trust_remote_code=True.")
    return _reload(library, folder, model.vocabulary)


def _has_custom_code(settings: Values) -> bool:
    return settings["frontend"] == "kaldi" or bool(settings["output_adapter_convs"])


def _conv_adapter_model(library: Any, config: Any, family: hf_names.Family, folder: Path) -> Any:
    """transformers has no such model, so its code goes into the folder, as a subclass of the family's."""
    code = (_CUSTOM_CODE / f"{_CONV_ADAPTER}.py").read_text().replace("Wav2Vec2Bert", family.name)
    code = code.replace("input_features", getattr(library, f"{family.name}Model").main_input_name)
    classes = {"AutoConfig": "ConvAdapterConfig", "AutoModelForCTC": "ConvAdapterForCTC"}
    values = config.to_dict() | {
        "model_type": config.model_type + hf_names.CONV_ADAPTER,
        "auto_map": {auto: f"{_CONV_ADAPTER}.{own}" for auto, own in classes.items()},
    }
    folder.mkdir(exist_ok=True)
    (folder / f"{_CONV_ADAPTER}.py").write_text(code)
    (folder / "config.json").write_text(json.dumps(values))
    config = library.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    return library.AutoModelForCTC.from_config(config, trust_remote_code=True)


def _family(settings: Values, has_convs: bool) -> hf_names.Family:
    """The architecture decides, as a recogniser does not know how it was pretrained."""
    frontend = settings["frontend"]
    encoder = settings["encoder"]
    if (frontend, encoder) == ("conv", "transformer"):
        family = _transformer_family(settings)
    elif (frontend, encoder) == ("conv", "conformer"):
        family = hf_names.FAMILIES["wav2vec2-conformer"]
    elif (frontend, encoder) == ("kaldi", "conformer"):
        family = hf_names.FAMILIES["wav2vec2-bert"]
    else:
        _refuse(f"a {frontend} front end and a {encoder}")
    if has_convs:
        family = hf_names.with_conv_adapter(family)
    lacking = [f"{flag(name)} {spell(settings[name])}" for name in _beyond(family, settings)]
    if lacking:
        _refuse(f"{', '.join(lacking)} and the rest of a {family.name}")
    return family


def _transformer_family(settings: Values) -> hf_names.Family:
    bias = settings["position_bias"]
    stacked = settings["conv_pos_stack"]
    if bias == "alibi":
        _refuse("--position-bias alibi")
    if stacked and bias == "gated":
        _refuse("both --conv-pos-stack and --position-bias gated")
    if stacked and settings["layer_norm_first"]:
        _refuse("both --conv-pos-stack and --layer-norm-first 1")
    if stacked and settings["extractor_mode"] == "default":
        _refuse("both --conv-pos-stack and --extractor-mode default")
    if settings["adapter_dim"] and not settings["layer_norm_first"]:
        _refuse("both --adapter-dim and --layer-norm-first 0")
    if stacked:
        return hf_names.FAMILIES["data2vec-audio"]
    if bias == "gated":
        return hf_names.FAMILIES["wavlm"]
    return hf_names.FAMILIES["hubert" if settings["objective"] in ("hubert", "wavlm") else "wav2vec2"]


def _beyond(family: hf_names.Family, settings: Values) -> list[str]:
    """The settings whose values that family cannot express."""
    keyed = set(family.settings.values())
    fixed: Values = {"frame_rate": FRAME_RATE, "causal": False, "adapter_dim": 0, "output_adapter_convs": 0}
    fixed |= family.implied
    if "add_adapter" in family.supported:
        fixed["output_adapter_dim"] = 0
    beyond = [
        name for name, value in fixed.items() if name not in keyed and settings.get(name, value) != value
    ]
    worded = {name: words for name, words in hf_names.WORDS.items() if name in keyed}
    return beyond + [name for name, words in worded.items() if settings[name] not in words.values()]


def _refuse(lacking: str) -> NoReturn:
    raise UserError(f"transformers has no model with {lacking}. Use --format onnx.")


def _config(settings: Values, family: hf_names.Family, vocabulary: Vocabulary | None) -> dict[str, Any]:
    """config.json: our stored form, under their names."""
    settings = settings | {
        "latent_dim": settings.get("latent_dim") or settings.get("final_dim"),
        "adapter_dim": settings.get("adapter_dim") or None,
    }
    for name, words in hf_names.WORDS.items():
        settings[name] = next((theirs for theirs, ours in words.items() if ours == settings.get(name)), None)
    config = {
        theirs: settings[ours] for theirs, ours in family.settings.items() if settings.get(ours) is not None
    }
    if settings["frontend"] == "kaldi":
        config["feature_projection_input_dim"] = 2 * settings["num_mel_bins"]
    else:
        config |= zip(hf_names.CONV_KEYS, zip(*settings["conv_feature_layers"], strict=True), strict=True)
    if (width := settings["output_adapter_dim"]) and not settings["output_adapter_convs"]:
        config |= {"add_adapter": True, "output_hidden_size": width, **hf_names.SUPPORTED_OUTPUT_ADAPTER}
    if vocabulary:
        config |= {"vocab_size": len(vocabulary.tokens), "pad_token_id": BLANK}
    return config | {"layerdrop": 0.0, "bos_token_id": None, "eos_token_id": None}


def _weights(ours: Weights, width: int, family: hf_names.Family, bare: bool) -> Weights:
    """A `bare` model has no heads, and no prefix for its backbone."""
    if "backbone.projection.weight" not in ours:  # transformers projects even between equal widths.
        ours = ours | {
            "backbone.projection.weight": torch.eye(width),
            "backbone.projection.bias": torch.zeros(width),
        }
    theirs = to_their_names(ours, family.names)
    if bare:
        return theirs
    return {f"{family.prefix}.{name}": w for name, w in theirs.items()} | to_their_names(ours, hf_names.HEADS)


def _shaped_like(weights: Weights, expected: Weights) -> Weights:
    """Their pointwise convolutions and their codebook have other axes. safetensors refuses shared memory."""
    shaped = {name: weight.reshape(expected[name].shape).clone() for name, weight in weights.items()}
    for name in expected.keys() - shaped.keys():
        if name.endswith(".inv_freq"):
            shaped[name] = frequencies(2 * len(expected[name]), torch.device("cpu"))
        elif hf_names.UNUSED_IN_CONFORMER.fullmatch(name):
            shaped[name] = torch.ones_like(expected[name], device="cpu")
    return shaped


def _feature_extractor(library: Any, settings: Values, folder: Path) -> tuple[Any, Any]:
    """Also the class that joins it with a tokenizer."""
    if settings["frontend"] == "kaldi":
        bins = settings["num_mel_bins"]
        extractor = library.SeamlessM4TFeatureExtractor(feature_size=bins, num_mel_bins=bins, padding_value=1)
        extractor.auto_map = {"AutoFeatureExtractor": f"{_EXTRACTOR}.UnpaddedExtractor"}
        shutil.copyfile(_CUSTOM_CODE / f"{_EXTRACTOR}.py", folder / f"{_EXTRACTOR}.py")
        return extractor, library.Wav2Vec2BertProcessor
    extractor = library.Wav2Vec2FeatureExtractor(
        do_normalize=settings["do_normalize"],
        return_attention_mask=settings["extractor_mode"] == "layer_norm",
    )
    return extractor, library.Wav2Vec2Processor


def _tokenizer(library: Any, vocabulary: Vocabulary, folder: Path) -> Any:
    """Its decoder joins tokens as they are, so a BPE piece carries its own space."""
    tokens = ["|" if token == BOUNDARY else token.replace(BOUNDARY, " ") for token in vocabulary.tokens]
    if "<pad>" not in tokens:
        tokens[BLANK] = "<pad>"
    (folder / "vocab.json").write_text(json.dumps({token: id for id, token in enumerate(tokens)}))
    return library.Wav2Vec2CTCTokenizer(
        folder / "vocab.json",
        pad_token=tokens[BLANK],
        bos_token=None,
        eos_token=None,
        clean_up_tokenization_spaces=False,
    )


def _reload(library: Any, folder: Path, vocabulary: Vocabulary | None) -> Runner:
    auto_model = library.AutoModelForCTC if vocabulary else library.AutoModel
    their_model = auto_model.from_pretrained(folder, trust_remote_code=True).eval()
    extractor = library.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=True)
    if vocabulary:
        ids = [id for id, spelling in enumerate(vocabulary.spellings) if spelling]
        tokenizer = library.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
        if tokenizer.decode(ids).split() != vocabulary.decode(ids).split():
            raise UserError("transformers' tokenizer does not spell this model's tokens. Use --format onnx.")

    def run_one(audio: Tensor) -> Tensor:
        output = their_model(**extractor(audio.numpy(), sampling_rate=SAMPLE_RATE, return_tensors="pt"))
        return output.logits[0].log_softmax(-1) if vocabulary else output.last_hidden_state[0]

    return lambda rows: [run_one(row) for row in rows]


def _model_card(model: Exportable, name: str, settings: Values) -> str:
    checkpoint = model.checkpoint
    common = model.settings.backbone.common
    task = "automatic-speech-recognition" if model.ctc else "feature-extraction"
    if imported := checkpoint.get("imported"):
        history = f"It holds the weights of `{Path(imported['source']).name}`, whose licence applies."
    else:
        history = (
            f"Its last run made {checkpoint['progress']['updates']:,} updates on "
            f"{checkpoint['data']['train']['description']} of audio."
        )
    metadata = {"library_name": "transformers", "pipeline_tag": task, "license": licence_of(checkpoint)}
    trust = ", trust_remote_code=True" if _has_custom_code(settings) else ""
    lines = [
        "---",
        *(f"{key}: {value}" for key, value in metadata.items() if value),
        f"---\n\n# {name}, exported by Earful\n",
        f"{settings['encoder_layers']} {settings['encoder'].title()} layers of width "
        f"{settings['encoder_embed_dim']}, for 16 kHz mono audio. {history}\n",
        "```python",
        f'transformers.pipeline("{task}", model=FOLDER{trust})(samples)'
        if model.ctc
        else "transformers.AutoModel.from_pretrained(FOLDER)",
        "```\n",
    ]
    has_attention_adapter = settings["output_adapter_dim"] and not settings["output_adapter_convs"]
    reads_padding = has_attention_adapter or settings.get("depthwise_norm") == "batch"
    if reads_padding or settings.get("extractor_mode") == "default":
        lines.append("Padding changes this model's output in transformers, so run clips one at a time.")
    if settings["frontend"] == "kaldi":
        lines.append(
            "Load the feature extractor with `trust_remote_code=True`. transformers' own pads half of all "
            "clips with one more frame, which the model was not trained on."
        )
    if common.do_normalize and common.normalize_eps != hf_names.NORMALISATION_EPS:
        lines.append(
            f"It was trained to normalise with an epsilon of {common.normalize_eps:g}, where transformers "
            f"has {hf_names.NORMALISATION_EPS:g}. Bring quiet audio up to the usual level first."
        )
    if model.vocabulary and model.vocabulary.bpe_model:
        lines.append("The tokenizer decodes BPE pieces, but does not split text into them.")
    return "\n".join(lines) + "\n"
