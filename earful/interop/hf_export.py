"""A folder that plain transformers loads: weights, processor and model card."""

import json
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from earful.batch import SAMPLE_RATE
from earful.config.model import ModelSettings
from earful.errors import UserError, optional_package
from earful.interop import hf_names
from earful.interop.exportable import Exportable, Runner
from earful.interop.foreign import Weights, to_their_names
from earful.models.conv_frontend import ConvFrontendConfig
from earful.models.transformer.encoder import TransformerConfig
from earful.text.rule import BOUNDARY
from earful.text.vocabulary import BLANK, Vocabulary

logger = logging.getLogger(__name__)


def write_transformers(model: Exportable, folder: Path) -> Runner:
    choices = model.settings.choices
    backbone = model.settings.backbone
    convolutions = backbone.frontend
    transformer = backbone.encoder
    weights = dict(model.checkpoint["model"])
    if not (isinstance(convolutions, ConvFrontendConfig) and isinstance(transformer, TransformerConfig)):
        raise UserError(
            f"transformers has no model with a {choices.frontend} front end and a {choices.encoder}. "
            "Use --format onnx."
        )
    family = _family(choices.objective, convolutions, transformer)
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

    config_class = getattr(library, f"{family.name}Config")
    with torch.device("meta"):
        their_model = getattr(library, name)(
            config_class(**_config(model.settings, family, model.vocabulary))
        )
    prefix = None if bare else family.prefix
    their_model.load_state_dict(_weights(weights, transformer.encoder_embed_dim, prefix), assign=True)
    their_model.save_pretrained(folder)
    processor = library.Wav2Vec2FeatureExtractor(
        do_normalize=backbone.common.do_normalize,
        return_attention_mask=convolutions.extractor_mode == "layer_norm",
    )
    processor.save_pretrained(folder)
    if model.vocabulary:
        tokenizer = _tokenizer(library, model.vocabulary, folder)
        library.Wav2Vec2Processor(processor, tokenizer).save_pretrained(folder)
    (folder / "README.md").write_text(_model_card(model, name, convolutions, transformer), encoding="utf-8")
    return _reload(library, folder, model.vocabulary)


def _family(
    objective: str, convolutions: ConvFrontendConfig, transformer: TransformerConfig
) -> hf_names.Family:
    """The architecture decides, as a recogniser does not know how it was pretrained."""
    bias = transformer.position_bias
    lacking = None
    if bias == "alibi":
        lacking = "--position-bias alibi"
    elif transformer.conv_pos_stack and bias == "gated":
        lacking = "both --conv-pos-stack and --position-bias gated"
    elif transformer.conv_pos_stack and transformer.layer_norm_first:
        lacking = "both --conv-pos-stack and --layer-norm-first 1"
    elif transformer.conv_pos_stack and convolutions.extractor_mode == "default":
        lacking = "both --conv-pos-stack and --extractor-mode default"
    if lacking:
        raise UserError(f"transformers has no model with {lacking}. Use --format onnx.")
    if transformer.conv_pos_stack:
        return hf_names.FAMILIES["data2vec-audio"]
    if bias == "gated":
        return hf_names.FAMILIES["wavlm"]
    return hf_names.FAMILIES["hubert" if objective in ("hubert", "wavlm") else "wav2vec2"]


def _config(model: ModelSettings, family: hf_names.Family, vocabulary: Vocabulary | None) -> dict[str, Any]:
    """config.json: our stored form, under their names."""
    settings = model.to_values()
    settings["latent_dim"] = settings.get("latent_dim") or settings.get("final_dim")
    config = {
        theirs: settings[ours] for theirs, ours in family.settings.items() if settings.get(ours) is not None
    }
    config["conv_dim"], config["conv_kernel"], config["conv_stride"] = zip(
        *settings["conv_feature_layers"], strict=True
    )
    their_modes = {ours: theirs for theirs, ours in hf_names.WORDS["extractor_mode"].items()}
    config["feat_extract_norm"] = their_modes[settings["extractor_mode"]]
    config["adapter_attn_dim"] = settings["adapter_dim"] or None
    if vocabulary:
        config |= {"vocab_size": len(vocabulary.tokens), "pad_token_id": BLANK}
    return config | {"layerdrop": 0.0, "bos_token_id": None, "eos_token_id": None}


def _weights(ours: Weights, width: int, prefix: str | None) -> Weights:
    """Without a `prefix` for the backbone, the heads are left out."""
    if "backbone.projection.weight" not in ours:  # transformers projects even between equal widths.
        ours |= {
            "backbone.projection.weight": torch.eye(width),
            "backbone.projection.bias": torch.zeros(width),
        }
    if "quantiser.codebook" in ours:
        ours["quantiser.codebook"] = ours["quantiser.codebook"].flatten(0, 1)[None]
    theirs = to_their_names(ours, hf_names.FAMILIES["wav2vec2"].names)
    if prefix:
        theirs = {f"{prefix}.{name}": w for name, w in theirs.items()} | to_their_names(ours, hf_names.HEADS)
    return {name: weight.clone() for name, weight in theirs.items()}  # safetensors refuses shared memory.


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
    their_model = (
        (library.AutoModelForCTC if vocabulary else library.AutoModel).from_pretrained(folder).eval()
    )
    extractor = library.AutoFeatureExtractor.from_pretrained(folder)
    if vocabulary:
        ids = [id for id, spelling in enumerate(vocabulary.spellings) if spelling]
        tokenizer = library.AutoTokenizer.from_pretrained(folder)
        if tokenizer.decode(ids).split() != vocabulary.decode(ids).split():
            raise UserError("transformers' tokenizer does not spell this model's tokens. Use --format onnx.")

    def run_one(audio: Tensor) -> Tensor:
        output = their_model(**extractor(audio.numpy(), sampling_rate=SAMPLE_RATE, return_tensors="pt"))
        return output.logits[0].log_softmax(-1) if vocabulary else output.last_hidden_state[0]

    return lambda rows: [run_one(row) for row in rows]


def _model_card(
    model: Exportable, name: str, convolutions: ConvFrontendConfig, transformer: TransformerConfig
) -> str:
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
    lines = [
        f"---\nlibrary_name: transformers\npipeline_tag: {task}\n---\n\n# {name}, exported by Earful\n",
        f"{transformer.encoder_layers} Transformer layers of width {transformer.encoder_embed_dim}, for "
        f"16 kHz mono audio. {history}\n",
        "```python",
        f'transformers.pipeline("{task}", model=FOLDER)(samples)'
        if model.ctc
        else "transformers.AutoModel.from_pretrained(FOLDER)",
        "```\n",
    ]
    if convolutions.extractor_mode == "default":
        lines.append("Padding changes this model's output in transformers, so run clips one at a time.")
    if common.do_normalize and common.normalize_eps != hf_names.NORMALISATION_EPS:
        lines.append(
            f"It was trained to normalise with an epsilon of {common.normalize_eps:g}, where transformers "
            f"has {hf_names.NORMALISATION_EPS:g}. Bring quiet audio up to the usual level first."
        )
    if model.vocabulary and model.vocabulary.bpe_model:
        lines.append("The tokenizer decodes BPE pieces, but does not split text into them.")
    return "\n".join(lines) + "\n"
