"""What the columns of a list mean: the names of Common Voice, NeMo, Hugging Face and their like."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import cache

from earful.errors import UserError

# Where a list has two columns for one role, the earlier name wins.
NAMES = {
    "path": "audio_filepath file_name path audio audio_path audio_file file_path file wav "
    "wav_filename wav_path wav_file audio_filename",
    "text": "text sentence transcription transcript normalized_text raw_transcription wrd words "
    "text_normalized normalized_transcription normalized_transcript text_original original_text raw_text "
    "annotation",
    "speaker": "speaker speaker_id client_id spk_id spk speaker_name",
    "id": "id utt_id utterance_id segment_id",
    "language": "language locale lang",
    "split": "split data_split split_name",
    "subset": "subset set partition",  # These may hold splits, or something else.
    "channel": "channel channel_id channel_selector",
    "start": "offset start start_time begin begin_time tmin",
    "end": "end end_time stop stop_time tmax",
    "duration": "duration dur",
}
TIMES = ("start", "end", "duration")
_UNITS = {
    **dict.fromkeys(["", "s", "sec", "secs", "seconds"], 1.0),
    **dict.fromkeys(["ms", "milliseconds"], 1e-3),
}
_ELAN_UNITS = {"ssmsec": 1.0, "hhmmssms": 1.0, "msec": 1e-3}  # An export may have each time in all of them.
_KNOWN = {
    name.replace("_", "") + unit: (role, rank, seconds)
    for role, names in NAMES.items()
    for rank, name in enumerate(names.split())
    for unit, seconds in (_UNITS.items() if role in TIMES else [("", 1.0)])
} | {
    name + unit: (role, len(NAMES[role].split()) + rank, seconds)
    for role, name in zip(TIMES, ["begintime", "endtime", "duration"], strict=True)
    for rank, (unit, seconds) in enumerate(_ELAN_UNITS.items())
}


@cache
def _meaning(name: str) -> tuple[str, int, float] | None:
    return _KNOWN.get(re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold()))


def roles_among(names: Iterable[str]) -> set[str]:
    return {meaning[0] for name in names if (meaning := _meaning(name))}


def names_audio(roles: Collection[str]) -> bool:
    """Without a column of paths, the ids are the files' names."""
    return "path" in roles or ("id" in roles and ("text" in roles or "split" in roles))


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
