"""Writing audio. libsndfile calls a full disk a "system error" or, in the last block, says nothing."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from earful.io import atomic

_FLAC_CHANNELS = 8


class _File(io.FileIO):
    """Keeps the error of a write, which could not pass through libsndfile."""

    failure: OSError | None = None

    def write(self, content: Any) -> int:
        rest = memoryview(content)
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = error
        return len(content)

    def check(self) -> None:
        if self.failure:
            raise self.failure


@contextmanager
def writing_audio(path: Path, rate: int, channels: int) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends samples, in 16 bits."""
    path.parent.mkdir(parents=True, exist_ok=True)
    format = "FLAC" if channels <= _FLAC_CHANNELS else "W64"
    with atomic.replacing(path) as scratch, _File(scratch, "w+") as file:
        with soundfile.SoundFile(file, "w", rate, channels, "PCM_16", format=format) as encoder:

            def append(samples: np.ndarray) -> None:
                encoder.write(samples.clip(-1, 1))
                file.check()

            yield append
        file.check()
