"""What a text rule does to a corpus, for its user to check."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from earful.text.rule import DEFAULT, TAG, TextRule

logger = logging.getLogger(__name__)

_MOST_SHOWN = 120
# A transliteration such as Buckwalter's has symbols in its words, and capitals after their first letter.
_LIKE_A_TRANSLITERATION = re.compile(r"[$*<>{}|&~^`@#%=+][^\W\d_]|[^\W\d_][$*<>{}|&~^`]|[a-z][A-Z]")
_NOTABLE_SHARE = 0.02


def survey(texts: Iterable[str], rule: TextRule) -> None:
    before = Counter[str]()  # Characters
    after = Counter[str]()
    tags = Counter[str]()
    odd = []  # Words that may be a transliteration.
    words = 0
    for text in texts:
        after.update(rule(text))
        text = unicodedata.normalize("NFC", text)
        if rule.name == DEFAULT:
            tags.update(tag for tag in TAG.findall(text) if rule.without_tags(tag) != tag)
            text = rule.without_tags(text)
            words += len(text.split())
            if _LIKE_A_TRANSLITERATION.search(text):
                odd += [word for word in text.split() if _loses_letters(word, rule)]
        before.update(text)
    del after[" "]
    # A variant of a sign is not removed if the sign itself takes its place.
    signs = Counter[str]()
    for sign, count in before.items():
        if unicodedata.category(sign)[0] not in "LMN" and not sign.isspace():
            signs[rule.letters(sign).strip() or sign] += count
    removed = signs - after
    logger.info(
        f"Alphabet under the {rule.name} text rule, {len(after):,} characters: {_list(sorted(after))}"
    )
    for kind, counts in (("signs", removed), ("tags", tags)):
        listed = _list([f"{_visible(item)} {count:,}" for item, count in counts.most_common()], ", ", 20)
        details = f": {listed}" if counts else ""
        logger.info(f"Removed {counts.total():,} {kind}{details}.")
    if len(odd) > _NOTABLE_SHARE * words:
        logger.warning(
            f"{len(odd):,} words have capitals or symbols that may be letters, and the default text rule "
            f"drops them: {odd[0]} becomes {rule(odd[0]) or 'nothing'}. If they are letters, fine-tune with "
            "--text-rule as-written, or name them with --keep-signs."
        )


def _loses_letters(word: str, rule: TextRule) -> bool:
    return any(set(pair).isdisjoint(rule.keep) for pair in _LIKE_A_TRANSLITERATION.findall(word))


def _list(items: list[str], separator: str = " ", limit: int = _MOST_SHOWN) -> str:
    listed = separator.join(map(_visible, items[:limit]))
    return f"{listed} ..." if len(items) > limit else listed


def _visible(text: str) -> str:
    return "".join(c if c.isprintable() else f"U+{ord(c):04X}" for c in text)
