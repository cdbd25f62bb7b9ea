"""Writing lhotse cut manifests."""

import gzip
import json
from collections.abc import Iterable
from pathlib import Path

from lhotse import AudioSource, Recording, SupervisionSegment
from lhotse.cut import Cut

from earful import atomic
from earful.corpora.audit import AudioFacts
from earful.corpora.corpus import Utterance


def write_manifest(path: Path, utterances: Iterable[tuple[Utterance, AudioFacts]]) -> None:
    with atomic.replacing(path) as scratch, gzip.open(scratch, "wt", encoding="utf-8") as lines:
        for utterance, facts in utterances:
            print(json.dumps(_cut(utterance, facts).to_dict()), file=lines)


def _cut(utterance: Utterance, facts: AudioFacts) -> Cut:
    source = AudioSource("file", list(range(facts.channels)), str(utterance.path))
    cut = Recording(utterance.id, [source], facts.rate, facts.frames, facts.frames / facts.rate).to_cut()
    cut.supervisions = [
        SupervisionSegment(
            cut.id, cut.id, 0, cut.duration, cut.channel, text=utterance.text, speaker=utterance.speaker
        )
    ]
    return cut
