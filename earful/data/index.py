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
from earful.data.manifest import Cut, Transcribed, corpus_of, parse_cuts, read_manifest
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


def columns_of_manifests(
    manifests: Sequence[Path], fill: Fill, title: str, kind: str = "index", is_slow: bool = False
) -> Columns:
    """Those of large manifests, or of a slow `fill`, are kept beside the first until one of them changes."""
    least = 0 if is_slow else _WORTH_KEEPING
    if not all(map(Path.is_file, manifests)) or sum(p.stat().st_size for p in manifests) < least:
        return open_columns(None, "", fill, title)
    folder = manifests[0].parent
    inputs = digest_of([_VERSION, *map(file_digest, manifests)])
    name = digest_of(os.path.relpath(manifest, folder) for manifest in manifests)
    return open_columns(folder / f".{kind}-{name}", inputs, fill, title)


def _write(manifests: Sequence[Path], writer: Writer) -> None:
    numbers = {name: array("q") for name in _NUMBERS}
    strings = {name: writer.scratch() for name in _STRINGS}  # Each column's entries lie end to end.
    bounds = {name: array("q", [0]) for name in _STRINGS}
    known: dict[str, tuple[int, int]] = {}  # id -> (row, hash of its audio)
    origins: dict[tuple[str, str], int] = {}  # (corpus, language) -> its number

    def origin_of(corpus: str, cut: Cut) -> int:
        return origins.setdefault((corpus, cut.language), len(origins))

    for manifest in manifests:
        corpus = corpus_of(manifest)
        for cut in chain.from_iterable(read_manifest(manifest, _parse_file_cuts)):
            audio = hash((cut.path, cut.channel, cut.start, cut.samples))
            origin = None
            if cut.id in known:
                row, known_audio = known[cut.id]
                if audio != known_audio:
                    raise UserError(
                        f"{manifest} gives the id {cut.id} to a second piece of audio, in {cut.path}. Labels "
                        "are stored by id, so make the ids unique."
                    )
                # A manifest of a model's transcripts is no corpus of its own.
                if cut.transcript == Transcribed.AUTOMATIC:
                    origin = numbers["origin"][row]
                elif numbers["transcript"][row] == Transcribed.AUTOMATIC:
                    numbers["origin"][row] = origin_of(corpus, cut)
                had = _worth(numbers["transcript"][row], bounds["text"][row] < bounds["text"][row + 1])
                if _worth(cut.transcript, bool(cut.text)) <= had:
                    continue  # A repeat counts only if it brings a better transcript.
            known[cut.id] = len(numbers["samples"]), audio
            for name, ends in bounds.items():
                ends.append(ends[-1] + strings[name].write(encoded(getattr(cut, name))))
            numbers["channel"].append(cut.channel)
            numbers["start"].append(cut.start)
            numbers["samples"].append(cut.samples)
            numbers["id_key"].append(key_of(cut.id))
            numbers["group_key"].append(key_of(cut.speaker.casefold() or cut.recording))
            numbers["audio_key"].append(_audio_key(cut))
            numbers["transcript"].append(cut.transcript)
            numbers["origin"].append(origin_of(corpus, cut) if origin is None else origin)
    if not known:
        raise UserError(f"There are no cuts in {', '.join(map(str, manifests))}. Prepare the corpus again.")
    for name in _STRINGS:
        writer.add(name, strings[name])
        writer.add(f"{name}_bounds", bounds[name])
    for name, column in numbers.items():
        writer.add(name, column)
    writer.add("order", array("q", (known[id][0] for id in sorted(known))))
    corpora, languages = zip(*origins, strict=True)
    writer.add("origins", {"corpus": corpora, "language": languages})


def _worth(transcript: int, has_words: bool) -> int:
    """A person's transcript, even an empty one, outranks a recogniser's."""
    if transcript == Transcribed.YES:
        return 2 + has_words
    return int(has_words)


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
