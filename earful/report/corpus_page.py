"""`earful report MANIFEST_DIR`: the page."""

import base64
import io
import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from earful.audio.bandwidth import NYQUIST, bandwidth
from earful.audio.members import file_of
from earful.audio.reading import Clip
from earful.audio.voice_activity import detect
from earful.batch import FRAME_HOP, SAMPLE_RATE
from earful.data.cuts import describe_duration
from earful.data.splits import LONGEST_UNCUT
from earful.errors import UserError
from earful.io.ownership import OwnFiles
from earful.prepare.ledger import Notes
from earful.prepare.speech import NOT_SPEECH
from earful.report.chart import Curve, chart, histogram
from earful.report.corpus import UNSPLIT, Draw, Excerpt, Survey, Tallies, Tally, survey_corpus
from earful.report.markup import as_text, document, html_table, without_folders
from earful.runtime.prefetch import prefetch
from earful.runtime.world import Place

logger = logging.getLogger(__name__)

_SECONDS, _SECONDS_WITH_TEXT = 8, 20  # Of a clip. One with a transcript should be heard whole.
_CLIPS, _REASONS_PLAYED = 3, 8  # With these, the audio takes under 6 MB.
_ROWS = 12  # Of a table. One more has the rest.
_NAME, _TEXT = 80, 300  # Characters
_QUIET = 0.05  # A clip with a lower peak is amplified.
_COLUMNS = ("Audio", "Share", "Cuts", "Transcribed", "Automatic")
_SPLITS = ("train", "dev", "test", UNSPLIT)
# The highest bandwidth of each class, in Hz.
_BANDS = {
    "telephone band, up to 4.5 kHz": 4500,
    "reduced band, 4.5 to 7 kHz": 6999,
    "full band, 7 kHz or more": NYQUIST,
}


class _Measure(NamedTuple):
    excerpt: Excerpt
    weight: float  # The samples of the corpus that it stands for.
    bandwidth: int | None  # `None` for silence.
    speech: float  # A share.


def write_corpus_report(manifests: list[Path], out: Path | None = None) -> None:
    out = out or manifests[0].with_name("report.html")
    files = OwnFiles(out.parent, "--out")
    files.check([out.name])
    survey = survey_corpus(manifests)
    drawn = survey.measured.weighted()
    measures = list(filter(None, prefetch(lambda each: _measure(*each), drawn, Place().cores())))
    parts = [
        _overview(survey),
        _splits(survey),
        _speakers_and_languages(survey),
        _durations(survey),
        _speech(measures, len(drawn), survey),
        _bandwidth(measures),
        _kept(survey),
        _left_out(survey),
    ]
    # File names need not be valid Unicode.
    files.write({out.name: document("Earful corpus report", parts).encode(errors="replace")})
    logger.info("Report: %s", out)


def _middle(clip: Clip, seconds: int = _SECONDS) -> Clip:
    samples = min(clip.samples, seconds * SAMPLE_RATE)
    return replace(clip, samples=samples, start=clip.start + (clip.samples - samples) // 2)


def _read(clip: Clip) -> np.ndarray | None:
    """`None` if it cannot be read, or has no whole frame."""
    try:
        return clip.read() if clip.samples >= FRAME_HOP else None
    except UserError:
        return None


def _measure(excerpt: Excerpt, weight: float) -> _Measure | None:
    clip = _middle(excerpt.clip)
    audio = _read(clip)
    if audio is None:
        return None
    return _Measure(excerpt, weight, bandwidth(audio), float(detect(clip).is_speech.mean()))


def _duration(samples: float) -> str:
    seconds = samples / SAMPLE_RATE
    return f"{seconds:.1f} s" if seconds < 60 else describe_duration(seconds)


def _share(part: float, whole: float) -> str:
    share = part / whole if whole else 0
    return f'<span class="bar colour0" style="--share: {share:.1%}"></span>{share:.1%}'


def _name(text: str) -> str:
    """Other tools make ids and speakers of paths. `bdi` keeps a script's direction within the name."""
    return f"<bdi class=text>{without_folders(text, _NAME)}</bdi>"


def _section(id: str, title: str, note: str, *parts: str) -> str:
    return f"<section id={id} class=corpus><h2>{title}</h2><p class=note>{note}</p>{''.join(parts)}</section>"


def _overview(survey: Survey) -> str:
    known = {"speakers": survey.speakers, "languages": survey.languages}
    counts = "".join(f" Known {kind}: {len(names.keys() - {''}):,}." for kind, names in known.items())
    problems = (
        f'<p class="text watch">{without_folders(problem, _TEXT)}</p>' for problem in survey.problems[:_ROWS]
    )
    return (
        f"<p>{_duration(sum(survey.lengths))} in {len(survey.lengths):,} cuts.{counts}</p>{''.join(problems)}"
    )


def _cells(tally: Tally, total: int) -> list[str]:
    amounts = (_duration(samples) if samples else "" for samples in (tally.transcribed, tally.automatic))
    return [_duration(tally.samples), _share(tally.samples, total), f"{tally.cuts:,}", *amounts]


def _largest(title: str, tallies: Tallies, total: int) -> str:
    """A table of the names with the most audio."""
    names = sorted(tallies, key=lambda name: (-tallies[name].samples, name))
    rows = [
        [_name(name) if name else "<i>unknown</i>", *_cells(tallies[name], total)] for name in names[:_ROWS]
    ]
    if rest := names[_ROWS:]:
        rows.append(
            [f"<i>{len(rest):,} more</i>", *_cells(sum(map(tallies.__getitem__, rest), Tally()), total)]
        )
    return html_table([title, *_COLUMNS], rows)


def _splits(survey: Survey) -> str:
    total = sum(survey.lengths)
    trained = survey.speakers_of["train"]
    rows = []
    for split in filter(survey.splits.__contains__, _SPLITS):
        speakers = survey.speakers_of[split]
        known = len(speakers & trained) if split != "train" else 0
        count = f"{len(speakers):,}" + (f", of whom {known:,} also in train" if known else "")
        rows.append([split, *_cells(survey.splits[split], total), count if speakers else "unknown"])
    note = (
        "Automatic transcripts are a recogniser's, and are never scored against. Audio that several "
        "manifests of a split list counts once, except in the table of manifests."
    )
    tables = html_table(["Split", *_COLUMNS, "Speakers"], rows), _largest("Manifest", survey.manifests, total)
    return _section("splits", "Splits", note, *tables)


def _speakers_and_languages(survey: Survey) -> str:
    total = sum(survey.lengths)
    parts = [_largest("Speaker", survey.speakers, total)] if any(survey.speakers) else []
    sizes = sorted((tally.samples for name, tally in survey.speakers.items() if name), reverse=True)
    if len(sizes) > _ROWS:
        points = [(0, 0.0), *enumerate((np.cumsum(sizes) / total).tolist(), 1)]
        drawing = chart([Curve("Share of the audio", "colour0 valid", points)], "speaker", percent=True)
        parts.append(_figure("Share of the audio, by the number of the most prolific speakers", drawing))
    if any(survey.languages):
        parts.append(_largest("Language", survey.languages, total))
    note = "Those with the most audio come first." if parts else "The manifests name none."
    return _section("speakers", "Speakers and languages", note, *parts)


def _figure(caption: str, drawing: str) -> str:
    return f"<div class=charts><figure><figcaption>{caption}</figcaption>{drawing}</figure></div>"


def _durations(survey: Survey) -> str:
    seconds = np.frombuffer(survey.lengths, np.int64) / SAMPLE_RATE
    shortest, low, median, high, longest = np.quantile(seconds, [0, 0.05, 0.5, 0.95, 1])
    note = (
        f"{shortest:,.1f} to {longest:,.1f} s. The median is {median:,.1f} s, and 90% of the cuts lie within "
        f"{low:,.1f} to {high:,.1f} s."
    )
    if longest > LONGEST_UNCUT:
        note += f" The last bar has all cuts of over {LONGEST_UNCUT:g} s."
    step = 1.0 if longest > 10 else 0.25
    bins = np.ceil(seconds.clip(step, LONGEST_UNCUT + step) / step).astype(int) - 1
    drawing = histogram(np.bincount(bins, seconds) / seconds.sum(), step, "s")
    return _section(
        "durations", "Durations", note, _figure("Share of the audio, by seconds per cut", drawing)
    )


def _speech(measures: list[_Measure], drawn: int, survey: Survey) -> str:
    if not measures:
        return _section("speech", "Speech", "Its share is not known, as the audio cannot be read from here.")
    note = (
        f"An estimate from up to {_SECONDS} s of each of {len(measures):,} cuts, drawn in proportion to "
        "their duration. The voice activity detector counts pauses of up to 2 s as speech."
    )
    if len(measures) < drawn:
        note += f" Another {drawn - len(measures):,} were drawn, and cannot be read from here."
    share = np.average([each.speech for each in measures], weights=[each.weight for each in measures])
    rows = [["In the cuts", _share(share, 1)]]
    if lost := survey.left_out[NOT_SPEECH]:
        kept = sum(survey.lengths)
        rows.append(["With the non-speech that was left out", _share(share * kept, kept + lost)])
    doubtful = sorted((each for each in measures if each.speech < 0.5), key=lambda each: each.speech)
    players = _players("cuts with the least speech", (each.excerpt for each in doubtful)) if doubtful else ""
    return _section("speech", "Speech", note, html_table(["Audio", "Share of speech"], rows), players)


def _bandwidth(measures: list[_Measure]) -> str:
    measures = [each for each in measures if each.bandwidth]
    if not measures:
        return _section("bandwidth", "True bandwidth", "It is not known, for lack of audio with any sound.")
    note = (
        "An estimate from the same sample of cuts. It is where the spectrum ends in a cliff, so telephone "
        "audio shows as such also if it was upsampled."
    )
    total = sum(each.weight for each in measures)
    classes: dict[str, list[_Measure]] = {name: [] for name in _BANDS}
    for each in measures:
        classes[next(name for name, most in _BANDS.items() if (each.bandwidth or 0) <= most)].append(each)
    rows = [
        [name, _share(sum(each.weight for each in own), total), f"{len(own):,}"]
        for name, own in classes.items()
    ]
    narrow = list(classes.items())[:-1]
    players = (_players(name, (each.excerpt for each in own)) for name, own in narrow if own)
    table = html_table(["Band", "Share of the audio", "Cuts measured"], rows)
    return _section("bandwidth", "True bandwidth", note, table, *players)


def _kept(survey: Survey) -> str:
    kinds = {split: survey.kept[split] for split in _SPLITS if split in survey.kept}
    if survey.automatic.weighted():
        kinds["with an automatic transcript"] = survey.automatic
    note = "Random cuts, at 16 kHz in MP3. Of a long one, the middle is played."
    return _section("kept", "Kept", note, *(_players(kind, _excerpts(draw)) for kind, draw in kinds.items()))


def _left_out(survey: Survey) -> str:
    if not survey.has_ledger:
        return _section("dropped", "Left out", "Only <code>earful prepare</code> records that.")
    total = sum(survey.lengths) + survey.left_out.total()
    reasons = survey.left_out.most_common()
    rows = [
        [_name(reason), _duration(samples), _share(samples, total), f"{survey.stretches[reason]:,}"]
        for reason, samples in reasons
    ]
    parts = [html_table(["Reason", "Audio", "Share", "Stretches"], rows)] if rows else []
    parts += (_players(_name(why), _excerpts(survey.dropped[why])) for why, _ in reasons[:_REASONS_PLAYED])
    parts += [_notes("Rejected", survey.rejected), _notes("Repaired", survey.repaired)]
    note = "No stretch of usable audio is recorded as left out."
    if rows:
        note = f"{_duration(survey.left_out.total())} of {_duration(total)} of usable audio is in no cut."
    return _section("dropped", "Left out", note, *parts)


def _notes(title: str, notes: Notes) -> str:
    paths = defaultdict(list)
    for path, reason in notes:
        paths[reason.partition(" (")[0]].append(path)
    rows = [
        [
            f"<span class=text>{without_folders(reason, _TEXT)}</span>",
            f"{len(own):,}",
            ", ".join(map(_name, dict.fromkeys(map(file_of, own[:_CLIPS])))),
        ]
        for reason, own in sorted(paths.items(), key=lambda each: -len(each[1]))[:_ROWS]
    ]
    heading = f"<h3>{title}: {len(notes):,}</h3>"
    where = f"<p class=note>{title.lower()}.tsv, beside the manifests, lists them all.</p>"
    return heading + where + html_table(["Reason", "Entries", "Such as"], rows) if rows else heading


def _excerpts(draw: Draw) -> list[Excerpt]:
    return [excerpt for excerpt, _ in draw.weighted()]


def _players(kind: str, excerpts: Iterable[Excerpt]) -> str:
    players = "".join(islice(filter(None, map(_player, excerpts)), _CLIPS))
    players = players or "<p class=note>The audio cannot be read from here.</p>"
    return f"<h3>{kind}</h3><div class=charts>{players}</div>"


def _player(excerpt: Excerpt) -> str:
    clip = _middle(excerpt.clip, _SECONDS_WITH_TEXT if excerpt.text else _SECONDS)
    audio = _read(clip)
    if audio is None:
        return ""
    minutes, seconds = divmod(clip.start // SAMPLE_RATE, 60)
    file = file_of(excerpt.clip.path).rpartition("/")[2]
    facts = f"{_name(file)} at {minutes}:{seconds:02}"
    if len(audio) < excerpt.clip.samples:
        facts += f", {len(audio) // SAMPLE_RATE} of {excerpt.clip.samples / SAMPLE_RATE:,.1f} s"
    peak = np.abs(audio).max()
    if 0 < peak < _QUIET:
        decibels = min(60, round(20 * np.log10(0.5 / peak)))
        audio = audio * 10 ** (decibels / 20)
        facts += f", amplified by {decibels} dB"
    mp3 = io.BytesIO()
    quality = {"bitrate_mode": "CONSTANT", "compression_level": 0.75}  # 48 kbit/s
    soundfile.write(mp3, audio.clip(-1, 1), SAMPLE_RATE, format="MP3", **quality)
    source = f"data:audio/mpeg;base64,{base64.b64encode(mp3.getvalue()).decode()}"
    text = f"<p class=text dir=auto>{as_text(excerpt.text, _TEXT)}</p>" if excerpt.text else ""
    name = f"{_name(excerpt.name)}: " if excerpt.name and excerpt.name != file.rpartition(".")[0] else ""
    return f'<figure><audio controls src="{source}"></audio><p class=note>{name}{facts}</p>{text}</figure>'
