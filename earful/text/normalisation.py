"""The one normalisation of transcripts, for training and scoring alike."""

import re
import unicodedata

_LOOSE_APOSTROPHE = re.compile(r"(?<![^ '])'+|'+(?![^ '])")


def normalise(text: str) -> str:
    """Upper case, in NFC. Letters, marks and digits of any script stay, and apostrophes in a word."""
    text = unicodedata.normalize("NFC", unicodedata.normalize("NFD", text).upper()).replace(
        "\N{RIGHT SINGLE QUOTATION MARK}", "'"
    )
    return " ".join(_LOOSE_APOSTROPHE.sub("", "".join(map(_spoken_part, text))).split())


def _spoken_part(character: str) -> str:
    category = unicodedata.category(character)
    if category[0] in "LMN" or character == "'":
        return character
    return "" if category == "Cf" else " "  # Soft hyphens and joiners do not end a word.
