"""Clips in each kind of shard, written by that format's own library."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple


class Sample(NamedTuple):
    path: Path
    text: str
    speaker: str
    language: str


def write_tars(folder: Path, split: str, samples: Sequence[Sample], per_shard: int) -> None:
    import webdataset

    folder.mkdir(parents=True, exist_ok=True)
    with webdataset.ShardWriter(f"{folder}/{split}-%06d.tar", maxcount=per_shard, verbose=0) as shards:
        for path, text, speaker, language in samples:
            about = {"speaker": speaker, "language": language}
            shards.write(
                {"__key__": path.stem, path.suffix[1:]: path.read_bytes(), "txt": text, "json": about}
            )


def write_shar(folder: Path, split: str, samples: Sequence[Sample], per_shard: int) -> None:
    import lhotse

    cuts = []
    for path, text, speaker, language in samples:
        cut = lhotse.Recording.from_file(path).to_cut()
        said = lhotse.SupervisionSegment(
            cut.id, cut.id, 0, cut.duration, cut.channel, text, language, speaker
        )
        cut.supervisions = [said]
        cuts.append(cut)
    (folder / split).mkdir(parents=True)
    lhotse.CutSet(cuts).to_shar(folder / split, {"recording": "flac"}, per_shard)


def write_parquet(
    folder: Path, split: str, samples: Sequence[Sample], per_shard: int, **options: Any
) -> None:
    """Laid out as Hugging Face's datasets do it."""
    import pyarrow.parquet

    (folder / "data").mkdir(parents=True, exist_ok=True)
    firsts = range(0, len(samples), per_shard)
    for number, first in enumerate(firsts):
        rows = [
            {"audio": {"bytes": path.read_bytes(), "path": path.name}, "sentence": text}
            | {"client_id": speaker, "locale": language}
            for path, text, speaker, language in samples[first : first + per_shard]
        ]
        name = folder / f"data/{split}-{number:05}-of-{len(firsts):05}.parquet"
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist(rows), name, **{"row_group_size": 100} | options
        )
