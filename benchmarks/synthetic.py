"""Audio for the benchmarks that need files: tones that change ten times a second, over a little noise."""

import io
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import soundfile

from earful.batch import FRAME_HOP, FRAME_RATE, SAMPLE_RATE
from earful.cli.main import main as earful
from earful.data.cuts import read_cuts
from earful.data.label_folder import write_labels
from earful.data.manifest import find_manifests
from earful.io import atomic

_WORDS = ["THE", "QUICK", "BROWN", "FOX", "JUMPS", "OVER", "A", "LAZY", "DOG"]
_CLUSTERS = 504
_WORDS_PER_SECOND = 2.7  # As in LibriSpeech.


def write_clip(path: Path, seconds: float, seed: int = 0) -> Path:
    rng = np.random.default_rng(seed)
    pitches = rng.uniform(100, 3000, round(seconds * 10)).repeat(SAMPLE_RATE // 10)
    tones = np.sin(2 * np.pi * pitches.cumsum() / SAMPLE_RATE)
    soundfile.write(path, 0.1 * tones + 0.005 * rng.standard_normal(len(tones)), SAMPLE_RATE)
    return path


def write_corpus(folder: Path, clips: int, shortest: float, longest: float, copies: int = 1) -> Path:
    """Transcribed FLAC files of mixed lengths, with manifests in `folder` and random labels below it."""
    rng = np.random.default_rng(0)
    (folder / "audio").mkdir(parents=True)
    for number, seconds in enumerate(np.linspace(shortest, longest, clips)):
        clip = write_clip(folder / f"{number}.flac", seconds, number)
        for copy in range(copies):
            path = folder / f"audio/{number}-{copy}.flac"
            atomic.link(clip, path)
            words = rng.choice(_WORDS, round(_WORDS_PER_SECOND * seconds))
            path.with_suffix(".txt").write_text(" ".join(words))
    with redirect_stdout(io.StringIO()):
        earful(["prepare", str(folder / "audio"), "--manifest-dir", str(folder)])
    cuts = read_cuts(find_manifests(folder))
    labels = (rng.integers(_CLUSTERS, size=samples // FRAME_HOP) for samples in cuts.samples)
    info = {"num_clusters": _CLUSTERS, "label_rate": FRAME_RATE, "source": {}}
    write_labels(folder / "labels", zip(cuts.ids, labels, strict=True), info)
    return folder
