"""Keeping once the audio that a corpus's training cuts repeat.

The cuts are put in order, and each loses what an earlier one has. So the first copy always stays.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from earful.audio.names import is_lossless
from earful.batch import FRAME_HOP, SAMPLE_RATE
from earful.data.fingerprints import Fingerprints, fingerprint_key
from earful.data.manifest import Cut
from earful.data.split_rule import is_train
from earful.io.identity import digest_of
from earful.prepare.audit import SHORTEST_PIECE, extent_of
from earful.prepare.leaks import left_out
from earful.prepare.ledger import Ledger
from earful.prepare.manifests import as_cut
from earful.prepare.naming import Piece
from earful.prepare.repeat_search import Repeat, RepeatSearch, Stretch
from earful.runtime.pool import WorkerPool

logger = logging.getLogger(__name__)

REPEATS_TRAINING = "it repeats other training audio, which is kept once"

_LEAST_REPEAT = 10 * SAMPLE_RATE  # For which a cut is shortened. A jingle is shorter.
_LONGEST_GAP = 3 * SAMPLE_RATE  # Within one repeat: a pause between two cuts, or a codec's error.
_SHORTEST_REST = SHORTEST_PIECE * FRAME_HOP


class _Entry(NamedTuple):
    piece: Piece
    cut: Cut
    fingerprint: str

    @property
    def key(self) -> str:
        """It stands for the audio, whatever the file's place and the cut's id."""
        return digest_of([*_audio_of(self.cut), self.fingerprint])


def without_repeats(
    splits: Mapping[str, list[Piece]],
    before: Mapping[str, list[Cut]],
    packed: Collection[str],
    fingerprints: Fingerprints,
    ledger: Ledger,
    pool: WorkerPool,
) -> dict[str, list[Piece]]:
    """Notes in the ledger what is left out. The cuts `before` stay, and so do those at the `packed` paths."""
    training = [piece for split in splits if is_train(split) for piece in splits[split]]
    transcribed = {piece.id for piece in training if piece.text is not None}
    if all(piece.id in transcribed or piece.utterance.path in packed for piece in training):
        return dict(splits)
    entries = []
    for piece in sorted({piece.id: piece for piece in training}.values(), key=_preference):
        cut = as_cut(piece)
        if fingerprint := fingerprints.get(fingerprint_key(cut)):
            entries.append(_Entry(piece, cut, fingerprint))
    listed = {cut.id: cut for split in before if is_train(split) for cut in before[split]}
    staying = _still_listed(entries, listed) | transcribed
    staying.update(piece.id for piece in training if piece.utterance.path in packed)
    recordings = {cut.recording for cut in listed.values()}
    entries.sort(key=lambda entry: (entry.cut.id not in staying, entry.cut.recording not in recordings))
    losses = _losses(entries, staying, ledger, pool)

    kept: dict[str, list[Piece]] = defaultdict(list)
    notes = []
    for split, pieces in splits.items():
        for piece in pieces:
            if not is_train(split) or piece.id not in losses:
                kept[split].append(piece)
                continue
            stretches, source = losses[piece.id]
            kept[split] += _rests(piece, stretches)
            for start, end in stretches:
                times = f"from {start / SAMPLE_RATE:.1f} to {end / SAMPLE_RATE:.1f} s"
                details = f"{piece.id}, {times}, repeats {source.id} of {source.utterance.path}"
                notes.append((piece.utterance.path, f"{REPEATS_TRAINING} ({details})"))
                ledger.left_out.append(left_out(piece, start, end - start, REPEATS_TRAINING))
    ledger.rejected = [*ledger.rejected, *notes]
    if notes:
        logger.info("Audio that is repeated is kept once. If the copies are meant, give --keep-repeats 1.")
    return {split: pieces for split, pieces in kept.items() if pieces}


def _losses(
    entries: list[_Entry], staying: set[str], ledger: Ledger, pool: WorkerPool
) -> dict[str, tuple[list[Stretch], Piece]]:
    """By id, the stretches that a piece loses, and an earlier piece that has their audio."""
    losses = {}
    firsts: dict[str, _Entry] = {}  # Of those with the very same samples, which need no comparing.
    for entry in entries:
        first = firsts.setdefault(entry.key, entry)
        if first is not entry and entry.cut.id not in staying:
            losses[entry.cut.id] = [_stretch_of(entry.cut)], first.piece

    # An earlier decision holds while the audio that it relies on is there. Each follows those it relies on.
    decided, ledger.repeats = ledger.repeats, {}
    settled = {key: entry for key, entry in firsts.items() if entry.cut.id in staying}
    for key, (stretches, sources) in decided.items():
        if key in firsts and key not in settled and all(source in settled for source in sources):
            settled[key] = firsts[key]
            ledger.repeats[key] = stretches, sources
    if len(settled) < len(firsts):
        ledger.repeats |= _search(settled | firsts, len(settled), ledger, pool)
    for key, (stretches, sources) in ledger.repeats.items():
        losses[firsts[key].cut.id] = [(start, end) for start, end in stretches], firsts[sources[0]].piece
    return losses


def _preference(piece: Piece) -> tuple[bool, bool, int]:
    """The pieces of a long recording with a transcript come first, then originals, then long recordings."""
    return not piece.utterance.text, not is_lossless(piece.utterance.path), -piece.facts.samples


def _audio_of(cut: Cut) -> tuple[str, int, int, int]:
    return cut.checksum, cut.channel, cut.start, cut.samples


def _stretch_of(cut: Cut | Piece) -> Stretch:
    return cut.start, cut.start + cut.samples


def _still_listed(entries: list[_Entry], cuts: Mapping[str, Cut]) -> set[str]:
    """The ids that those earlier cuts have now. A new file may change an id, and a move a path."""
    paths = {cut.path for cut in cuts.values()}
    places = Counter(map(_audio_of, cuts.values()))
    listed = {id for id, cut in cuts.items() if not cut.checksum}  # Older manifests have none.
    for _, cut, _ in sorted(entries, key=lambda each: (each.cut.id not in cuts, each.cut.path not in paths)):
        if places[_audio_of(cut)] > 0:
            places[_audio_of(cut)] -= 1
            listed.add(cut.id)
    return listed


def _search(
    entries: dict[str, _Entry], first: int, ledger: Ledger, pool: WorkerPool
) -> dict[str, tuple[list[Stretch], list[str]]]:
    """For the entries from number `first` on: by key, what they lose, and the keys of those that have it."""
    keys, (pieces, cuts, fingerprints) = list(entries), zip(*entries.values(), strict=True)
    repeats = RepeatSearch(cuts, fingerprints).repeats(first, ledger.journal_of("repeats"), pool)
    long = _long_stretches(cuts, repeats)
    losses = {}
    for number, (stretches, sources) in repeats.items():
        whole = _stretch_of(cuts[number])
        if stretches != [whole]:
            stretches = [] if _is_given_segment(pieces[number]) else _sparing(long[number], whole)
        if stretches:
            losses[keys[number]] = stretches, [keys[source] for source in sources]
    return losses


def _is_given_segment(piece: Piece) -> bool:
    return bool(piece.utterance.span) and extent_of(piece.utterance, piece.facts) == _stretch_of(piece)


def _long_stretches(cuts: tuple[Cut, ...], repeats: Mapping[int, Repeat]) -> dict[int, list[Stretch]]:
    """By cut, those that are part of a long repeat. That may run through several cuts of a recording."""
    chains: list[list[tuple[int, Stretch]]] = []
    reach: tuple[str, int, int] | None = None  # Up to where the last chain can be continued.
    for number in sorted(repeats, key=lambda each: (cuts[each].path, cuts[each].channel, cuts[each].start)):
        cut = cuts[number]
        for start, end in repeats[number].stretches:
            if not reach or (cut.path, cut.channel, start) > reach:
                chains.append([])
            chains[-1].append((number, (start, end)))
            reach = cut.path, cut.channel, end + _LONGEST_GAP
    long = defaultdict(list)
    for links in chains:
        if sum(end - start for _, (start, end) in links) >= _LEAST_REPEAT:
            for number, stretch in links:
                long[number].append(stretch)
    return long


def _sparing(stretches: list[Stretch], whole: Stretch) -> list[Stretch]:
    """Shortened, so that what they leave of a cut is long enough to be trained on."""
    spared = []
    previous = whole[0]
    for start, end in stretches:
        if start > whole[0]:
            start = max(start, previous + _SHORTEST_REST)
        if end < whole[1]:
            end = min(end, whole[1] - _SHORTEST_REST)
        if start < end:
            spared.append((start, end))
            previous = end
    return spared


def _rests(piece: Piece, stretches: list[Stretch]) -> Iterator[Piece]:
    """Labels are stored by id, so a shortened cut gets one of its own."""
    first, last = _stretch_of(piece)
    for (_, start), (end, _) in pairwise([(first, first), *stretches, (last, last)]):
        if start < end:
            id = f"{piece.id}-{digest_of([piece.facts.checksum, start, end])[:8]}"
            yield replace(piece, id=id, start=start, samples=end - start)
