"""What split a name means. Folders, arguments, lists, columns and shards all go by this one rule."""

import re
import unicodedata
from functools import lru_cache

DOUBTFUL = "?"

_PLAIN = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["dev", "val", "valid", "validation", "development"], "dev"),
    **dict.fromkeys(["test", "testing", "eval"], "test"),
}
_WORDS = {
    **_PLAIN,
    **dict.fromkeys(["trn", "tr05"], "train"),
    **dict.fromkeys(["devel", "validate", "validating", "dt05"], "dev"),
    **dict.fromkeys(["tst", "tests", "evaluation", "evaluate", "evl", "heldout", "holdout", "et05"], "test"),
}
# Beside these, a split's word can hardly be a name or an ordinary word.
_QUALIFIERS = (
    "set|data|dataset|split|subset|part|partition|portion|fold|list|manifest|corpus|file|audio|wav|clip|"
    "recording|speech|speaker|sample|utterance|clean|other|noisy|real|simu|seen|unseen|hard|easy|all|full|"
    "core|small|medium|large|final|new|old|public|private|blind|hidden|common|he|si|sp|hires|cv|xs|xl|hour|hr"
)
_QUALIFIER = re.compile(rf"({_QUALIFIERS})s?|[a-z]|\d+")
_ANY_WORD = "|".join(sorted(_WORDS, key=len, reverse=True))
_COMPOUND = re.compile(rf"({_ANY_WORD})({_ANY_WORD})?({_ANY_WORD}|(?:{_QUALIFIERS})s?)")
_FIRST_NAMES = ("dev", "val")
_NEGATIONS = ("no", "not", "without", "minus", "except", "excluding")
# Spellings of several words, in WSJ among others.
_PHRASES = {
    r"(held|hold)[\W_]out": "heldout",
    r"train_cv(?=\d|$)": "train_dev",  # Kaldi's part for cross-validation.
    r"(?<![a-z])si_tr(?![a-z])": "train_si",
    r"(?<![a-z])si_dt(?![a-z])": "dev_si",
    r"(?<![a-z])si_et(?![a-z])": "test_si",
}


@lru_cache(maxsize=4096)
def split_named(name: str, expected: bool = False) -> str:
    """The split, as in `dev-clean` for `valid_clean`; or `DOUBTFUL`; or nothing.

    A split is `expected` in a column of splits, in the name of a list or a shard, and beside other splits.
    Elsewhere `hearing_test` is doubtful, and `Dev_Patel` is a person.
    """
    words = _words(name)
    places = [n for n, word in enumerate(words) if word in _WORDS and not (n and words[n - 1] in _NEGATIONS)]
    if not places:
        # As in myTestData. Names such as DeVal have capitals too.
        inner = re.findall(r"[A-Z]?[a-z]+", name)
        return (
            DOUBTFUL
            if any(len(word) > 3 and _WORDS.get(word.lower(), "train") != "train" for word in inner)
            else ""
        )
    kinds = [_WORDS[words[n]] for n in places]
    if "train" in kinds and set(kinds) != {"train"}:
        return DOUBTFUL
    word = words.pop(places[0])
    split = "-".join([kinds[0], *words])
    if not has_plain_word(name):  # As in trainset, or Test Data.
        split = "train" if kinds[0] == "train" else re.sub("-(set|data)$", "", split)
    if is_certain(name) or (expected and " " not in name):
        return split
    if kinds[0] == "train":
        return "" if " " in name else split
    is_person = word in _FIRST_NAMES and re.fullmatch(r"[A-Z][a-z]+([ _.-]+[A-Z][a-z]*)+", name)
    return "" if is_person else DOUBTFUL


def is_certain(name: str) -> bool:
    """Whether the name is that of a split wherever it stands. Dev and Val alone may be people."""
    words = _words(name)
    return (
        name not in ("Dev", "Val")
        and any(word in _WORDS for word in words)
        and all(word in _WORDS or _QUALIFIER.fullmatch(word) for word in words)
    )


def is_plain_split(name: str) -> bool:
    return name.lower() in _PLAIN


def has_plain_word(name: str) -> bool:
    return " " not in name and not _PLAIN.keys().isdisjoint(re.findall(r"[^\W\d_]+", name.lower()))


def _words(name: str) -> list[str]:
    text = unicodedata.normalize("NFKC", name).lower().removeprefix("split=")
    for phrase, word in _PHRASES.items():
        text = re.sub(phrase, word, text)
    words: list[str] = []
    for word in re.findall(r"(?<![^\W_])(?:tr|dt|et)05(?!\d)|\d+|[^\W\d_]+", text):
        compound = None if word in _WORDS else _COMPOUND.fullmatch(word)
        words += filter(None, compound.groups()) if compound else [word]
    return [word for word in words if word != "cuts"]
