"""Synthesise the bundled sample with flite (Debian: `apt-get install flite`).

The vocabulary is small, so that a tiny recogniser can learn it in minutes. No sentence occurs twice.
"""

import csv
import random
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from earful.audio.reading import read_audio
from earful.batch import SAMPLE_RATE
from earful.prepare.download import SAMPLE_DATA

VOICES = ("awb", "kal16", "rms", "slt")
STRETCHES = (0.85, 1.0, 1.15)
UTTERANCES_PER_VOICE = {"train": 126, "dev": 12, "test": 12}
OPUS_COMPRESSION = 0.965  # About 14 kbit/s, which keeps the whole sample under 3 MB.

WORDS = {
    "who": ["we", "you", "they"],
    "verb": ["find", "bring", "paint", "move", "watch", "keep", "open"],
    "count": ["two", "three", "four", "five", "six", "nine"],
    "colour": ["red", "green", "blue", "yellow", "black", "white"],
    "things": ["boxes", "doors", "chairs", "books", "lamps", "jars"],
    "where": ["near", "under", "behind"],
    "place": ["garden", "window", "river", "table", "bridge"],
    "when": ["today", "again", "slowly", "now"],
}
PATTERNS = (
    "{who} {verb} {count} {colour} {things} {when}",
    "{verb} the {colour} {things} {where} the {place}",
    "{when} {who} {verb} {count} {things} {where} the {place}",
    "please {verb} {count} {colour} {things} {when}",
    "{count} {things} are {where} the {colour} {place}",
)


def new_sentence(rng: random.Random, used: set[str]) -> str:
    while True:
        sentence = rng.choice(PATTERNS).format(**{slot: rng.choice(words) for slot, words in WORDS.items()})
        if sentence not in used:
            used.add(sentence)
            return sentence


def speak(sentence: str, voice: str, stretch: float) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "speech.wav"))
        command = [
            "flite",
            "-voice",
            voice,
            "--setf",
            f"duration_stretch={stretch}",
            "-t",
            sentence,
            "-o",
            path,
        ]
        subprocess.run(command, check=True)
        return read_audio(path)


def main() -> None:
    rng, used = random.Random(0), set[str]()
    SAMPLE_DATA.mkdir(exist_ok=True)
    rows = []
    for voice in VOICES:
        clips, end = [], 0
        for chapter, (split, count) in enumerate(UTTERANCES_PER_VOICE.items(), 1):
            for number in range(count):
                sentence = new_sentence(rng, used)
                clips.append(speak(sentence, voice, STRETCHES[number % len(STRETCHES)]))
                start, end = end, end + len(clips[-1])
                rows.append([f"{voice}-{chapter}-{number:04d}", split, start, end, sentence.upper()])
        options = {"format": "OGG", "subtype": "OPUS", "compression_level": OPUS_COMPRESSION}
        with soundfile.SoundFile(SAMPLE_DATA / f"{voice}.opus", "w", SAMPLE_RATE, 1, **options) as file:
            for clip in clips:
                file.write(clip)
    with (SAMPLE_DATA / "utterances.tsv").open("w", newline="") as table:
        header = ["id", "split", "start", "end", "text"]
        csv.writer(table, delimiter="\t", lineterminator="\n").writerows([header, *rows])


if __name__ == "__main__":
    main()
