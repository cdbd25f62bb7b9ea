"""Names of audio files: which suffixes count as audio, and the ids of files that have no manifest."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

# The most usual come first. Headerless formats are absent, as nothing states their rate.
_AUDIO = """
wav flac mp3 ogg opus sph m4a oga wave aiff aif aifc afc au snd caf w64 rf64 bwf nist m4b m4r weba mka aac
adts wma amr awb 3ga gsm spx mp2 m2a mpa mpga ac3 eac3 ec3 dts thd mlp ape wv tta tak mpc shn voc sox ircam
ra oma aa3 dss qcp dsf dff wv1 wv2
"""
_VIDEO = """
mp4 m4v mov qt mkv mk3d webm avi divx wmv asf flv f4v 3gp 3g2 3gpp ts mts m2ts m2t mpg mpeg vob ogv ogm ogx
mxf nut rm rmvb dv wtv ismv isma
"""
AUDIO_SUFFIXES = tuple(f".{suffix}" for suffix in (_AUDIO + _VIDEO).split())


def ids_of_paths(paths: Sequence[str]) -> list[str]:
    """A file's stem, or its path where stems repeat."""
    stems = Counter(Path(path).stem for path in set(paths))
    return [Path(path).stem if stems[Path(path).stem] == 1 else str(Path(path)) for path in paths]


def file_name(id: str, suffix: str) -> str:
    return "".join(quote(letter, safe="") if letter in "/%" else letter for letter in id) + f".{suffix}"


def is_lossless(path: str) -> bool:
    """By its name. Of two copies, such a file is likely the original."""
    return path.lower().endswith((".wav", ".flac"))
