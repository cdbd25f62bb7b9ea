"""What the columns of a list mean: the names of Common Voice, NeMo, Hugging Face and their like."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache

from earful.errors import UserError

# Where a list has two columns for one role, the earlier name wins.
NAMES = {
    "path": "audio_filepath file_name path audio audio_path audio_file file_path file wav "
    "wav_filename wav_path wav_file audio_filename",
    "text": "text sentence transcription transcript normalized_text raw_transcription wrd words",
    "speaker": "speaker speaker_id client_id spk_id spk speaker_name",
    "id": "id utt_id utterance_id segment_id",
    "language": "language locale lang",
    "split": "split",
    "start": "offset start start_time begin begin_time",
    "end": "end end_time stop stop_time",
    "duration": "duration dur",
}
TIMES = ("start", "end", "duration")
_UNITS = {"": 1.0, "s": 1.0, "sec": 1.0, "secs": 1.0, "seconds": 1.0, "ms": 1e-3, "milliseconds": 1e-3}
_KNOWN = {
    name.replace("_", "") + unit: (role, rank, seconds)
    for role, names in NAMES.items()
    for rank, name in enumerate(names.split())
    for unit, seconds in (_UNITS.items() if role in TIMES else [("", 1.0)])
}


@cache
def _meaning(name: str) -> tuple[str, int, float] | None:
    return _KNOWN.get(re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold()))


def roles_among(names: Iterable[str]) -> set[str]:
    return {meaning[0] for name in names if (meaning := _meaning(name))}


def unit_of(name: str) -> float:
    """Seconds per unit of a column of times."""
    return (_meaning(name) or ("", 0, 1.0))[2]


@cache
def assign_roles(names: tuple[str, ...]) -> dict[str, str]:
    """role -> the name of its column"""
    ranked: dict[tuple[str, int], str] = {}
    for name in names:
        if meaning := _meaning(name):
            if meaning[:2] in ranked:
                raise UserError(
                    f"both {ranked[meaning[:2]]} and {name} are a column of {meaning[0]}s. Keep one."
                )
            ranked[meaning[:2]] = name
    return {role: name for (role, _), name in sorted(ranked.items(), reverse=True)}
