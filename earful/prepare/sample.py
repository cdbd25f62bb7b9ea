"""The bundled sample of synthetic speech. local/make_sample.py makes it."""

import csv
import shutil
from functools import cache
from pathlib import Path

from earful.audio.reading import read_audio
from earful.audio.writing import writing_audio
from earful.batch import SAMPLE_RATE
from earful.io import atomic, locks

PACKED = Path(__file__).with_name("sample_data")


def unpack_sample(folder: Path) -> list[Path]:
    """Write the sample to `folder`/sample in LibriSpeech's layout, and return its splits."""
    root, scratch = folder / "sample", folder / ".sample.unpacking"
    if not root.is_dir():
        with (
            locks.exclusive(folder / ".sample.lock", "`earful prepare`", "--download-dir"),
            atomic.naming(root),
        ):
            shutil.rmtree(scratch, ignore_errors=True)
            _write(scratch)
            scratch.rename(root)
    return sorted(path for path in root.iterdir() if path.is_dir())


def _write(root: Path) -> None:
    audio_of = cache(lambda voice: read_audio(str(PACKED / f"{voice}.opus")))
    with (PACKED / "utterances.tsv").open(newline="") as table:
        for row in csv.DictReader(table, delimiter="\t"):
            voice, chapter, _ = row["id"].split("-")
            place = root / row["split"] / voice / chapter
            with writing_audio(place / f"{row['id']}.flac", SAMPLE_RATE, 1) as append:
                append(audio_of(voice)[int(row["start"]) : int(row["end"])])
            with (place / f"{voice}-{chapter}.trans.txt").open("a") as transcripts:
                print(row["id"], row["text"], file=transcripts)
