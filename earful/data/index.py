"""Manifests as columns, in the manifests' order. `order` lists the distinct cuts by id."""

import hashlib
import os
import zlib
from array import array
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from earful.data.columns import Columns, Fill, Writer, open_columns
from earful.data.manifest import Cut, corpus_of, parse_cuts, read_manifest
from earful.errors import UserError
from earful.io.identity import digest_of, file_digest

_VERSION = 4
_STRINGS = ("id", "speaker", "text", "path")
_NUMBERS = ("channel", "start", "samples", "id_key", "group_key", "audio_key", "transcript", "origin")
_WORTH_KEEPING = 2**20  # Bytes of manifests. Less is parsed in about a second.


def key_of(name: str) -> int:
    """Stands for a name in arrays. Sorting by it is a shuffle that is the same on every machine."""
    return int.from_bytes(hashlib.sha256(encoded(name)).digest()[:8]) - 2**63


def encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")  # File names need not be valid Unicode.


def open_index(manifests: Sequence[Path]) -> Columns:
    return columns_of_manifests(manifests, partial(_write, manifests), "the manifests")


def columns_of_manifests(manifests: Sequence[Path], fill: Fill, title: str, kind: str = "index") -> Columns:
    """Those of large manifests are kept beside the first of them, until one of them changes."""
    if not all(map(Path.is_file, manifests)) or sum(p.stat().st_size for p in manifests) < _WORTH_KEEPING:
        return open_columns(None, "", fill, title)
    folder, inputs = manifests[0].parent, digest_of([_VERSION, *map(file_digest, manifests)])
    name = digest_of(os.path.relpath(manifest, folder) for manifest in manifests)
    return open_columns(folder / f".{kind}-{name}", inputs, fill, title)


def _write(manifests: Sequence[Path], writer: Writer) -> None:
    columns, texts = [array("q") for _ in _NUMBERS], [writer.scratch() for _ in _STRINGS]
    bounds = [array("q", [0]) for _ in _STRINGS]
    text_bounds = bounds[_STRINGS.index("text")]
    known: dict[str, tuple[int, int]] = {}  # id -> (row, hash of its audio)
    origins: dict[tuple[str, str], int] = {}  # (corpus, language) -> its number
    for manifest in manifests:
        corpus = corpus_of(manifest)
        for cut in chain.from_iterable(read_manifest(manifest, _parse_file_cuts)):
            row, audio = known.get(cut.id, (None, hash(cut[3:7])))
            if audio != hash(cut[3:7]):
                raise UserError(
                    f"{manifest} gives the id {cut.id} to a second piece of audio, in {cut.path}. Labels "
                    "are stored by id, so make the ids unique."
                )
            if row is not None and not (cut.text and text_bounds[row] == text_bounds[row + 1]):
                continue  # A repeat counts only if it brings the transcript.
            known[cut.id] = len(text_bounds) - 1, audio
            for value, text, ends in zip(cut[:4], texts, bounds, strict=True):
                ends.append(ends[-1] + text.write(encoded(value)))
            group, origin = cut.speaker.casefold() or cut.recording, (corpus, cut.language)
            keys = key_of(cut.id), key_of(group), _audio_key(cut)
            numbers = (*cut[4:7], *keys, cut.transcript, origins.setdefault(origin, len(origins)))
            for column, number in zip(columns, numbers, strict=True):
                column.append(number)
    if not known:
        raise UserError(f"There are no cuts in {', '.join(map(str, manifests))}. Prepare the corpus again.")
    for name, text, ends in zip(_STRINGS, texts, bounds, strict=True):
        writer.add(name, text)
        writer.add(f"{name}_bounds", ends)
    for name, column in zip(_NUMBERS, columns, strict=True):
        writer.add(name, column)
    writer.add("order", array("q", (known[id][0] for id in sorted(known))))
    writer.add("origins", dict(zip(("corpus", "language"), zip(*origins, strict=True), strict=True)))


def _audio_key(cut: Cut) -> int:
    """Stands for what the cut sounds like. It is 0 if the manifest does not tell."""
    return 1 + zlib.crc32(encoded(f"{cut.checksum} {cut.channel} {cut.start}")) if cut.checksum else 0


def _parse_file_cuts(fields: dict[str, Any]) -> list[Cut]:
    cuts = parse_cuts(fields)
    if any(cut.path.endswith("|") for cut in cuts):
        raise UserError(
            f"the audio of cut {fields['id']} comes from a command. `earful prepare --allow-commands 1` on "
            "this manifest stores it."
        )
    return cuts
