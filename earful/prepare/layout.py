"""What the folders of a corpus say: splits, languages and speakers."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from earful.prepare.languages import languages_among
from earful.prepare.split_names import DOUBTFUL, is_certain, is_plain_split, split_named
from earful.prepare.splits import STRAY, SplitRule, divides, is_held_out, is_split, kind_of, strongest

Folder = tuple[str, ...]  # The names on the way to it.

_DIALECT_REGION = re.compile("DR[1-8]", re.I)  # TIMIT's speakers lie below these.
_LEVELS_ABOVE = 2
_NAMELESS = re.compile(
    "metadata|manifest|cuts|recordings|supervisions|wavs?|audios?|clips|flac|sph|mp3", re.I
)


class Place(NamedTuple):
    split: str = ""
    language: str | None = None
    others: Folder = ()  # The names that are neither.


def folder_of(file: str, root: Path) -> Folder:
    """For a file inside `root`."""
    return tuple(file.removeprefix(str(root)).lstrip("/").split("/")[:-1])


def places_of(
    root: Path, folders: Collection[Folder], rule: SplitRule, of_shards: bool = False
) -> dict[Folder, Place]:
    """Of these folders and of all between them and `root`, whose own name does not count."""
    children: dict[Folder, set[str]] = defaultdict(set)
    for folder in folders:
        for depth, name in enumerate(folder):
            children[folder[:depth]].add(name)
    places = {Folder(): Place()}
    for parent in sorted(children, key=len):
        names, above, path = children[parent], places[parent], root.joinpath(*parent)
        splits = rule.among(names, path, of_files=of_shards)
        are_leaves = not any((*parent, name) in children for name in names)
        languages = {} if above.language else languages_among(names, are_leaves)
        divided, holds_out = divides(splits.values()), any(map(is_held_out, splits.values()))
        for name, split in splits.items():
            inner = (split_named(each, expected=True) for each in children.get((*parent, name), ()))
            if not is_plain_split(name) and kind_of(split) != STRAY and divides(inner):
                split = ""  # It is a whole corpus, as in test_data/{train,test}.
            elif (
                split.startswith("train") and parent and not (holds_out or of_shards or is_plain_split(name))
            ):
                split = ""  # It holds nothing out, and may be a speaker.
            elif is_split(above.split):
                split = _below_a_split(above.split, split, name, divided)
            split = rule.answered(split, name, path / name)
            is_other = not is_split(split) and name not in languages and not _DIALECT_REGION.fullmatch(name)
            places[*parent, name] = Place(
                strongest(above.split, split),
                languages.get(name, above.language),
                (*above.others, name) if is_other else above.others,
            )
    return places


def _below_a_split(outer: str, inner: str, name: str, divided: bool) -> str:
    if is_held_out(inner) and not is_held_out(outer):
        return inner if divided else DOUBTFUL + name  # A part that is held out, or a speaker.
    if kind_of(inner) == STRAY or (kind_of(inner) == kind_of(outer) and not is_plain_split(name)):
        return ""
    return inner


def speakers_of(places: dict[Folder, Place], folders: Collection[Folder]) -> dict[Folder, str | None]:
    """They are the first level at which the folders that hold audio differ."""
    below = {folder: places[folder].others for folder in folders}
    depth = len(os.path.commonprefix(list(below.values())))  # noqa: RUF071  These are lists of names.
    return {folder: next(iter(names[depth:]), None) for folder, names in below.items()}


def splits_of_listed(files: Iterable[str], home: Path | None, rule: SplitRule) -> dict[str, str]:
    """What their folders say against training on a list's files.

    The folders count from `home` or, for files outside it, from where their paths part.
    """
    folders = {file: file.rpartition("/")[0] + "/" for file in files if not file.endswith("|")}
    distinct = set(folders.values())
    inside = {folder for folder in distinct if home and folder.startswith(f"{home}/")}
    outside = distinct - inside
    splits: dict[str, str] = {}
    for root, group in (
        (home or Path(), inside),
        (Path(os.path.commonpath(list(outside) or ["/"])), outside),
    ):
        names = {folder: folder_of(folder, root) for folder in group}
        places = places_of(root, set(names.values()), rule)
        splits |= {folder: places[each].split for folder, each in names.items()}
    return {file: splits[folder] for file, folder in folders.items() if kind_of(splits[folder]) != "train"}


def split_above(source: Path, rule: SplitRule) -> str:
    """As in data/test/wavs. A folder above a source counts only if a training folder lies beside it.

    One that is far above, as ~/dev may be, must also share with that the next folder on the way. A source
    without a name of its own, such as metadata.csv, goes by its folder in any case.
    """
    for level, (folder, inner) in enumerate(zip(source.parents, (source, *source.parents), strict=False)):
        if is_certain(folder.name) and is_held_out(split := split_named(folder.name)):
            for beside in folder.parent.glob("*[tT][rR][aA][iI][nN]*/"):
                is_train = is_certain(beside.name) and split_named(beside.name).startswith("train")
                if is_train and (level < _LEVELS_ABOVE or (beside / inner.name).exists()):
                    return rule.answered(split, folder.name, folder)
    folder = source.parent
    if is_certain(folder.name) and is_held_out(split := split_named(folder.name)):
        if source.is_file() and _NAMELESS.fullmatch(source.name.partition(".")[0]):
            return rule.answered(split, folder.name, folder)
        if _NAMELESS.fullmatch(source.name):
            return rule.answered(DOUBTFUL + folder.name, folder.name, folder)
    return ""
