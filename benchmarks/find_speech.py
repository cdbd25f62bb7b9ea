"""What `earful prepare` keeps of recordings that are half speech: `python -m benchmarks.find_speech FOLDER`.

FOLDER has LibriSpeech's utterances, at any depth. With --hours, the command's cost is measured instead.
"""

import argparse
import io
import tempfile
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.broadcast import Part, Rng, at_level, music, noise, programme
from benchmarks.scale import measure
from earful.audio.reading import read_audio
from earful.batch import SAMPLE_RATE
from earful.cli.main import main as earful
from earful.data.manifest import find_manifests, read_manifest_cuts

_AROUND_SPEECH = SAMPLE_RATE // 4  # What is kept of this does not count as non-speech.


def _with_noise(decibels: float) -> Callable[[Rng, Part], np.ndarray]:
    return lambda rng, part: part.audio + at_level(noise(rng, len(part.audio)), -decibels)


def _over_music(rng: Rng, part: Part) -> np.ndarray:
    return part.audio + at_level(music(rng, len(part.audio)), -10) if part.kind == "speech" else part.audio


def _in_telephone_band(rng: Rng, part: Part) -> np.ndarray:
    size = 1 << len(part.audio).bit_length()
    hertz = np.fft.rfftfreq(size, 1 / SAMPLE_RATE)
    return np.fft.irfft(np.fft.rfft(part.audio, size) * ((hertz > 300) & (hertz < 3400)))[: len(part.audio)]


CONDITIONS: dict[str, Callable[[Rng, Part], np.ndarray]] = {
    "clean": lambda rng, part: part.audio,
    "noise at 10 dB SNR": _with_noise(10),
    "noise at 0 dB SNR": _with_noise(0),
    "speech over music, at 10 dB": _over_music,
    "telephone band": _in_telephone_band,
    "40 dB quieter": lambda rng, part: part.audio / 100,
    "half of the parts 40 dB quieter": lambda rng, part: part.audio / rng.choice([1, 100]),
}


def parts_from(folder: Path) -> Iterator[Part]:
    rng = np.random.default_rng(0)
    paths = sorted(str(path) for path in folder.rglob("*") if path.suffix in (".flac", ".opus"))
    return programme(rng, map(read_audio, rng.permutation(paths).tolist()))


def kept_of(audio: np.ndarray, *flags: str) -> np.ndarray:
    """Whether each sample is in a cut."""
    kept = np.zeros(len(audio), bool)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        soundfile.write(f"{folder}/show.flac", audio.clip(-1, 1), SAMPLE_RATE)
        earful(["prepare", folder, "--manifest-dir", f"{folder}/manifests", *flags])
        for cut in read_manifest_cuts(*find_manifests(Path(folder, "manifests"))):
            kept[cut.start : cut.start + cut.samples] = True
    return kept


def accuracy(folder: Path) -> None:
    parts = list(parts_from(folder))
    is_speech = np.concatenate([np.full(len(part.audio), part.kind == "speech") for part in parts])
    is_other = ~is_speech
    for edge in np.flatnonzero(np.diff(is_speech)):
        is_other[max(0, edge - _AROUND_SPEECH) : edge + _AROUND_SPEECH] = False
    print(f"{len(is_speech) / SAMPLE_RATE / 60:.0f} min, of which {is_speech.mean():.0%} is speech.")
    print(f"{'':<36}{'non-speech in the cuts':>24}{'speech lost':>14}")

    def report(title: str, condition: str, *flags: str) -> None:
        rng = np.random.default_rng(1)
        kept = kept_of(np.concatenate([CONDITIONS[condition](rng, part) for part in parts]), *flags)
        print(f"{title:<36}{is_other[kept].mean():>24.1%}{1 - kept[is_speech].mean():>14.1%}", flush=True)

    report("clean, --keep-non-speech 1", "clean", "--keep-non-speech", "1")
    for condition in CONDITIONS:
        report(condition, condition)


def cost(folder: Path, hours: float) -> None:
    """Of one recording, in which no utterance is repeated."""
    with tempfile.TemporaryDirectory() as scratch:
        with soundfile.SoundFile(f"{scratch}/show.flac", "w", SAMPLE_RATE, 1) as file:
            left = round(hours * 3600 * SAMPLE_RATE)
            for part in parts_from(folder):
                file.write(part.audio[:left].clip(-1, 1))
                left -= len(part.audio)
                if left <= 0:
                    break
            else:
                raise SystemExit(f"{folder} has too little speech for {hours:g} h.")
        measure(f"prepare, {hours:g} h", "prepare", scratch, "--manifest-dir", f"{scratch}/manifests")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--hours", type=float, nargs="+", help="the lengths of the recordings to time")
    arguments = parser.parse_args()
    for hours in arguments.hours or ():
        cost(arguments.folder, hours)
    if not arguments.hours:
        accuracy(arguments.folder)


if __name__ == "__main__":
    main()
