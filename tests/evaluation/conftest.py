from types import SimpleNamespace

import numpy as np
import pytest
from kit import write_audio

from earful.cli.main import main
from earful.data.cuts import read_cuts
from earful.evaluation.phones import read_ctm


@pytest.fixture(scope="session")
def tunes(tmp_path_factory):
    """Four speakers, each with a hum of their own, play 8.5 minutes of five tones: the letters and phones."""
    root, rng, listing, ctm = tmp_path_factory.mktemp("tunes"), np.random.default_rng(0), [], []
    for number in range(128):
        tones, frames = rng.integers(1, 5, 40).cumsum() % 5, rng.permutation(np.tile([3, 4, 5, 6, 7], 8))
        pitches = (400 * 1.5**tones).repeat(320 * frames)
        hum = np.sin(2 * np.pi * (4000 + 700 * (number % 4)) * np.arange(len(pitches)) / 16_000)
        audio = 0.2 * np.sin(2 * np.pi * pitches.cumsum() / 16_000) + 0.05 * hum
        write_audio(root / f"tune{number}.wav", audio + 0.01 * rng.standard_normal(len(audio)))
        letters = ["ABCDE"[tone] for tone in tones]
        listing.append(f"tune{number}.wav\t{''.join(letters)}\tspeaker{number % 4}")
        for letter, end, length in zip(letters, frames.cumsum(), frames, strict=True):
            ctm.append(f"tune{number} 1 {(end - length) / 50:.2f} {length / 50:.2f} {letter}")
    (root / "tunes.tsv").write_text("\n".join(["path\ttext\tspeaker", *listing]))
    (root / "phones.ctm").write_text("\n".join(ctm))
    main(["prepare", str(root / "tunes.tsv"), "--manifest-dir", str(root / "manifests")])
    (manifest,) = root.glob("manifests/*.jsonl.gz")
    phones = root / "phones.ctm"
    return SimpleNamespace(
        manifest=manifest, phones=phones, cuts=read_cuts([manifest]), alignments=read_ctm(phones)
    )
