"""Text that is written without spaces between its words."""

import re

# Thai and Lao, Tibetan, Burmese, Khmer, kana, and Han.
UNSPACED_LETTER = re.compile(
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af]"
)
_LONGEST_MEAN_WORD, _LONGEST_IN_THOSE_SCRIPTS = 20, 3  # Characters


def is_unspaced(text: str) -> bool:
    """Whether what lies between its spaces is phrases, rather than words."""
    words = text.split()
    letters = sum(map(len, words))
    in_those_scripts = 2 * len(UNSPACED_LETTER.findall(text)) > letters
    return letters > len(words) * (_LONGEST_IN_THOSE_SCRIPTS if in_those_scripts else _LONGEST_MEAN_WORD)
