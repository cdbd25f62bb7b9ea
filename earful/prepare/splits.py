"""From names to splits: the user's answers, the names beside a name, and signals that disagree.

Until a corpus is settled, a split may also be empty, `SKIP`, or a name behind one of three marks.
"""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from earful.errors import UserError, some_of
from earful.prepare.split_names import DOUBTFUL, is_certain, split_named

SKIP = "skip"
LEFT_OUT = "-"  # The corpus itself keeps this audio out of its splits.
STRAY = "~"  # It names no split, and lies beside the training split.
ANSWERS = ("train", "dev", "test", SKIP, "none")

_PRECEDENCE = (SKIP, "test", "dev", DOUBTFUL, LEFT_OUT, "train", STRAY, "")
_LEFTOVERS = ("validated", "other", "invalidated", "unassigned")  # Common Voice's, beside its splits.
_FOR_PRETRAINING = {"unlabeled", "unlabelled", "untranscribed", "unsupervised", "pretrain", "pretraining"}
_TWO_LETTERS = {"tr", "cv", "tt"}  # The splits of WSJ0-2mix, and also three languages.


def kind_of(split: str) -> str:
    return next(kind for kind in _PRECEDENCE if split.startswith(kind))


def is_held_out(split: str) -> bool:
    return split.startswith(("dev", "test"))


def is_split(split: str) -> bool:
    return split.startswith(("train", "dev", "test"))


def divides(splits: Iterable[str]) -> bool:
    """Whether there is both training and held-out data."""
    kinds = set(map(kind_of, splits))
    return "train" in kinds and not kinds.isdisjoint(("dev", "test"))


def is_for_pretraining(name: str) -> bool:
    return not _FOR_PRETRAINING.isdisjoint(re.split(r"[\W_]", name.lower()))


def strongest(*splits: str) -> str:
    """Nothing is trained on that any signal holds out or doubts. Of equal signals, the first names it."""
    return min(splits, key=lambda split: _PRECEDENCE.index(kind_of(split)))


def with_folder(split: str, of_folder: str) -> str:
    """The folder of a listed file can keep it from training. It does not move it between dev and test."""
    return split if is_held_out(split) and of_folder != SKIP else strongest(split, of_folder)


def parse_answers(entries: Iterable[str]) -> dict[str, str]:
    answers: dict[str, str] = {}
    for entry in entries:
        name, _, answer = map(str.strip, entry.rpartition("="))
        name, answer = name.casefold().removeprefix("./").rstrip("/"), answer.lower()
        if not name or answer not in ANSWERS:
            raise UserError(f"--split takes NAME={'|'.join(ANSWERS)}, as in extra=train, not {entry}.")
        if answers.setdefault(name, answer) != answer:
            raise UserError(f"--split has two answers for {name}. Keep one.")
    return answers


class SplitRule:
    def __init__(self, entries: Iterable[str] = ()) -> None:
        """`entries` are the values of --split."""
        self._answers = parse_answers(entries)
        self._idle = set(self._answers)
        self.unlisted_corpora: set[str] = set()  # Those whose shards may yet have a use for an answer.

    def of(self, name: str, path: Path | None = None, expected: bool = False) -> str:
        return self.answered(marked(name, expected), name, path)

    def of_cell(self, value: str) -> str:
        """For a column of splits, in which an unknown value is in doubt."""
        mark = LEFT_OUT if value.lower() in _LEFTOVERS else DOUBTFUL
        unknown = "train" if is_for_pretraining(value) else mark + value
        return self.answered(marked(value, expected=True) or unknown, value)

    def among(self, names: Collection[str], folder: Path, of_files: bool = False) -> dict[str, str]:
        """The splits of names that lie side by side, before the user's answers.

        The names `of_files` are those of lists and shards, which are never people's.
        """
        voting = [name for name in names if self.answer(name, folder / name) != "none"]
        guesses = [split_named(name, expected=True) for name in voting]
        expected = of_files or divides(guesses) or any(map(is_certain, voting))
        splits = {name: marked(name, expected) for name in names}
        if set(names) in (_TWO_LETTERS, _TWO_LETTERS - {"cv"}):
            return {name: DOUBTFUL + name for name in names}
        training = [name for name in voting if splits[name].startswith("train")]
        has_train = any(of_files or is_certain(name) for name in training) or divides(guesses)
        for name in names:
            words = set(name.lower().replace("-", "_").split("_"))
            if splits[name]:
                continue
            if of_files and words.intersection(_LEFTOVERS if has_train else ["invalidated"]):
                splits[name] = LEFT_OUT + name
            elif has_train and not is_for_pretraining(name):
                splits[name] = STRAY + name
        return splits

    def answer(self, name: str, path: Path | None = None) -> str | None:
        return self._answers.get(self._key(name, path))

    def answered(self, split: str, name: str, path: Path | None = None) -> str:
        """The split that the user gives this name, or else `split`."""
        if not (key := self._key(name, path)):
            return split
        answer = self._answers[key].replace("none", "")
        if answer == kind_of(split):
            return split
        self._idle.discard(key)
        return answer

    def refuse_idle(self) -> None:
        if self._idle and not self.unlisted_corpora:
            entries = [f"{name}={self._answers[name]}" for name in sorted(self._idle)]
            raise UserError(
                f"--split {some_of(entries)} has no effect here: it needs a folder, list, shard or split of "
                "that name that is read otherwise. Check the name, or leave it out."
            )

    def _key(self, name: str, path: Path | None) -> str:
        """An answer is for a name, a pattern, or the end of a path. The longest wins."""
        name, whole = name.casefold(), str(path or "").casefold()
        keys = [
            key
            for key in self._answers
            if key in (name, whole)
            or whole.endswith(f"/{key}")
            or fnmatchcase(name, key)
            or fnmatchcase(whole.rpartition("/")[2], key)
        ]
        return max(keys, key=len, default="")


def marked(name: str, expected: bool) -> str:
    """The split of a name, with the name itself behind the mark of doubt."""
    split = split_named(name, expected)
    return split + name if split == DOUBTFUL else split
