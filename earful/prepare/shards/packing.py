"""--pack: audio in plain tars, which WebDataset reads too. The same clips always make the same bytes."""

import io
import json
import tarfile
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from typing import IO, Any

import soundfile

from earful.audio.inspection import inspect_audio
from earful.audio.members import Stretch, member_at, reading, size_of
from earful.io import atomic
from earful.io.identity import digest_of
from earful.prepare.naming import Piece
from earful.prepare.shards import pack_cuts
from earful.prepare.shards.journal import Done, do_once
from earful.runtime.pool import WorkerPool

_PACK_BYTES = 2**30
_SUFFIXES = {"WAVEX": "wav", "NIST": "sph"}
_Entry = tuple[str, dict[str, Any], str]  # The audio's path, its sidecar, and the description of its cuts.


def pack_name(split: str, identity: Iterable[object]) -> str:
    """The number is a hash, so a pack that a run is reading is never replaced by another."""
    return f"{split}-{int(digest_of(identity), 16):020}.tar"


@contextmanager
def writing_pack(path: Path) -> Iterator[tarfile.TarFile]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(path) as scratch, tarfile.open(scratch, "w") as tar:
        yield tar


def add_sample(
    tar: tarfile.TarFile, audio: IO[bytes], suffix: str, sidecar: Mapping[str, Any], description: str = ""
) -> tuple[int, int]:
    """Returns the audio's first byte and its size."""
    earlier = tar.getmembers()
    key, size = f"{int(earlier[-1].name.partition('.')[0]) + 1 if earlier else 0:06}", size_of(audio)
    texts = {".json": json.dumps(sidecar), pack_cuts.SUFFIX: description}
    members: dict[str, IO[bytes]] = {end: io.BytesIO(text.encode()) for end, text in texts.items() if text}
    for end, content in (members | {f".{suffix}": audio}).items():
        member = tarfile.TarInfo(key + end)
        member.size = size_of(content)
        tar.addfile(member, content)
    return tar.offset - size - -size % tarfile.BLOCKSIZE, size


def suffix_of(audio: IO[bytes]) -> str | None:
    """`None` if libsndfile cannot tell it from its content."""
    with suppress(soundfile.LibsndfileError), soundfile.SoundFile(audio) as file:
        return _SUFFIXES.get(file.format, file.format.lower())
    return None


def pack(
    splits: dict[str, list[Piece]], folder: Path, journal: Path, pool: WorkerPool
) -> dict[str, list[Piece]]:
    """The same pieces, with all their audio in `folder`."""
    by_file: dict[str, list[Piece]] = {}
    for piece in chain(*splits.values()):
        if not piece.facts.path.startswith(f"{folder}/"):
            by_file.setdefault(piece.facts.path, []).append(piece)
    jobs: dict[str, tuple[Path, list[_Entry]]] = {}
    # A recording that several splits share is packed with the first.
    for split, files in groupby(by_file.values(), lambda own: own[0].utterance.split):
        for part in _of_pack_size(files):
            entries = [(own[0].facts.path, _sidecar(own), pack_cuts.describe(own)) for own in part]
            target = folder / pack_name(split, entries)
            jobs[str(target)] = target, entries
    written = do_once("Packing", _write, jobs, journal, pool)
    places = {
        path: address
        for (_, entries), addresses in zip(jobs.values(), written, strict=True)
        for (path, *_), address in zip(entries, addresses, strict=True)
    }

    def moved(piece: Piece) -> Piece:
        return replace(piece, facts=replace(piece.facts, path=places.get(piece.facts.path, piece.facts.path)))

    return {split: list(map(moved, pieces)) for split, pieces in splits.items()}


def _of_pack_size(files: Iterable[list[Piece]]) -> Iterator[list[list[Piece]]]:
    part, size = [], 0
    for pieces in files:
        facts = pieces[0].facts
        member = member_at(facts.path)
        part.append(pieces)
        if isinstance(member, Stretch):
            size += member.size
        else:  # A cell's size is unknown, and FLAC has about a byte per sample.
            size += facts.frames * facts.channels if member else Path(facts.path).stat().st_size
        if size >= _PACK_BYTES:
            yield part
            part, size = [], 0
    if part:
        yield part


def _sidecar(pieces: list[Piece]) -> dict[str, Any]:
    """For other readers of WebDataset, which take a member for one clip."""
    first, own = pieces[0], pieces[0].utterance
    if any(piece.id != first.id for piece in pieces) or first.samples < first.facts.samples:
        return {"id": first.recording, "language": own.language}
    return {"id": first.id, "text": first.text, "speaker": own.speaker, "language": own.language}


def _write(job: tuple[Path, list[_Entry]]) -> Done:
    (target, entries), addresses = job, []
    with writing_pack(target) as tar:
        for path, sidecar, description in entries:
            with _as_member(path) as (audio, suffix):
                addresses.append(
                    str(Stretch(str(target), *add_sample(tar, audio, suffix, sidecar, description)))
                )
    return Done(addresses, str(target))


@contextmanager
def _as_member(path: str) -> Iterator[tuple[IO[bytes], str]]:
    """A member is read without its name, so an MP3 that only its name identifies is converted."""
    with reading(path) as audio:
        if suffix := suffix_of(audio):
            yield audio, suffix
            return
    with tempfile.TemporaryDirectory(prefix="earful-") as folder:
        facts, _ = inspect_audio(path, Path(folder, "copy.flac"), must_copy=True)
        with reading(facts.path) as audio:
            yield audio, "flac"
