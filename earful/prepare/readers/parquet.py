"""Parquet: a shard if a column holds the bytes of audio files, and otherwise a list."""

import io
import mmap
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cache, partial
from itertools import chain, repeat
from pathlib import Path, PurePosixPath
from typing import IO, Any

from earful.audio.members import ByteRange, parquet_library
from earful.errors import UserError, some_of
from earful.io.json_lines import parse_json
from earful.prepare.corpus import Corpus
from earful.prepare.packing import add_sample, suffix_of, writing_pack
from earful.prepare.readers.columns import roles_among
from earful.prepare.readers.files import Locator
from earful.prepare.readers.rows import flagged_split, record_of, utterance_of_record
from earful.prepare.readers.tars import until_damage

_CLIPS_AT_ONCE = 16
_LIST_ROWS = 1024
_BUFFER = 2**20  # Bytes
_AUDIO_COLUMN = re.compile(r"\w*(audio|wav|flac|mp3|opus|speech|bytes)\w*|data|content", re.I)


def list_parquet(path: Path, split: str, found: Corpus, pack_path: Callable[[], Path]) -> Path | None:
    """Add its clips to `found`. Those that cannot be read in place go into a pack, which is returned."""
    pack = None
    with ExitStack() as stack:
        for record, audio in until_damage(_clips(path), path, found.rejected):
            if isinstance(audio, bytes):
                if pack is None:
                    pack = pack_path()
                    tar = stack.enter_context(writing_pack(pack))
                content = io.BytesIO(audio)
                suffix = suffix_of(content) or "m4a"  # Any will do, as the audit goes by the content.
                audio = str(ByteRange(str(pack), *add_sample(tar, content, suffix, record)))
            found.utterances.append(utterance_of_record(record, record["id"], audio, split))
    return pack


def _clips(path: Path) -> Iterator[tuple[dict[str, Any], str | bytes]]:
    """Each row's values by role, with the address of its audio or, if that has none, with its bytes."""
    with path.open("rb") as file:
        parquet = parquet_library().ParquetFile(file, buffer_size=_BUFFER, pre_buffer=False)
        leaves = _audio_leaves(parquet)
        if len(leaves) > 1:
            raise UserError(f"{path} has the columns {some_of(leaves)}, which may all be audio. Keep one.")
        for group in range(parquet.num_row_groups if leaves else 0):
            records = list(_records(parquet, group, leaves[0], path.stem))
            locator = cache(partial(Locator, path, [record["member"] for record in records], None))
            for record, (content, first) in zip(
                records, _contents(parquet, file, group, leaves[0]), strict=True
            ):
                if not content and record["member"]:  # A row without bytes names a file, never a command.
                    yield record, locator().locate(record["member"].rstrip("|"))
                elif first >= 0:
                    yield record, str(ByteRange(str(path), first, len(content)))
                else:
                    yield record, content


def _records(parquet: Any, group: int, audio_leaf: str, shard_name: str) -> Iterator[dict[str, Any]]:
    audio_column = audio_leaf.removesuffix(".bytes")
    class_names = _class_names(parquet)
    wanted = []
    for column in parquet.schema:
        name = column.path
        is_text = column.logical_type.type == "STRING" and not column.max_repetition_level
        is_known = "." not in name and (roles_among([name]) or flagged_split(name) or name in class_names)
        if name != audio_leaf and (is_text or is_known):
            wanted.append(name)
    if wanted:
        rows = parquet.read_row_group(group, wanted).to_pylist()
    else:
        rows = repeat({}, parquet.metadata.row_group(group).num_rows)
    for number, row in enumerate(rows):
        record = record_of(_with_class_names(row, class_names))
        record["member"] = (row.get(audio_column) or {}).get("path") or ""
        stem = PurePosixPath(record["member"]).stem
        record["id"] = record.get("id") or stem or f"{shard_name}-{group}-{number}"
        yield record


def _contents(parquet: Any, file: IO[bytes], group: int, leaf: str) -> Iterator[tuple[bytes, int]]:
    """Each clip's bytes, and where they begin in the file. That is -1 if they are compressed or encoded."""
    leaves = [column.path for column in parquet.schema]
    chunk = parquet.metadata.row_group(group).column(leaves.index(leaf))
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    end = start + chunk.total_compressed_size
    position = start
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
        for batch in parquet.iter_batches(_CLIPS_AT_ONCE, [group], [leaf], use_threads=False):
            for cell in batch.column(0).to_pylist():
                content = (cell["bytes"] if isinstance(cell, dict) else cell) or b""
                first = -1
                if chunk.compression == "UNCOMPRESSED":
                    first = whole.find(content, position, end)
                    if first < 0:
                        first = whole.find(content, start, end)  # A dictionary holds equal clips once.
                    else:
                        position = first + len(content)
                yield content, first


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
