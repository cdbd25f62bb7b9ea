"""The one rule for splits: what a name means, alone and beside others, and what --split says about it.

Until `finalize_splits`, a split may also be empty, `SKIP`, or a name behind one of the three marks below.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

from earful.errors import UserError, some_of

SKIP = "skip"
AMBIGUOUS = "?"  # The name may or may not be that of a split, so the user is asked.
LEFT_OUT = "-"  # The corpus itself keeps this audio out of its splits.
UNNAMED = "~"  # It names no split, and lies beside the training split.
ANSWERS = ("train", "dev", "test", SKIP, "none")

_PLAIN = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["dev", "val", "valid", "validation", "development"], "dev"),
    **dict.fromkeys(["test", "testing", "eval"], "test"),
}
_WORDS = {
    **_PLAIN,
    **dict.fromkeys(["trn", "tr05", "训练集", "entrenamiento", "entraînement", "treino"], "train"),
    **dict.fromkeys(["devel", "validate", "validating", "dt05", "验证集", "开发集", "validación"], "dev"),
    **dict.fromkeys(["tst", "tests", "evaluation", "evaluate", "evl", "heldout", "holdout", "et05"], "test"),
    **dict.fromkeys(["测试集", "prueba", "teste"], "test"),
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


_PRECEDENCE = (SKIP, "test", "dev", AMBIGUOUS, LEFT_OUT, "train", UNNAMED, "")
_LEFTOVERS = ("validated", "other", "invalidated", "unassigned")  # Common Voice's, beside its splits.
_FOR_PRETRAINING = {"unlabeled", "unlabelled", "untranscribed", "unsupervised", "pretrain", "pretraining"}
_ABBREVIATION = re.compile(r"(?<![^\W_])(tr|cv|te|ts|tt)(?![^\W_])")  # Of a split, or of a language.


@lru_cache(maxsize=4096)
def split_named(name: str, expected: bool = False) -> str:
    """The split, as in `dev-clean` for `valid_clean`; or `AMBIGUOUS`; or nothing.

    A split is `expected` in a column of splits, in the name of a list or a shard, and beside other splits.
    Elsewhere `hearing_test` is ambiguous, and `Dev_Patel` is a person.
    """
    words = _words(name)
    places = [n for n, word in enumerate(words) if word in _WORDS and not (n and words[n - 1] in _NEGATIONS)]
    if not places:
        # As in myTestData. Names such as DeVal have capitals too.
        inner = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+", name) if len(word) > 3]
        return AMBIGUOUS if any(is_held_out(_WORDS.get(word, "")) for word in inner) else ""
    kinds = [_WORDS[words[n]] for n in places]
    if "train" in kinds and set(kinds) != {"train"}:
        return AMBIGUOUS
    word = words.pop(places[0])
    split = "-".join([kinds[0], *words])
    if not has_plain_word(name):  # As in trainset, or Test Data.
        split = "train" if kinds[0] == "train" else re.sub("-(set|data)$", "", split)
    if is_certain(name) or (expected and " " not in name):
        return split
    if kinds[0] == "train":
        return "" if " " in name else split
    is_person = word in _FIRST_NAMES and re.fullmatch(r"[A-Z][a-z]+([ _.-]+[A-Z][a-z]*)+", name)
    return "" if is_person else AMBIGUOUS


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


def kind_of(split: str) -> str:
    return next(kind for kind in _PRECEDENCE if split.startswith(kind))


def is_train(split: str) -> bool:
    return split.startswith("train")


def is_held_out(split: str) -> bool:
    return split.startswith(("dev", "test"))


def is_split(split: str) -> bool:
    return split.startswith(("train", "dev", "test"))


def has_train_and_held_out(splits: Iterable[str]) -> bool:
    """Whether there is both training and held-out data."""
    kinds = set(map(kind_of, splits))
    return "train" in kinds and not kinds.isdisjoint(("dev", "test"))


def are_abbreviated_splits(names: Collection[str]) -> bool:
    """As tr and te, or libri_tr and libri_te. They may be Turkish and Telugu too."""
    matches = [_ABBREVIATION.search(name.lower()) for name in names]
    found = {match[0] for match in matches if match}
    return all(matches) and "tr" in found and len(found) > 1


def is_for_pretraining(name: str) -> bool:
    return not _FOR_PRETRAINING.isdisjoint(re.split(r"[\W_]", name.lower()))


def strictest(*splits: str) -> str:
    """Any signal that holds out or is ambiguous wins over train. Of equal signals, the first names it."""
    return min(splits, key=lambda split: _PRECEDENCE.index(kind_of(split)))


def with_folder(split: str, of_folder: str) -> str:
    """The folder of a listed file can keep it from training. It does not move it between dev and test."""
    return split if is_held_out(split) and of_folder != SKIP else strictest(split, of_folder)


def parse_answers(entries: Iterable[str]) -> dict[str, str]:
    answers: dict[str, str] = {}
    for entry in entries:
        name, _, answer = map(str.strip, entry.rpartition("="))
        name = name.casefold().removeprefix("./").rstrip("/")
        answer = answer.lower()
        if not name or answer not in ANSWERS:
            raise UserError(f"--split takes NAME={'|'.join(ANSWERS)}, as in extra=train, not {entry}.")
        if answers.setdefault(name, answer) != answer:
            raise UserError(f"--split has two answers for {name}. Keep one.")
    return answers


class SplitRule:
    """The splits of names, with the user's answers to overrule them."""

    def __init__(self, entries: Iterable[str] = ()) -> None:
        """`entries` are the values of --split."""
        self._answers = parse_answers(entries)
        self._unused = set(self._answers)
        self.unlisted_corpora: set[str] = set()  # Those whose shards may yet have a use for an answer.

    def of(self, name: str, path: Path | None = None, expected: bool = False) -> str:
        return self.answered(split_or_ambiguous(name, expected), name, path)

    def of_cell(self, value: str) -> str:
        """For a column of splits, in which an unknown value is ambiguous."""
        mark = LEFT_OUT if value.lower() in _LEFTOVERS else AMBIGUOUS
        unknown = "train" if is_for_pretraining(value) else mark + value
        return self.answered(split_or_ambiguous(value, expected=True) or unknown, value)

    def among(self, names: Collection[str], folder: Path, of_files: bool = False) -> dict[str, str]:
        """The splits of names that lie side by side, before the user's answers.

        The names `of_files` are those of lists and shards, which are never people's.
        """
        considered = [name for name in names if self.answer(name, folder / name) != "none"]
        guesses = [split_named(name, expected=True) for name in considered]
        expected = of_files or has_train_and_held_out(guesses) or any(map(is_certain, considered))
        splits = {name: split_or_ambiguous(name, expected) for name in names}
        if are_abbreviated_splits(names):
            return {name: AMBIGUOUS + name for name in names}
        training = [name for name in considered if splits[name].startswith("train")]
        has_train = any(of_files or is_certain(name) for name in training) or has_train_and_held_out(guesses)
        for name in names:
            words = set(name.lower().replace("-", "_").split("_"))
            if splits[name]:
                continue
            base = re.sub("(test|eval|dev|valid)$", "", name)
            if base != name and base in names:  # As calls and callstest.
                splits[name] = AMBIGUOUS + name
            elif of_files and words.intersection(_LEFTOVERS if has_train else ["invalidated"]):
                splits[name] = LEFT_OUT + name
            elif has_train and not is_for_pretraining(name):
                splits[name] = UNNAMED + name
        return splits

    def answer(self, name: str, path: Path | None = None) -> str | None:
        return self._answers.get(self._key(name, path))

    def answered(self, split: str, name: str, path: Path | None = None) -> str:
        """The split that the user gives this name, or else `split`."""
        key = self._key(name, path)
        if not key:
            return split
        answer = self._answers[key].replace("none", "")
        if answer == kind_of(split):
            return split
        self._unused.discard(key)
        return answer

    def refuse_unused_answers(self) -> None:
        if self._unused and not self.unlisted_corpora:
            entries = [f"{name}={self._answers[name]}" for name in sorted(self._unused)]
            raise UserError(
                f"--split {some_of(entries)} has no effect here: it needs a folder, list, shard or split of "
                "that name that is read otherwise. Check the name, or leave it out."
            )

    def _key(self, name: str, path: Path | None) -> str:
        """An answer is for a name, a pattern, or the end of a path. The longest wins."""
        name = name.casefold()
        whole = str(path or "").casefold()
        keys = [
            key
            for key in self._answers
            if key in (name, whole)
            or whole.endswith(f"/{key}")
            or fnmatchcase(name, key)
            or fnmatchcase(whole.rpartition("/")[2], key)
        ]
        return max(keys, key=len, default="")


def split_or_ambiguous(name: str, expected: bool) -> str:
    """The split of a name, with the name itself behind the mark if it is ambiguous."""
    split = split_named(name, expected)
    return split + name if split == AMBIGUOUS else split
