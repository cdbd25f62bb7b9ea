"""`earful prepare`: read the sources, check their audio, write their manifests."""

import codecs
import hashlib
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from earful.config import Settings, setting
from earful.data.manifest import find_manifests, parse_cut, read_manifest
from earful.errors import UserError
from earful.prepare.auditor import Auditor, Finding
from earful.prepare.corpus import NO_AUDIO, Corpus
from earful.prepare.download import DEFAULT_MIRROR, DOWNLOADS, download_corpus
from earful.prepare.ledger import Ledger
from earful.prepare.librispeech import read_librispeech
from earful.prepare.manifests import finetuning_subsets, pieces_by_split, write_manifest
from earful.prepare.sample import unpack_sample
from earful.prepare.sources import join, read_source
from earful.prepare.summary import by_reason, describe_split, rejections, repairs, review_folder
from earful.text.files import TextReader

logger = logging.getLogger(__name__)

_NAMED = ("sample", *DOWNLOADS)
_COPIES = "converted"


@dataclass(frozen=True)
class PrepareConfig(Settings):
    """Preparing"""

    manifest_dir: Path = setting(Path("data/manifests"), "where the manifests go")
    audio_root: Path | None = setting(None, "where a list's relative paths start; none: found near the list")
    encoding: str | None = setting(None, "of text files that are not Unicode, as in cp1250; none: guessed")
    allow_commands: bool = setting(False, "run the shell commands in a wav.scp or a manifest")
    min_usable: float = setting(0.2, "fail if a smaller share of a source is usable", at_least=0, at_most=1)
    num_workers: int | None = setting(None, "threads that decode; none: one per core, up to 16", at_least=1)
    download_dir: Path | None = setting(None, "for archives and their audio; none: MANIFEST_DIR/download")
    mirror: str | None = setting(None, f"a server in place of {DEFAULT_MIRROR}")

    def check(self) -> None:
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise UserError(f"--encoding {self.encoding} is unknown. Give one such as cp1252.") from None
        if self.audio_root and not self.audio_root.is_dir():
            raise UserError(f"--audio-root {self.audio_root} is not a folder. Check the path.")


def prepare(sources: Sequence[str], config: PrepareConfig) -> None:
    """All sources are read before any audio is, so that a mistake in the last one costs no hours."""
    if DOWNLOADS.keys().isdisjoint(sources):
        config.refuse(["mirror"], "a corpus to download")
    if set(_NAMED).isdisjoint(sources):
        config.refuse(["download_dir"], "a corpus to download")
    reader, by_name = TextReader(config.encoding), dict[str, dict[str, Corpus]]()
    for source in sources:
        corpus = _read(source, config, reader)
        origin = source if source in _NAMED else str(Path(source).resolve())
        by_name.setdefault(corpus.name, {})[origin] = corpus
    reader.announce_guesses()
    if not reader.guessed:
        config.refuse(["encoding"], "a text file that is not Unicode")
    if not any(part.has_lists for parts in by_name.values() for part in parts.values()):
        config.refuse(["audio_root"], "a list that names the audio")
    config.manifest_dir.mkdir(parents=True, exist_ok=True)
    for name, parts in by_name.items():
        _prepare_corpus(join(name, parts.values()), ", ".join(parts), config)
    review_folder(config.manifest_dir, by_name)


def _read(source: str, config: PrepareConfig, reader: TextReader) -> Corpus:
    store = (config.download_dir or config.manifest_dir / "download").resolve()
    if source == "sample":
        logger.info("The sample is synthetic speech: it shows that the recipe runs, not what it is worth.")
        return read_librispeech("sample", unpack_sample(store), reader)
    if source in DOWNLOADS:
        splits = download_corpus(source, store, config.mirror or DEFAULT_MIRROR)
        return read_librispeech("librispeech", splits, reader)
    path = Path(source)
    if not (path.is_dir() or path.is_file()):
        raise UserError(f"{source} does not exist. Give a folder or a list, or one of: {', '.join(_NAMED)}.")
    # A list that is a link, as in the hub's cache, still names audio beside the link.
    path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    corpus = read_source(path, reader, config.audio_root)
    if path.is_dir():  # The manifests may be inside it.
        copies = f"{config.manifest_dir.resolve() / _COPIES}/"
        corpus.utterances = [each for each in corpus.utterances if not each.path.startswith(copies)]
    if not corpus.utterances:
        raise UserError(
            f"{source} holds or names no audio file. Check it.{by_reason(list(corpus.rejected.items()))}"
        )
    command = next((each.path for each in corpus.utterances if each.path.endswith("|")), None)
    if command and not config.allow_commands:
        raise UserError(
            f"{source} gets audio from shell commands, as in: {command.partition(' && ')[2][:200]} "
            "If you trust them, give --allow-commands 1."
        )
    return corpus


def _prepare_corpus(corpus: Corpus, origin: str, config: PrepareConfig) -> None:
    folder = config.manifest_dir
    ledger, copies = Ledger.of(folder, corpus.name), folder.resolve() / _COPIES / corpus.name
    auditor = Auditor(corpus.utterances, folder / f".{corpus.name}.audit.jsonl", copies)
    if ledger.is_current(inputs := _fingerprint(corpus, auditor)):
        logger.info("The manifests of %s in %s are up to date.", corpus.name, folder)
        return

    def name_of(split: str) -> str:
        return f"{corpus.name}_cuts_{split}.jsonl.gz"

    ledger.refuse_others_files({name_of(utterance.split) for utterance in corpus.utterances})
    findings = auditor.run(config.num_workers or min(16, os.cpu_count() or 1))
    ledger.rejected, ledger.repaired = [*corpus.rejected.items(), *rejections(findings)], repairs(findings)
    _require_enough(findings, ledger, origin, config.min_usable)
    own = {*ledger.manifests, *(name_of(utterance.split) for utterance in corpus.utterances)}
    splits = pieces_by_split(findings, _audio_by_id([m for m in find_manifests(folder) if m.name not in own]))
    manifests = {name_of(split): pieces for split, pieces in (splits | finetuning_subsets(splits)).items()}
    ledger.claim(origin, manifests)
    for name, pieces in manifests.items():
        write_manifest(folder / name, pieces)
        describe_split(folder / name, pieces)
    in_use = {
        p.facts.path for pieces in splits.values() for p in pieces if p.facts.path.startswith(f"{copies}/")
    }
    ledger.finish(inputs, manifests, in_use)
    if copies.is_dir() and not ledger.from_earlier_sources:
        for path in copies.iterdir():
            if str(path) not in in_use:
                path.unlink()
    if in_use:
        logger.info("%d files are read from converted copies, in %s.", len(in_use), copies)
    for title, notes in (("Repaired", ledger.repaired), ("Rejected", ledger.rejected)):
        where = f", listed in {folder / title.lower()}.tsv" * bool(notes)
        logger.info(f"{title}: {len(notes):,}{where}{by_reason(notes)}")
    if ledger.rejected:
        logger.warning("%d entries are left out. %s says why.", len(ledger.rejected), folder / "rejected.tsv")


def _fingerprint(corpus: Corpus, auditor: Auditor) -> str:
    # The constant keeps ledgers of version 2 current. Those written without PyAV have True, and are redone.
    digest = hashlib.sha256(ascii((corpus.rejected, False)).encode())
    for job in auditor.jobs.items():
        digest.update(ascii(job).encode())
    return digest.hexdigest()


def _require_enough(findings: list[Finding], ledger: Ledger, origin: str, least: float) -> None:
    usable = sum(not found.verdict.rejection for found in findings)
    entries = usable + sum(not reason.startswith(NO_AUDIO) for _, reason in ledger.rejected)
    if usable and usable >= least * entries:
        return
    ledger.inputs = None
    ledger.save()
    path, reason = (rejections(findings) or ledger.rejected)[0]
    share = f"Only {usable:,} of the {entries:,} entries" if usable else "None of the audio"
    remedy = "To go on with the rest, lower --min-usable." if usable else "Check the files, or --audio-root."
    raise UserError(
        f"{share} in {origin} can be used:{by_reason(ledger.rejected)}\nThe first is {path}: {reason}. "
        f"{ledger.path.with_name('rejected.tsv')} lists them all. {remedy}"
    )


def _audio_by_id(manifests: list[Path]) -> dict[str, tuple[str, int, int]]:
    audio: dict[str, tuple[str, int, int]] = {}
    for manifest in manifests:
        with suppress(UserError):  # Whatever reads someone else's bad manifest will report it.
            audio |= {
                cut.id: (cut.path, cut.start, cut.samples) for cut in read_manifest(manifest, parse_cut)
            }
    return audio
