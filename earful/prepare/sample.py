"""The bundled sample of synthetic speech. local/make_sample.py makes it."""

import csv
import shutil
from functools import cache
from pathlib import Path

import soundfile

from earful.audio.reading import read_audio
from earful.batch import SAMPLE_RATE

PACKED = Path(__file__).with_name("sample_data")


def unpack_sample(folder: Path) -> list[Path]:
    """Write the sample to `folder`/sample in LibriSpeech's layout, and return its splits."""
    root, scratch = folder / "sample", folder / ".sample.unpacking"
    if not root.is_dir():
        shutil.rmtree(scratch, ignore_errors=True)
        audio_of = cache(lambda voice: read_audio(str(PACKED / f"{voice}.opus")))
        with (PACKED / "utterances.tsv").open(newline="") as table:
            for row in csv.DictReader(table, delimiter="\t"):
                voice, chapter, _ = row["id"].split("-")
                place = scratch / row["split"] / voice / chapter
                place.mkdir(parents=True, exist_ok=True)
                audio = audio_of(voice)[int(row["start"]) : int(row["end"])]
                soundfile.write(place / f"{row['id']}.flac", audio.clip(-1, 1), SAMPLE_RATE)
                with (place / f"{voice}-{chapter}.trans.txt").open("a") as transcripts:
                    print(row["id"], row["text"], file=transcripts)
        scratch.rename(root)
    return sorted(path for path in root.iterdir() if path.is_dir())
