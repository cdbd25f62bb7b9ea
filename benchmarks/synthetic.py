"""Audio for the benchmarks that need files: tones that change ten times a second, over a little noise."""

import io
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import soundfile

from earful.batch import SAMPLE_RATE
from earful.cli.main import main as earful

_WORDS = "THE QUICK BROWN FOX JUMPS OVER A LAZY DOG".split()  # noqa: SIM905
_WORDS_PER_SECOND = 2.7  # As in LibriSpeech.


def write_clip(path: Path, seconds: float, seed: int = 0) -> Path:
    rng = np.random.default_rng(seed)
    pitches = rng.uniform(100, 3000, round(seconds * 10)).repeat(SAMPLE_RATE // 10)
    tones = np.sin(2 * np.pi * pitches.cumsum() / SAMPLE_RATE)
    soundfile.write(path, 0.1 * tones + 0.005 * rng.standard_normal(len(tones)), SAMPLE_RATE)
    return path


def write_corpus(folder: Path, clips: int, shortest: float, longest: float) -> Path:
    """Transcribed FLAC files of mixed lengths, with their manifests in `folder` and their labels below it."""
    rng = np.random.default_rng(0)
    (folder / "audio").mkdir(parents=True)
    for number, seconds in enumerate(np.linspace(shortest, longest, clips)):
        clip = write_clip(folder / f"audio/{number}.flac", seconds, number)
        clip.with_suffix(".txt").write_text(" ".join(rng.choice(_WORDS, round(_WORDS_PER_SECOND * seconds))))
    place = ["--manifest-dir", str(folder)]
    with redirect_stdout(io.StringIO()):
        earful(["prepare", str(folder / "audio"), *place])
        earful(["label", *place, "--label-dir", str(folder / "labels"), "--fit-duration", "100"])
    return folder
