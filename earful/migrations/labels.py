"""info.json of the labels of e242c7c, which knew their audio by the files' sizes and times."""

from collections.abc import Iterable
from typing import Any

from earful.io.identity import Stamp, digest_of

Stored = dict[str, Any]


def upgrade(info: Stored, audio_digest: str, stamps: Iterable[Stamp | None]) -> Stored:
    """If the files that have these `stamps` are untouched since, the labels are of this `audio_digest`."""
    source = info.get("source", {})
    if source.get("audio") in (None, audio_digest):
        return info
    if source["audio"] != digest_of(stamp and stamp[:2] for stamp in stamps):
        return info
    return info | {"source": source | {"audio": audio_digest}}
