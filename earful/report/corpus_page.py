"""`earful report MANIFEST_DIR`: the page."""

import base64
import io
import logging
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from earful.audio.bandwidth import NYQUIST, bandwidth
from earful.audio.members import file_of
from earful.audio.reading import UnreadableAudio, read_audio
from earful.batch import SAMPLE_RATE
from earful.data.cuts import describe_duration
from earful.data.splits import LONGEST_UNCUT
from earful.io.ownership import OwnFiles
from earful.prepare.ledger import Notes
from earful.report.chart import Curve, chart, histogram
from earful.report.corpus import UNSPLIT, Draw, Excerpt, Survey, Tallies, Tally, survey_corpus
from earful.report.markup import as_text, document, html_table, without_folders
from earful.runtime.prefetch import prefetch
from earful.runtime.world import Place

logger = logging.getLogger(__name__)

_SECONDS = 8  # Of a clip, whether it is measured or played.
_CLIPS, _REASONS_PLAYED = 3, 8  # With these, the audio takes at most 3 MB.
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
    bandwidth: int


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
        _bandwidth(measures, len(drawn)),
        _kept(survey),
        _left_out(survey),
    ]
    # File names need not be valid Unicode.
    files.write({out.name: document("Earful corpus report", parts).encode(errors="replace")})
    logger.info("Report: %s", out)


def _middle(excerpt: Excerpt) -> tuple[np.ndarray, int] | None:
    """Its audio, and where that starts in its file. `None` if it cannot be read."""
    clip = excerpt.clip
    samples = min(clip.samples, _SECONDS * SAMPLE_RATE)
    start = clip.start + (clip.samples - samples) // 2
    try:
        return (read_audio(clip.path, start, samples, clip.channel), start) if samples else None
    except UnreadableAudio:
        return None


def _measure(excerpt: Excerpt, weight: float) -> _Measure | None:
    found = _middle(excerpt)
    hertz = found and bandwidth(found[0])
    return _Measure(excerpt, weight, hertz) if hertz else None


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
    parts = [
        _largest(title, tallies, total)
        for title, tallies in (("Speaker", survey.speakers), ("Language", survey.languages))
        if any(tallies)
    ]
    sizes = sorted((tally.samples for name, tally in survey.speakers.items() if name), reverse=True)
    if len(sizes) > _ROWS:
        points = [(0, 0.0), *enumerate((np.cumsum(sizes) / total).tolist(), 1)]
        drawing = chart([Curve("Share of the audio", "colour0 valid", points)], "speaker", percent=True)
        parts.append(_figure("Share of the audio, by the number of the most prolific speakers", drawing))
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


def _bandwidth(measures: list[_Measure], drawn: int) -> str:
    if not measures:
        note = "It is not known, as the audio is silent or cannot be read from here."
        return _section("bandwidth", "True bandwidth", note)
    note = (
        f"This is an estimate from up to {_SECONDS} s of each of {len(measures):,} cuts, drawn in proportion "
        "to their duration. It is where the spectrum ends in a cliff, as training reads it at 16 kHz. So "
        "telephone audio shows as such also if it was upsampled."
    )
    if len(measures) < drawn:
        note += f" Another {drawn - len(measures):,} were drawn, and are silent or cannot be read."
    total = sum(each.weight for each in measures)
    classes: dict[str, list[_Measure]] = {name: [] for name in _BANDS}
    for each in measures:
        classes[next(name for name, most in _BANDS.items() if each.bandwidth <= most)].append(each)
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
    note = f"Random cuts, at 16 kHz in MP3. Of a longer one, the middle {_SECONDS} s are played."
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
    found = _middle(excerpt)
    if not found:
        return ""
    audio, start = found
    minutes, seconds = divmod(start // SAMPLE_RATE, 60)
    file = file_of(excerpt.clip.path).rpartition("/")[2]
    facts = f"{_name(file)} at {minutes}:{seconds:02}"
    if len(audio) < excerpt.clip.samples:
        facts += f", {_SECONDS} of {excerpt.clip.samples / SAMPLE_RATE:,.1f} s"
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
