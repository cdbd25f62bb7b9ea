"""Listing a tar: WebDataset's samples, or the recordings of lhotse's Shar. No audio is read."""

import io
import lzma
import re
import tarfile
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, Self, TypeVar

from earful.audio.members import ByteRange, reading
from earful.audio.names import AUDIO_SUFFIXES
from earful.data.manifest import read_manifest
from earful.data.split_rule import is_certain
from earful.errors import UserError
from earful.io import atomic
from earful.io.json_lines import parse_json
from earful.prepare.corpus import NO_AUDIO, Corpus, Utterance
from earful.prepare.packing import CUTS_SUFFIX, SplitCuts, parse_description
from earful.prepare.readers.lhotse_manifests import cuts_and_split_cells, utterance_of
from earful.prepare.readers.rows import record_of, utterance_of_record
from earful.text.files import LONGEST_LINE, TextReader

Item = TypeVar("Item")

DAMAGED = "it is a damaged shard"
_SIDECARS = (".json", ".txt")
_LISTS = (".tsv", ".csv", ".jsonl", ".trans.txt", ".stm", ".scp")
_BAD_SIDECAR = "it is a transcript that cannot be read"
_LONGEST_HEADER = 2**16  # Bytes of a long name, or of a member's attributes.
_EXTENDED = (
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
)
_NO_SAMPLE = re.compile(r"\..*|__.*__\.json")  # Hidden files, such as a Mac's, and WebDataset's metadata.


class CheckedHeader(tarfile.TarInfo):
    """tarfile believes any size: it would go back in the file for ever, or read terabytes as a name."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        header = super().frombuf(buf, encoding, errors)
        if header.size < 0 or (header.type in _EXTENDED and header.size > _LONGEST_HEADER):
            raise ValueError(f"a header states a size of {header.size:,} bytes")
        return header

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        try:
            header = super().fromtarfile(tar)
        except RecursionError:  # Each extended header reads the next.
            raise ValueError("it has too many headers for one member") from None
        except (IndexError, OverflowError):
            raise ValueError("a header cannot be read") from None
        if header.size < 0 or tar.offset < header.offset_data:
            raise ValueError("a header states a negative size")
        return header


@contextmanager
def rejecting_damage(path: Path, rejected: dict[str, str]) -> Iterator[None]:
    """What was read before the damage is kept."""
    try:
        yield
    except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        rejected.setdefault(str(path), f"{DAMAGED} ({cause.lower().strip(' .:')})")


def until_damage(items: Iterable[Item], path: Path, rejected: dict[str, str]) -> Iterator[Item]:
    """Only a failure to read counts as damage, and not the caller's failure to write an item."""
    with rejecting_damage(path, rejected):
        yield from items


def decompress(path: Path, pack: Path, rejected: dict[str, str]) -> None:
    def blocks() -> Iterator[bytes]:
        with tarfile.open(path, tarinfo=CheckedHeader) as tar:
            assert tar.fileobj
            tar.fileobj.seek(0)
            yield from iter(partial(tar.fileobj.read, 2**16), b"")

    pack.parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(pack) as scratch, scratch.open("wb") as plain:
        plain.writelines(until_damage(blocks(), path, rejected))


def is_compressed(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(tarfile.BLOCKSIZE)
    return head.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ")) and b"ustar" not in head


def list_webdataset(path: Path, split: str, found: Corpus, reader: TextReader, shard: Path) -> SplitCuts:
    """Into `found`. The cuts that a pack describes are returned instead. `path` may be a copy of `shard`."""
    described = []
    for audio, sidecars in _members(path, (*_SIDECARS, *_LISTS, CUTS_SUFFIX), found.rejected):
        clips = Counter(map(_key, audio))
        by_key = defaultdict(list)
        paired = set()
        for name in sidecars:
            by_key[_key(name), name.rpartition(".")[2]].append(name)
        for name, address in audio.items():
            stem = name.rpartition(".")[0]
            own = {}
            for suffix in _SIDECARS:
                # A name may have dots of its own, so WebDataset's rule comes last.
                choices = [name + suffix, stem + suffix, _key(name) + suffix]
                same_key = by_key[_key(name), suffix[1:]]
                if clips[_key(name)] == 1 and len(same_key) == 1:
                    choices += same_key
                if sidecar := next(filter(sidecars.__contains__, choices), None):
                    own[sidecar] = sidecars[sidecar]
            paired.update([*own, stem + CUTS_SUFFIX])
            if description := sidecars.get(stem + CUTS_SUFFIX):
                with rejecting_damage(path, found.rejected), reading(str(description)) as lines:
                    described += parse_description(lines, address)
            else:
                roles = _roles_in(own, reader, found.rejected) | {"member": name}
                found.utterances.append(utterance_of_record(roles, stem.rpartition("/")[2], address, split))
        if not audio:
            continue
        for name in sorted(sidecars.keys() - paired):
            is_list = name.endswith(_LISTS) or is_certain(PurePosixPath(name).stem)
            if is_list and _key(name) not in clips:
                raise UserError(
                    f"{shard} has {name}, which seems to hold splits or transcripts. It is an archive and "
                    "not a WebDataset shard: unpack it, and prepare its folder."
                )
            if name.endswith(_SIDECARS):
                found.rejected[f"{shard}, {name}"] = NO_AUDIO
    return described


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

    def parse(fields: dict[str, Any]) -> list[Utterance]:
        left = addresses[str(fields["id"])]
        if not left:
            if str(path) not in found.rejected:
                found.rejected[f"{cuts}, {fields['id']}"] = NO_AUDIO
            return []
        source = {"type": "file", "source": left.popleft()}
        sources = [each | source for each in fields["recording"]["sources"]]
        parts, cells = cuts_and_split_cells(
            fields | {"recording": fields["recording"] | {"sources": sources}}
        )
        return [
            replace(utterance_of(cut, cut.path, split or "train"), split_cells=cells or None) for cut in parts
        ]

    try:
        for utterances in read_manifest(cuts, parse):
            found.utterances += utterances
    except UserError as error:
        found.rejected[str(cuts)] = f"{DAMAGED} ({str(error).partition('. ')[0]})"


def _roles_in(sidecars: dict[str, ByteRange], reader: TextReader, rejected: dict[str, str]) -> dict[str, Any]:
    roles: dict[str, Any] = {}
    for name, member in sidecars.items():
        text = _text_of(member, f"{member.file}, {name}", reader)
        try:
            if name.endswith(".txt"):
                roles["text"] = text
                continue
            fields = parse_json(text)
            if isinstance(fields, dict):
                roles |= record_of(fields)
        except (ValueError, UserError) as error:
            rejected[f"{member.file}, {name}"] = f"{_BAD_SIDECAR} ({error})"
    return roles


def _text_of(member: ByteRange, name: str, reader: TextReader) -> str:
    text = io.StringIO()
    with reading(str(member)) as file:
        for _, line in reader.lines_of(file, name):
            if text.tell() + len(line) > LONGEST_LINE:
                raise UserError(f"{name} has more than {LONGEST_LINE:,} characters. Split its recording.")
            print(line, file=text)
    return text.getvalue()


def _members(
    path: Path, wanted: tuple[str, ...], rejected: dict[str, str]
) -> list[tuple[dict[str, str], dict[str, ByteRange]]]:
    """By name, the addresses of its audio and the places of the members with the `wanted` suffixes.

    Where a name comes again, as in shards that were merged, a new part begins.
    """
    audio: dict[str, str] = {}
    contents: dict[str, ByteRange] = {}
    parts = [(audio, contents)]
    with (
        rejecting_damage(path, rejected),
        path.open("rb") as file,
        tarfile.open(None, "r:", file, tarinfo=CheckedHeader) as tar,
    ):
        size = path.stat().st_size
        for member in tar:
            stem, dot, suffix = member.name.rpartition(".")
            name = stem + dot + suffix.lower()
            if member.offset_data + member.size > size:
                raise EOFError("it was cut off")
            if member.isdir() or _NO_SAMPLE.fullmatch(name.rpartition("/")[2]):
                continue
            if name in audio or name in contents:
                audio, contents = {}, {}
                parts.append((audio, contents))
            if name.endswith(AUDIO_SUFFIXES) and (not member.isreg() or member.issparse()):
                rejected[f"{path}, {member.name}"] = "it is a link or a sparse file in its shard"
            elif name.endswith(AUDIO_SUFFIXES):
                audio[name] = str(ByteRange(str(path), member.offset_data, member.size))
            elif name.endswith(wanted) and member.isreg():
                contents[name] = ByteRange(str(path), member.offset_data, member.size)
        # tarfile takes any header that it cannot read for the end.
        file.seek(tar.offset)
        if size < tar.offset + tarfile.BLOCKSIZE:
            raise EOFError("it was cut off")
        if any(block.strip(b"\0") for block in iter(lambda: file.read(2**20), b"")):
            raise ValueError(f"it cannot be read beyond byte {tar.offset:,}")
    return parts
