"""Parquet: a shard if a column holds the bytes of audio files, and otherwise a list."""

import io
import mmap
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path, PurePosixPath
from typing import IO, Any

from earful.audio.members import ByteRange, ParquetCell, parquet_library
from earful.errors import UserError, some_of
from earful.io.json_lines import parse_json
from earful.prepare.corpus import Utterance
from earful.prepare.readers.columns import roles_among, roles_of, utterance_of_record
from earful.prepare.readers.files import Locator

LARGEST_GROUP = 2**26  # Bytes of compressed audio that may be read for one clip.
_ROWS_AT_ONCE, _LIST_ROWS, _BUFFER = 16, 1024, 2**20
_AUDIO_COLUMN = re.compile(r"\w*(audio|wav|flac|mp3|opus|speech|bytes)\w*|data|content", re.I)


class ParquetShard:
    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path, self._file = path, file
        self._parquet = parquet_library().ParquetFile(file, buffer_size=_BUFFER, pre_buffer=False)
        leaves = [column.path for column in self._parquet.schema]
        columns = _audio_leaves(self._parquet)
        if len(columns) > 1:
            raise UserError(f"{path} has the columns {some_of(columns)}, which may all be audio. Keep one.")
        self.has_audio = bool(columns)
        if not columns:
            return
        self._leaf, place = columns[0], leaves.index(columns[0])
        self._audio = self._leaf.removesuffix(".bytes")
        groups = map(self._parquet.metadata.row_group, range(self._parquet.num_row_groups))
        self._chunks = [group.column(place) for group in groups]
        self._described = [
            leaf
            for leaf in leaves
            if leaf == f"{self._audio}.path"
            or ("." not in leaf and leaf != self._leaf and roles_among([leaf]))
        ]
        self._class_names = _class_names(self._parquet)

    @property
    def largest_group(self) -> int:
        """The most bytes that reading one clip would decompress."""
        sizes = (each.total_uncompressed_size for each in self._chunks if each.compression != "UNCOMPRESSED")
        return max(sizes, default=0)

    def utterances(self, split: str) -> Iterator[Utterance]:
        for group, chunk in enumerate(self._chunks):
            records, addresses = list(self._records(group)), list(self._addresses(group))
            if chunk.statistics and chunk.statistics.null_count:  # A row without bytes names a file.
                locator = Locator(self._path, [roles["member"] for roles in records], None)
                for row, content in enumerate(self._contents(group)):
                    if not content and records[row]["member"]:
                        addresses[row] = locator.locate(records[row]["member"].rstrip("|"))
            for roles, address in zip(records, addresses, strict=True):
                yield utterance_of_record(roles, roles["id"], address, split)

    def samples(self) -> Iterator[tuple[IO[bytes], dict[str, Any]]]:
        """Each clip and what is said about it, in one pass."""
        for group in range(len(self._chunks)):
            yield from zip(map(io.BytesIO, self._contents(group)), self._records(group), strict=True)

    def _records(self, group: int) -> Iterator[dict[str, Any]]:
        count = self._parquet.metadata.row_group(group).num_rows
        rows = self._parquet.read_row_group(group, self._described).to_pylist() if self._described else None
        for number, row in enumerate(rows or repeat({}, count)):
            row = _with_class_names(row, self._class_names)
            name = (row.get(self._audio) or {}).get("path") or ""
            roles, stem = roles_of(row) | {"member": name}, PurePosixPath(name).stem
            yield roles | {"id": roles.get("id") or stem or f"{self._path.stem}-{group}-{number}"}

    def _contents(self, group: int) -> Iterator[bytes]:
        for batch in self._parquet.iter_batches(_ROWS_AT_ONCE, [group], [self._leaf], False):
            column = batch.column(0) if self._leaf == self._audio else batch.column(0).flatten()[0]
            yield from (content or b"" for content in column.to_pylist())

    def _addresses(self, group: int) -> Iterator[str]:
        """Without compression a clip lies in the file as it is, and can be read without pyarrow."""
        chunk, file = self._chunks[group], str(self._path)
        if chunk.compression != "UNCOMPRESSED":
            count = self._parquet.metadata.row_group(group).num_rows
            yield from (str(ParquetCell(file, group, row, self._audio)) for row in range(count))
            return
        start = place = chunk.dictionary_page_offset or chunk.data_page_offset
        end = start + chunk.total_compressed_size
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
            for row, content in enumerate(self._contents(group)):
                if (first := whole.find(content, place, end)) < 0:
                    first = whole.find(content, start, end)  # A dictionary holds equal clips once.
                place = max(place, first + len(content)) if first >= 0 else place
                yield str(
                    ParquetCell(file, group, row, self._audio)
                    if first < 0
                    else ByteRange(file, first, len(content))
                )


def is_list(path: Path) -> bool:
    """Whether a file is Parquet that holds no audio of its own. One that is damaged counts as a shard."""
    if path.suffix.lower() != ".parquet":
        return False
    with suppress(OSError, ValueError), path.open("rb") as file:
        parquet = parquet_library().ParquetFile(file)
        places = [n for n, column in enumerate(parquet.schema) if column.path in _audio_leaves(parquet)]
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        chunks = (group.column(place) for group in groups for place in places)
        return all(each.statistics and each.statistics.null_count == each.num_values for each in chunks)
    return False


def parquet_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Of a file that `is_list`, numbered from 1."""
    try:
        with path.open("rb") as file:
            parquet = parquet_library().ParquetFile(file)
            names = _class_names(parquet)
            rows = chain.from_iterable(batch.to_pylist() for batch in parquet.iter_batches(_LIST_ROWS))
            yield from enumerate((_with_class_names(row, names) for row in rows), 1)
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is damaged ({' '.join(str(error).split())}). Copy it again.") from error


def _audio_leaves(parquet: Any) -> list[str]:
    """A field named bytes, as Hugging Face has it, or else a column of plain bytes."""
    binary = [
        column.path
        for column in parquet.schema
        if column.physical_type == "BYTE_ARRAY" and column.logical_type.type == "NONE"
    ]
    fields = [leaf for leaf in binary if leaf.partition(".")[2] == "bytes"]
    leaves = fields or [leaf for leaf in binary if _AUDIO_COLUMN.fullmatch(leaf)]
    return [leaf for leaf in leaves if "path" in roles_among([leaf.removesuffix(".bytes")])] or leaves


def _class_names(parquet: Any) -> dict[str, list[str]]:
    """Hugging Face stores a language or a speaker as a number, and the names once."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        features = parse_json(parquet.schema_arrow.metadata[b"huggingface"])["info"]["features"]
        return {name: list(each["names"]) for name, each in features.items() if "names" in each}
    return {}


def _with_class_names(row: dict[str, Any], class_names: dict[str, list[str]]) -> dict[str, Any]:
    for column, names in class_names.items():
        if isinstance(row.get(column), int) and 0 <= row[column] < len(names):
            row[column] = names[row[column]]
    return row
