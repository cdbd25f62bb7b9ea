"""MMS keeps each language's adapters and CTC head in a file of their own, and its tokens in vocab.json."""

from typing import Any

from earful.errors import UserError, some_of, suggestion
from earful.interop.foreign import Weights
from earful.settings import Values, refuse_idle


def vocabularies(table: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """By language. It is empty if vocab.json, `table`, has just one vocabulary, without a name."""
    return {name: tokens for name, tokens in table.items() if isinstance(tokens, dict)}


def adapter_files(language: str) -> list[str]:
    """In order of preference."""
    return [f"adapter.{language}.{suffix}" for suffix in ("safetensors", "bin")]


def check_language(
    source: str, settings: Values, table: dict[str, Any], language: str | None, backbone_only: bool
) -> None:
    """The main weights hold one language's head, and no file says whose. So only a choice is safe."""
    languages = list(vocabularies(table)) if settings.get("adapter_dim") else []
    if language and not languages:
        refuse_idle("language", "a model with adapters and a vocabulary for each language, such as MMS")
    if language and language not in languages:
        raise UserError(
            f"it has no language {language}.{suggestion(language, languages)} Its vocab.json lists them: "
            f"{some_of(languages)}."
        )
    if not language and len(languages) > 1 and not backbone_only:
        raise UserError(
            f"it has adapters for the languages {some_of(languages)}. Choose one with "
            f"`earful import {source} OUT.pt --language CODE`, and name OUT.pt in its place."
        )


def without_language(weights: Weights) -> Weights:
    """So that whatever a language's file lacks is missed, and not taken from another language."""
    return {
        name: weight
        for name, weight in weights.items()
        if ".adapter_layer." not in name and not name.startswith("lm_head.")
    }
