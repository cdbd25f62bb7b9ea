"""A model's licence, as the metadata of its model card names it."""

import logging
import re
from functools import cache
from pathlib import Path

from earful.experiment.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

MODEL_CARD = "README.md"
_METADATA = re.compile(r"\s*---\n(.*?)\n---", re.DOTALL)
_LICENCE = re.compile(
    r"""^license:\s*(?:[-[]\s*)?["']?([\w.-]+)(?![\w.:-])""", re.MULTILINE
)  # Or a list's first.
_ALLOWS_COMMERCIAL_USE = re.compile(r"(apache|mit|bsd|isc|cc0|cc-by(-sa)?-\d|mpl|[al]?gpl|unlicense)\b")


def read_licence(folder: Path) -> str | None:
    card = folder / MODEL_CARD
    text = card.read_text(encoding="utf-8-sig", errors="replace") if card.is_file() else ""
    metadata = _METADATA.match(text)
    found = _LICENCE.search(metadata[1]) if metadata else None
    return found[1].lower() if found else None


def licence_of(checkpoint: Checkpoint) -> str | None:
    """That of the imported model which it is, or was trained from. Of two, one that restricts its use."""
    origins = checkpoint.get("imported"), checkpoint["data"].get("source"), checkpoint["data"].get("teacher")
    licences = [licence for origin in origins if origin and (licence := origin.get("licence"))]
    return min(licences, key=lambda licence: bool(_ALLOWS_COMMERCIAL_USE.match(licence)), default=None)


@cache  # So that a command says it once.
def announce_licence(source: Path, licence: str | None) -> None:
    if licence and not _ALLOWS_COMMERCIAL_USE.match(licence):
        effect = "forbids" if "nc" in licence.split("-") else "may restrict"
        logger.warning("%s comes under the licence '%s', which %s commercial use.", source, licence, effect)
