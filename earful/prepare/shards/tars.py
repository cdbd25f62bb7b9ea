"""Listing a tar: WebDataset's samples, or the recordings of lhotse's Shar. No audio is read."""

import lzma
import tarfile
import zlib
from collections import Counter, defaultdict, deque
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
_BAD_SIDECAR = "it is a transcript that cannot be read"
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
    for audio, sidecars in _members(path, _SIDECARS, found.rejected):
        clips, by_key, paired = Counter(map(_key, audio)), defaultdict(list), set()
        for name in sidecars:
            by_key[_key(name), name.rpartition(".")[2]].append(name)
        for name, address in audio.items():
            stem, roles = name.rpartition(".")[0], dict[str, Any]()
            for suffix in _SIDECARS:
                # A name may have dots of its own, so WebDataset's rule comes last.
                others = by_key[_key(name), suffix[1:]] if clips[_key(name)] == 1 else []
                choices = [name + suffix, stem + suffix, _key(name) + suffix, *others * (len(others) == 1)]
                if sidecar := next(filter(sidecars.__contains__, choices), None):
                    paired.add(sidecar)
                    try:
                        roles |= _roles_in(suffix, sidecars[sidecar].decode("utf-8-sig"))
                    except (ValueError, UserError) as error:
                        found.rejected[f"{path}, {sidecar}"] = f"{_BAD_SIDECAR} ({error})"
            found.utterances.append(utterance_of(roles, stem.rpartition("/")[2], address, split))
        for name in sidecars.keys() - paired if audio else ():
            found.rejected[f"{path}, {name}"] = NO_AUDIO


def _key(name: str) -> str:
    """What the members of one of WebDataset's samples share: their name up to its first dot."""
    folder, slash, own = name.rpartition("/")
    return folder + slash + own.partition(".")[0]


def list_shar(path: Path, cuts: Path, split: str, found: Corpus) -> None:
    """Each member is one cut's audio, and has its id."""
    addresses: dict[str, deque[str]] = defaultdict(deque)
    for audio, _ in _members(path, (), found.rejected):
        for name, address in audio.items():
            addresses[name.rpartition(".")[0]].append(address)

    def parse(fields: dict[str, Any]) -> list[Cut]:
        if not (left := addresses[str(fields["id"])]):
            if str(path) not in found.rejected:
                found.rejected[f"{cuts}, {fields['id']}"] = NO_AUDIO
            return []
        source = {"type": "file", "source": left.popleft()}
        sources = [each | source for each in fields["recording"]["sources"]]
        return lhotse_cuts.parts_of(fields | {"recording": fields["recording"] | {"sources": sources}})

    try:
        for cut in chain.from_iterable(read_manifest(cuts, parse)):
            found.utterances.append(lhotse_cuts.utterance_of(cut, cut.path, split or "train"))
    except UserError as error:
        found.rejected[str(cuts)] = f"{DAMAGED} ({str(error).partition('. ')[0]})"


def _roles_in(suffix: str, text: str) -> dict[str, Any]:
    if suffix == ".txt":
        return {"text": text}
    return roles_of(fields) if isinstance(fields := parse_json(text), dict) else {}


def _members(
    path: Path, wanted: tuple[str, ...], rejected: dict[str, str]
) -> list[tuple[dict[str, str], dict[str, bytes]]]:
    """By name, the addresses of its audio and the content of the members with the `wanted` suffixes.

    Where a name comes again, as in shards that were merged, a new part begins.
    """
    parts = [(audio := dict[str, str](), contents := dict[str, bytes]())]
    with noting_damage(path, rejected), path.open("rb") as file, tarfile.open(None, "r:", file) as tar:
        size = path.stat().st_size
        for member in tar:
            stem, dot, suffix = member.name.rpartition(".")
            name = stem + dot + suffix.lower()
            if member.offset_data + member.size > size:
                raise EOFError("it was cut off")
            if member.isdir() or name.rpartition("/")[2].startswith((".", "__")):
                continue
            if name in audio or name in contents:
                parts.append((audio := {}, contents := {}))
            if name.endswith(AUDIO_SUFFIXES) and (not member.isreg() or member.issparse()):
                rejected[f"{path}, {member.name}"] = "it is a link or a sparse file in its shard"
            elif name.endswith(AUDIO_SUFFIXES):
                audio[name] = str(Stretch(str(path), member.offset_data, member.size))
            elif name.endswith(wanted) and member.isreg() and member.size <= _LONGEST_SIDECAR:
                file.seek(member.offset_data)
                contents[name] = file.read(member.size)
        # tarfile takes any header that it cannot read for the end.
        file.seek(tar.offset)
        if size < tar.offset + tarfile.BLOCKSIZE:
            raise EOFError("it was cut off")
        if any(block.strip(b"\0") for block in iter(lambda: file.read(2**20), b"")):
            raise ValueError(f"it cannot be read beyond byte {tar.offset:,}")
    return parts
