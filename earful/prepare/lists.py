"""A list with a row per utterance, whatever its file format."""

import logging
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from earful.errors import UserError, some_of
from earful.prepare.columns import NAMES, TIMES, assign_roles, unit_of
from earful.prepare.corpus import (
    Corpus,
    Utterance,
    ids_of_files,
    name_and_split,
    split_named,
    tidy,
    transcript,
)
from earful.prepare.fairseq import fairseq_rows
from earful.prepare.locator import Locator
from earful.prepare.speechbrain import counts_samples, speechbrain_rows, without_root
from earful.prepare.tables import Row, read_rows
from earful.prepare.times import TimeParser
from earful.text.files import TextReader

logger = logging.getLogger(__name__)

_OTHER_BOUNDS = re.compile(
    r"onset.*|from|to|(start|end|begin|stop|offset)\W*_?(sample|frame|idx|index)s?\W?", re.I
)


@contextmanager
def at_line(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}, line {number}: {error}") from None


def read_list(path: Path, reader: TextReader, audio_root: Path | None) -> Corpus:
    if fairseq := fairseq_rows(path, reader, audio_root):
        return _to_corpus(path, fairseq, None)
    return _to_corpus(path, speechbrain_rows(path, reader) or read_rows(path, reader.lines(path)), audio_root)


def _to_corpus(path: Path, rows: Iterable[Row], audio_root: Path | None) -> Corpus:
    name, split = name_and_split(path)
    is_json = ".json" in path.name.lower()
    corpus, entries, ignored = Corpus(name, has_lists=True), [], set[str]()
    for number, row in rows:
        with at_line(path, number):
            # A column named words may also count them, or list them with their times.
            roles = assign_roles(tuple(name for name in row if name != "words" or _is_prose(row[name])))
            if "path" not in roles:
                raise UserError(f"nothing names an audio file. Use a key such as {NAMES['path'].split()[0]}.")
            ignored |= row.keys() - roles.values()
            values = {role: _as_text(row[name], name) for role, name in roles.items()}
            values["path"] = without_root(values["path"])
            if row.get(roles.get("text", "")) is None or not (values["text"] or is_json):
                values.pop("text", None)  # An empty cell cannot say that nothing is said.
        if values.get("path"):
            entries.append((number, values, roles))
        else:
            corpus.rejected[f"{path}, line {number}"] = "it names no audio file"
    _announce_unread(path, sorted(filter(None, ignored)), any("text" in roles for *_, roles in entries))

    locator = Locator(path, [values["path"] for _, values, _ in entries], audio_root)
    files = {entry: locator.locate(entry) for entry in {values["path"] for _, values, _ in entries}}
    recordings = ids_of_files(set(files.values()), path.parent)
    parse = TimeParser(values[role] for _, values, _ in entries for role in TIMES if role in values)
    segmented = any(values.get("start") or values.get("end") for _, values, _ in entries)
    if in_samples := counts_samples([entry[1:] for entry in entries]):
        logger.info("As in SpeechBrain, start and stop in %s are taken to count samples.", path)
    seen: dict[object, tuple[int, Utterance]] = {}
    for number, values, roles in entries:
        file = files[values["path"]]
        with at_line(path, number):
            span, seconds = _times(values, roles, parse, segmented)
            if in_samples and span and span[0] == span[1]:
                span = span[0], math.inf
            id = recordings[file] + (f"-{round(1000 * span[0]):08}" if span else "")
            own_split = split_named(values["split"]) if values.get("split") else split
            if own_split is None:
                raise UserError(f"the split {values['split']} is not train, dev or test. Write one of those.")
            speaker, text = tidy(values.get("speaker")), transcript(values.get("text"))
            utterance = Utterance(
                values.get("id") or id,
                file,
                own_split,
                speaker,
                text,
                span,
                recording=recordings[file],
                stated_seconds=seconds,
                in_samples=in_samples,
                language=tidy(values.get("language")),
            )
            line, first = seen.setdefault((file, span), (number, utterance))
            if replace(first, id=utterance.id) != utterance:
                raise UserError(
                    f"line {line} describes the same audio otherwise. Keep one of them, or add the columns "
                    "start and end, in seconds."
                )
    corpus.utterances = [utterance for _, utterance in seen.values()]
    return corpus


def _announce_unread(path: Path, names: list[str], has_text: bool) -> None:
    if bounds := [name for name in names if _OTHER_BOUNDS.fullmatch(name)]:
        raise UserError(
            f"{path} seems to bound segments with {some_of(bounds)}. Give start and end, in seconds."
        )
    if names:
        doubtful = not has_text or any(name.lower() in ("channel", "subset", "set") for name in names)
        logger.log(
            logging.WARNING if doubtful else logging.INFO,
            f"Columns of {path} that are not read: {some_of(names, 20)}."
            + " None is named text, so there are no transcripts." * (not has_text),
        )


def _is_prose(value: Any) -> bool:
    return isinstance(value, str) and not value.strip().isdecimal()


def _as_text(value: Any, name: str) -> str:
    if isinstance(value, dict) and isinstance(value.get("path"), str):  # Hugging Face's audio feature.
        value = value["path"]
    if isinstance(value, dict | list):
        raise UserError(f"{name} is neither text nor a number.")
    return "" if value is None else str(value).strip()


def _times(
    values: dict[str, str], roles: dict[str, str], parse: TimeParser, segmented: bool
) -> tuple[tuple[float, float] | None, float | None]:
    """The row's span, or else the length that it states for the whole file."""
    if not segmented:  # The length is measured anyway, so a bad one does no harm.
        with suppress(UserError, KeyError):
            return None, parse(values["duration"]) * unit_of(roles["duration"])
        return None, None
    times = {role: parse(values[role]) * unit_of(roles[role]) for role in TIMES if values.get(role)}
    if not times:
        return None, None
    has_end = "end" in times or "duration" in times
    if values.get("start") == "" or (not has_end and "" in (values.get("end"), values.get("duration"))):
        raise UserError("the segment lacks its start or its end. Give both, or neither for the whole file.")
    start = times.get("start", 0.0)
    return (start, times.get("end", start + times.get("duration", math.inf))), None
