"""transformers' speech encoders, from a folder or the hub. The library itself is not needed."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from earful.batch import SAMPLE_RATE
from earful.config.components import RECOGNITION
from earful.errors import UserError, optional_package, some_of
from earful.interop import hf_names
from earful.interop.foreign import ForeignModel, Weights, require
from earful.interop.hf_languages import adapter_files, check_language, vocabularies, without_language
from earful.interop.licence import MODEL_CARD, read_licence
from earful.interop.pickles import read_pickle
from earful.io.json_lines import parse_json
from earful.models.conv_frontend import standard_layout
from earful.settings import Values
from earful.text.vocabulary import Vocabulary

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # In order of preference.


def download(name: str, backbone_only: bool = False, language: str | None = None) -> Path:
    """Return the model's folder in the hub's cache. An unsupported model costs only its settings."""
    hub = optional_package("huggingface_hub", "hf", f"Fetching {name} from the hub")

    def fetch(file: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(name, file))
        except hub.errors.LocalEntryNotFoundError as error:  # It stands for any failure, a 502 too.
            if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
                return None  # A mirror may say no more than that.
            if hub.constants.HF_HUB_OFFLINE or hub.try_to_load_from_cache(name, file) is not None:
                return None  # The cache is all that there is, or it remembers that the hub has none.
            raise
        except hub.errors.EntryNotFoundError:
            return None

    try:
        config = fetch("config.json")
        if config is None:
            raise FileNotFoundError("no config.json")
        _, _, settings = _read_config(config.parent)
        for part in ("preprocessor_config", "processor_config", "vocab", "tokenizer_config", "added_tokens"):
            fetch(f"{part}.json")
        with suppress(hub.errors.LocalEntryNotFoundError):  # A cache that transformers filled has none.
            fetch(MODEL_CARD)
        check_language(name, settings, _read_json(config.parent / "vocab.json"), language, backbone_only)
        if language and not any(map(fetch, adapter_files(language))):
            raise UserError(f"it has no {adapter_files(language)[0]}.")
        for file in _WEIGHT_FILES:
            if fetch(file) or (fetch(f"{file}.index.json") and all(map(fetch, _shards(config.parent, file)))):
                break
    except UserError:
        raise
    except Exception as error:  # The hub's errors have no common class.
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            f"it is no file or folder, and the hub did not give it ({cause}). Check the name, "
            "and try again. To use only what is in the hub's cache, set HF_HUB_OFFLINE=1."
        ) from error
    return config.parent


def read_transformers(folder: Path, backbone_only: bool, language: str | None = None) -> ForeignModel:
    config, family, settings = _read_config(folder)
    check_language(str(folder), settings, _read_json(folder / "vocab.json"), language, backbone_only)
    notes: list[str] = []
    weights = _read_weights(folder)
    if language:
        weights = without_language(weights) | _read_adapter(folder, language)
    weights = {name.removeprefix(f"{family.prefix}."): weight for name, weight in weights.items()}
    processor = _read_json(folder / "processor_config.json")
    audio = processor.get("feature_extractor") or _read_json(folder / "preprocessor_config.json")
    require(audio, {"sampling_rate": SAMPLE_RATE})
    if settings.get("frontend") == "kaldi":
        require(audio, {"stride": 2})
        if audio.get("feature_extractor_type") != "UnpaddedExtractor":  # An export's, once it is saved again.
            require(audio, {"feature_extractor_type": "SeamlessM4TFeatureExtractor"})
        settings["num_mel_bins"] = audio.get("num_mel_bins", 80)
    else:
        settings |= _read_convolutions(config, audio, notes)
    if settings.get("encoder") == "conformer":
        if any(".pos_conv_embed." in name for name in weights):
            notes.append("Its position convolution, which transformers never applies, is left out.")
        weights = {name: w for name, w in weights.items() if not hf_names.UNUSED_IN_CONFORMER.fullmatch(name)}
    vocabulary = None
    if "lm_head.weight" in weights and not backbone_only:
        settings["objective"] = RECOGNITION
        vocabulary, order = _read_vocabulary(folder, len(weights["lm_head.weight"]), config, language, notes)
        weights |= {name: weight[order] for name, weight in weights.items() if name.startswith("lm_head.")}
    names = [*family.names, *hf_names.HEADS]
    return ForeignModel(settings, weights, names, vocabulary, notes, family.objective, read_licence(folder))


def _read_settings(config: dict[str, Any], family: hf_names.Family) -> Values:
    settings: Values = {
        "objective": family.objective,
        "num_classes": 2,  # transformers has no HuBERT head.
        "always_project": True,
        **family.implied,
    }
    for theirs, ours in family.settings.items():
        words = hf_names.WORDS.get(ours)
        if words and theirs in config:
            if config[theirs] not in words:
                raise UserError(
                    f"it has {theirs} = {config[theirs]}, and Earful supports only {', '.join(words)}."
                )
            settings[ours] = words[config[theirs]]
        elif config.get(theirs) is not None:
            settings[ours] = config[theirs]
    if not settings.get("layer_norm_first"):
        settings.pop("adapter_dim", None)  # transformers gives adapters only to pre-norm layers.
    if config.get("add_adapter"):
        require(config, hf_names.SUPPORTED_OUTPUT_ADAPTER)
        settings["output_adapter_dim"] = config.get("output_hidden_size") or settings["encoder_embed_dim"]
    return settings


def _read_convolutions(config: dict[str, Any], audio: dict[str, Any], notes: list[str]) -> Values:
    if not audio:
        notes.append("It has no preprocessor_config.json, so it is taken to read audio without normalising.")
    columns = zip(hf_names.CONV_KEYS, zip(*standard_layout(512), strict=True), strict=True)
    return {
        "conv_feature_layers": tuple(zip(*(config.get(key, usual) for key, usual in columns), strict=True)),
        "do_normalize": bool(audio) and audio.get("do_normalize", True),
        "normalize_eps": hf_names.NORMALISATION_EPS,
    }


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(parse_json(path.read_text(encoding="utf-8-sig"))) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"its {path.name} is damaged ({error}).") from error


def _read_config(folder: Path) -> tuple[dict[str, Any], hf_names.Family, Values]:
    """config.json, its family, and what it says under our names."""
    config = _read_json(folder / "config.json")
    kind = str(config.get("model_type"))
    family = hf_names.FAMILIES.get(kind.removesuffix(hf_names.CONV_ADAPTER))
    if family is None:
        raise UserError(f"it is a {kind} model, and Earful supports only {', '.join(hf_names.FAMILIES)}.")
    if kind.endswith(hf_names.CONV_ADAPTER):
        family = hf_names.with_conv_adapter(family)
    require(config, family.supported)
    return config, family, _read_settings(config, family)


def _shards(folder: Path, file: str) -> list[str]:
    return sorted(set(_read_json(folder / f"{file}.index.json").get("weight_map", {}).values()))


def _read_weights(folder: Path) -> Weights:
    for file in _WEIGHT_FILES:
        parts = [file] if (folder / file).is_file() else _shards(folder, file)
        if parts:
            return {name: w for part in parts for name, w in _read_weight_file(folder / part).items()}
    raise UserError(f"it has neither {' nor '.join(_WEIGHT_FILES)}.")


def _read_adapter(folder: Path, language: str) -> Weights:
    for file in adapter_files(language):
        if (folder / file).is_file():
            return _read_weight_file(folder / file)
    raise UserError(f"it has no {adapter_files(language)[0]}.")


def _read_weight_file(path: Path) -> Weights:
    if path.suffix != ".safetensors":
        return read_pickle(path)
    safetensors = optional_package("safetensors", "hf", f"Reading {path.name}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise UserError(f"its {path.name} is damaged ({error}).") from error


def _of_its_language(table: dict[str, Any], language: str | None, size: int) -> dict[str, Any]:
    """vocab.json may hold a vocabulary for each of several languages."""
    languages = vocabularies(table)
    if not languages:
        return table
    if language in languages:
        return languages[language]
    fitting = [tokens for tokens in languages.values() if len(tokens) == size or len(languages) == 1]
    if not fitting or any(tokens != fitting[0] for tokens in fitting):
        raise UserError(
            f"its vocab.json has the languages {some_of(list(languages))}. Name one as target_lang in "
            "tokenizer_config.json."
        )
    return fitting[0]


def _read_vocabulary(
    folder: Path, size: int, config: dict[str, Any], language: str | None, notes: list[str]
) -> tuple[Vocabulary, list[int]]:
    tokenizer = _read_json(folder / "tokenizer_config.json")
    require(
        {name: value for name, value in tokenizer.items() if value},
        {"tokenizer_class": "Wav2Vec2CTCTokenizer"},
    )
    tokens = {int(id): added["content"] for id, added in tokenizer.get("added_tokens_decoder", {}).items()}
    own = _of_its_language(_read_json(folder / "vocab.json"), language or tokenizer.get("target_lang"), size)
    if language and len(own) > size:
        raise UserError(f"its vocab.json has {len(own)} tokens for {language}, and that head only {size}.")
    for table in (_read_json(folder / "added_tokens.json"), own):
        tokens |= {id: token for token, id in table.items() if isinstance(id, int)}
    unnamed = [id for id in range(size) if id not in tokens]
    if 2 * len(unnamed) > size:
        raise UserError(
            f"its vocab.json does not name output {unnamed[0]} of its {size}. Put its tokenizer's files "
            "beside it, or use `earful import --backbone-only 1`."
        )
    if unnamed:
        notes.append(f"Its vocab.json does not name the outputs {some_of(unnamed)}, so they write nothing.")
        tokens |= {id: f"<unnamed-{id}>" for id in unnamed}

    def special(role: str, usual: str) -> str:
        token = tokenizer.get(role) or usual
        return token["content"] if isinstance(token, dict) else token

    blank = config.get("pad_token_id") or 0
    if language:  # config.json describes the head in the main weights.
        blank = own.get(special("pad_token", "<pad>"), blank)
    return Vocabulary.of_foreign(
        [tokens[id] for id in range(size)],
        blank=tokens[blank],
        boundary=special("word_delimiter_token", "|"),
        silent=[special(f"{role}_token", "<unk>") for role in ("unk", "bos", "eos", "pad")],
    )
