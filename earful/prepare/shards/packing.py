"""--pack: audio in plain tars, which WebDataset reads too. The same clips always make the same bytes."""

import io
import json
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import soundfile

from earful.audio.members import Stretch, member_at, reading, size_of
from earful.disk import atomic
from earful.disk.identity import digest_of
from earful.prepare.naming import Piece
from earful.prepare.shards.journal import Done, do_once
from earful.runtime.crew import Crew

_PACK_BYTES = 2**30
_SUFFIXES = {"WAVEX": "wav", "NIST": "sph"}
_Entry = tuple[str, dict[str, Any]]  # The audio's path, and its sidecar.


def pack_name(split: str, identity: Iterable[object]) -> str:
    """The number is a hash, so a pack that a run is reading is never replaced by another."""
    return f"{split}-{int(digest_of(identity), 16):020}.tar"


@contextmanager
def writing_pack(path: Path) -> Iterator[tarfile.TarFile]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(path) as scratch, tarfile.open(scratch, "w") as tar:
        yield tar


def add_sample(
    tar: tarfile.TarFile, audio: IO[bytes], suffix: str, sidecar: Mapping[str, Any]
) -> tuple[int, int]:
    """Returns the audio's first byte and its size."""
    key, size = f"{len(tar.getmembers()) // 2:06}", size_of(audio)
    for name, content in (("json", io.BytesIO(json.dumps(sidecar).encode())), (suffix, audio)):
        member = tarfile.TarInfo(f"{key}.{name}")
        member.size = size_of(content)
        tar.addfile(member, content)
    return tar.offset - size - -size % tarfile.BLOCKSIZE, size


def suffix_of(audio: IO[bytes]) -> str | None:
    """`None` if libsndfile cannot tell it from its content."""
    with suppress(soundfile.LibsndfileError), soundfile.SoundFile(audio) as file:
        return _SUFFIXES.get(file.format, file.format.lower())
    return None


def pack(splits: dict[str, list[Piece]], folder: Path, journal: Path, crew: Crew) -> dict[str, list[Piece]]:
    """The same pieces, with all their audio in `folder`."""
    jobs: dict[str, tuple[Path, list[_Entry]]] = {}
    taken: set[str] = set()
    for split, pieces in splits.items():
        by_file: dict[str, list[Piece]] = {}
        for piece in pieces:
            if (path := piece.facts.path) not in taken and not path.startswith(f"{folder}/"):
                by_file.setdefault(path, []).append(piece)
        taken.update(by_file)
        for part in _of_pack_size(by_file.values()):
            entries = [(own[0].facts.path, _sidecar(own)) for own in part]
            identity = (
                (p, own[0].facts.checksum, said) for (p, said), own in zip(entries, part, strict=True)
            )
            target = folder / pack_name(split, identity)
            jobs[str(target)] = target, entries
    written = do_once("Packing", _write, jobs, journal, crew)
    places = {
        path: address
        for (_, entries), addresses in zip(jobs.values(), written, strict=True)
        for (path, _), address in zip(entries, addresses, strict=True)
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
    """The transcripts of a recording's parts are in the manifests alone."""
    first, own = pieces[0], pieces[0].utterance
    if len(pieces) > 1 or first.samples < first.facts.samples:
        return {"id": first.recording, "language": own.language}
    return {"id": first.id, "text": first.text, "speaker": own.speaker, "language": own.language}


def _write(job: tuple[Path, list[_Entry]]) -> Done:
    (target, entries), addresses = job, []
    with writing_pack(target) as tar:
        for path, sidecar in entries:
            with reading(path) as audio:
                if suffix := suffix_of(audio):
                    addresses.append(str(Stretch(str(target), *add_sample(tar, audio, suffix, sidecar))))
                else:
                    addresses.append(path)  # An MP3 that only its name identifies.
    return Done(addresses, str(target))
