"""Listing a Parquet file whose audio column holds `bytes`, as those of Hugging Face do."""

import io
import mmap
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path, PurePosixPath
from typing import IO, Any

from earful.audio.members import Cell, Stretch, parquet_library
from earful.disk.json_lines import parse_json
from earful.errors import UserError, some_of
from earful.prepare.columns import roles_among
from earful.prepare.corpus import Utterance
from earful.prepare.shards.records import roles_of, utterance_of

LARGEST_GROUP = 2**26  # Bytes of compressed audio that may be read for one clip.
_ROWS_AT_ONCE, _BUFFER = 16, 2**20


class ParquetShard:
    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path, self._file = path, file
        self._parquet = parquet_library().ParquetFile(file, buffer_size=_BUFFER, pre_buffer=False)
        leaves = [column.path for column in self._parquet.schema]
        columns = [leaf.removesuffix(".bytes") for leaf in leaves if leaf.partition(".")[2] == "bytes"]
        columns = [name for name in columns if "path" in roles_among([name])] or columns
        if len(columns) > 1:
            raise UserError(f"{path} has the columns {some_of(columns)}, which may all be audio. Keep one.")
        self.has_audio = bool(columns)
        if not columns:
            return
        self._audio, place = columns[0], leaves.index(f"{columns[0]}.bytes")
        groups = map(self._parquet.metadata.row_group, range(self._parquet.num_row_groups))
        self._chunks = [group.column(place) for group in groups]
        self._described = [
            leaf
            for leaf in leaves
            if leaf == f"{self._audio}.path" or ("." not in leaf and roles_among([leaf]))
        ]
        self._class_names = self._read_class_names()

    @property
    def largest_group(self) -> int:
        """The most bytes that reading one clip would decompress."""
        sizes = (each.total_uncompressed_size for each in self._chunks if each.compression != "UNCOMPRESSED")
        return max(sizes, default=0)

    def utterances(self, split: str) -> Iterator[Utterance]:
        for group in range(len(self._chunks)):
            for roles, address in zip(self._records(group), self._addresses(group), strict=True):
                yield utterance_of(roles, roles["id"], address, split)

    def samples(self) -> Iterator[tuple[IO[bytes], dict[str, Any]]]:
        """Each clip and what is said about it, in one pass."""
        for group in range(len(self._chunks)):
            yield from zip(map(io.BytesIO, self._contents(group)), self._records(group), strict=True)

    def _records(self, group: int) -> Iterator[dict[str, Any]]:
        count = self._parquet.metadata.row_group(group).num_rows
        rows = self._parquet.read_row_group(group, self._described).to_pylist() if self._described else None
        for number, row in enumerate(rows or repeat({}, count)):
            for column, names in self._class_names.items():
                if isinstance(row.get(column), int) and 0 <= row[column] < len(names):
                    row[column] = names[row[column]]
            stem = PurePosixPath((row.get(self._audio) or {}).get("path") or "").stem
            roles = roles_of(row)
            yield roles | {"id": roles.get("id") or stem or f"{self._path.stem}-{group}-{number}"}

    def _contents(self, group: int) -> Iterator[bytes]:
        batches = self._parquet.iter_batches(_ROWS_AT_ONCE, [group], [f"{self._audio}.bytes"], False)
        cells = chain.from_iterable(batch.column(0).flatten()[0].to_pylist() for batch in batches)
        return (content or b"" for content in cells)

    def _addresses(self, group: int) -> Iterator[str]:
        """Without compression a clip lies in the file as it is, and can be read without pyarrow."""
        chunk, file = self._chunks[group], str(self._path)
        if chunk.compression != "UNCOMPRESSED":
            count = self._parquet.metadata.row_group(group).num_rows
            yield from (str(Cell(file, group, row, self._audio)) for row in range(count))
            return
        start = place = chunk.dictionary_page_offset or chunk.data_page_offset
        end = start + chunk.total_compressed_size
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
            for row, content in enumerate(self._contents(group)):
                if (first := whole.find(content, place, end)) < 0:
                    first = whole.find(content, start, end)  # A dictionary holds equal clips once.
                place = max(place, first + len(content)) if first >= 0 else place
                yield str(
                    Cell(file, group, row, self._audio) if first < 0 else Stretch(file, first, len(content))
                )

    def _read_class_names(self) -> dict[str, list[str]]:
        """Hugging Face stores a language or a speaker as a number, and the names once."""
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            features = parse_json(self._parquet.schema_arrow.metadata[b"huggingface"])["info"]["features"]
            return {name: list(each["names"]) for name, each in features.items() if "names" in each}
        return {}
