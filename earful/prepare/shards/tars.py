"""Listing a tar: WebDataset's samples, or the recordings of lhotse's Shar. No audio is read."""

import lzma
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from earful.audio.members import Stretch
from earful.data.manifest import Cut, read_manifest
from earful.disk.json_lines import parse_json
from earful.errors import UserError
from earful.prepare import lhotse_cuts
from earful.prepare.corpus import NO_AUDIO, Corpus
from earful.prepare.locator import AUDIO_SUFFIXES
from earful.prepare.shards.records import roles_of, utterance_of

DAMAGED = "it is a damaged shard"
_SIDECARS = (".json", ".txt")
_LONGEST_SIDECAR = 2**24


@contextmanager
def noting_damage(path: Path, rejected: dict[str, str]) -> Iterator[None]:
    """What was read before the damage is kept."""
    try:
        yield
    except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        rejected.setdefault(str(path), f"{DAMAGED} ({cause.lower().strip(' .:')})")


def is_compressed(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(tarfile.BLOCKSIZE)
    return head.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ")) and b"ustar" not in head


def list_webdataset(path: Path, split: str, found: Corpus) -> None:
    """A clip goes with the sidecars of its stem or, as in WebDataset, of its name up to the first dot."""
    audio, sidecars = _members(path, _SIDECARS, found.rejected)
    stems = {name.rpartition(".")[0] for name, _ in audio}
    paired = set()
    for name, address in audio:
        stem, roles = name.rpartition(".")[0], dict[str, Any]()
        folder, slash, own = stem.rpartition("/")
        keys = [name, stem, folder + slash + own.partition(".")[0]]
        for suffix in _SIDECARS:
            if sidecar := next((key + suffix for key in keys if key + suffix in sidecars), None):
                paired.add(sidecar)
                try:
                    roles |= _roles_in(suffix, sidecars[sidecar].decode("utf-8-sig"))
                except (ValueError, UserError) as error:
                    found.rejected[f"{path}, {sidecar}"] = f"it is a transcript that cannot be read ({error})"
        found.utterances.append(utterance_of(roles, own, address, split))
    for name in sidecars.keys() - paired if stems else ():
        found.rejected[f"{path}, {name}"] = NO_AUDIO


def list_shar(path: Path, cuts: Path, split: str, found: Corpus) -> None:
    """Each member is one cut's audio, and has its id."""
    addresses = {name.rpartition(".")[0]: address for name, address in _members(path, (), found.rejected)[0]}

    def parse(fields: dict[str, Any]) -> list[Cut]:
        if (address := addresses.get(str(fields["id"]))) is None:
            if str(path) not in found.rejected:
                found.rejected[f"{cuts}, {fields['id']}"] = NO_AUDIO
            return []
        sources = [each | {"type": "file", "source": address} for each in fields["recording"]["sources"]]
        return lhotse_cuts.parts_of(fields | {"recording": fields["recording"] | {"sources": sources}})

    try:
        for cut in chain.from_iterable(read_manifest(cuts, parse)):
            found.utterances.append(lhotse_cuts.utterance_of(cut, cut.path, split))
    except UserError as error:
        found.rejected[str(cuts)] = f"{DAMAGED} ({str(error).partition('. ')[0]})"


def _roles_in(suffix: str, text: str) -> dict[str, Any]:
    if suffix == ".txt":
        return {"text": text}
    return roles_of(fields) if isinstance(fields := parse_json(text), dict) else {}


def _members(
    path: Path, wanted: tuple[str, ...], rejected: dict[str, str]
) -> tuple[list[tuple[str, str]], dict[str, bytes]]:
    """The names and addresses of its audio, and the content of the members with the `wanted` suffixes."""
    audio, contents = [], {}
    with noting_damage(path, rejected), path.open("rb") as file, tarfile.open(None, "r:", file) as tar:
        size = path.stat().st_size
        for member in tar:
            stem, dot, suffix = member.name.rpartition(".")
            name = stem + dot + suffix.lower()
            if member.offset_data + member.size > size:
                raise EOFError("it was cut off")
            if member.isdir() or name.rpartition("/")[2].startswith((".", "__")):
                continue
            if name.endswith(AUDIO_SUFFIXES) and (not member.isreg() or member.issparse()):
                rejected[f"{path}, {member.name}"] = "it is a link or a sparse file in its shard"
            elif name.endswith(AUDIO_SUFFIXES):
                audio.append((name, str(Stretch(str(path), member.offset_data, member.size))))
            elif name.endswith(wanted) and member.isreg() and member.size <= _LONGEST_SIDECAR:
                file.seek(member.offset_data)
                contents[name] = file.read(member.size)
        # tarfile takes any header that it cannot read for the end.
        file.seek(tar.offset)
        if size < tar.offset + tarfile.BLOCKSIZE:
            raise EOFError("it was cut off")
        if any(block.strip(b"\0") for block in iter(lambda: file.read(2**20), b"")):
            raise ValueError(f"it cannot be read beyond byte {tar.offset:,}")
    return audio, contents
