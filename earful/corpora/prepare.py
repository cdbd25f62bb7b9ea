"""`earful prepare`: read a source, check its audio, write its manifests."""

import csv
import hashlib
import json
import logging
import os
from bisect import bisect
from collections import Counter
from itertools import accumulate
from pathlib import Path

from tqdm import tqdm

from earful import atomic
from earful.corpora.audit import AudioFacts, audit
from earful.corpora.corpus import Corpus, Utterance
from earful.corpora.download import DEFAULT_MIRROR, DOWNLOADS, download_corpus
from earful.corpora.folder import AUDIO_SUFFIXES, read_folder
from earful.corpora.librispeech import find_splits, read_librispeech
from earful.corpora.manifests import write_manifest
from earful.corpora.sample import unpack_sample
from earful.data.audio import UnreadableAudio
from earful.errors import UserError, some_of
from earful.prefetch import prefetch

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SUBSET_SOURCE = "train-clean-100"
_SUBSET_HOURS = {"finetune-1h": 1.0, "finetune-10h": 10.0}  # Not named train*, which pretraining reads.
_STAMP_SUFFIX = ".prepared.json"


def prepare(
    source: str, manifest_dir: Path, download_dir: Path | None = None, mirror: str | None = None
) -> None:
    corpus = _read_source(source, manifest_dir, download_dir, mirror)
    manifest_dir.mkdir(parents=True, exist_ok=True)
    stamp_path = manifest_dir / f"{corpus.name}{_STAMP_SUFFIX}"
    stamp = json.loads(stamp_path.read_text()) if stamp_path.exists() else {"inputs": None, "manifests": []}
    inputs = _fingerprint(corpus)
    if stamp["inputs"] == inputs and all((manifest_dir / name).exists() for name in stamp["manifests"]):
        logger.info("The manifests of %s in %s are up to date.", corpus.name, manifest_dir)
        return
    splits = [*corpus.splits, *(_SUBSET_HOURS if _SUBSET_SOURCE in corpus.splits else ())]
    names = {split: f"{corpus.name}_cuts_{split}.jsonl.gz" for split in splits}
    for name in set(names.values()).difference(stamp["manifests"]):
        if (manifest_dir / name).exists():
            raise UserError(
                f"{manifest_dir / name} was not written by Earful. Choose another --manifest-dir."
            )

    origin = str(Path(source).resolve()) if source not in ("sample", *DOWNLOADS) else source
    if stamp.get("source", origin) != origin:
        logger.warning(
            "Replacing the manifests of %s in %s, which came from %s.",
            corpus.name,
            manifest_dir,
            stamp["source"],
        )
    usable, rejected = _audit(corpus)
    if not usable:
        reasons = [f"{path}: {reason}" for path, reason in rejected.items()]
        raise UserError(f"None of the audio in {source} is usable. {some_of(reasons, 3)}.")
    usable |= _subsets(usable.get(_SUBSET_SOURCE, []))
    # Claim the names first: an interrupted run must know its own files, and must not pass as finished.
    stamp = {
        "format_version": FORMAT_VERSION,
        "source": origin,
        "inputs": None,
        "manifests": [*stamp["manifests"], *names.values()],
    }
    atomic.write_json(stamp_path, stamp | {"rejected": rejected})
    for split, utterances in usable.items():
        write_manifest(manifest_dir / names[split], utterances)
        minutes = sum(facts.frames / facts.rate for _, facts in utterances) / 60
        logger.info("%s: %d cuts, %.1f min.", manifest_dir / names[split], len(utterances), minutes)
    written = [names[split] for split in usable]
    for stale in set(stamp["manifests"]).difference(written):
        (manifest_dir / stale).unlink(missing_ok=True)
    _write_rejections(manifest_dir)
    atomic.write_json(stamp_path, stamp | {"inputs": inputs, "manifests": written, "rejected": rejected})
    if rejected:
        logger.warning("%d files are left out. %s says why.", len(rejected), manifest_dir / "rejected.tsv")


def _read_source(source: str, manifest_dir: Path, download_dir: Path | None, mirror: str | None) -> Corpus:
    if mirror and source not in DOWNLOADS:
        raise UserError(f"--mirror has no effect, as {source} is not downloaded. Leave it out.")
    store = (download_dir or manifest_dir / "download").resolve()
    if source == "sample":
        logger.info("The sample is synthetic speech: it shows that the recipe runs, not what it is worth.")
        return read_librispeech("sample", unpack_sample(store))
    if source in DOWNLOADS:
        return read_librispeech("librispeech", download_corpus(source, store, mirror or DEFAULT_MIRROR))
    if download_dir:
        raise UserError(f"--download-dir has no effect, as {source} is not downloaded. Leave it out.")
    root = Path(source).resolve()
    if not root.is_dir():
        problem = "is not a folder" if root.exists() else "does not exist"
        raise UserError(
            f"{source} {problem}. Give a folder of audio, or one of: sample, {', '.join(DOWNLOADS)}."
        )
    corpus = read_librispeech("librispeech", splits) if (splits := find_splits(root)) else read_folder(root)
    if not any(corpus.splits.values()):
        raise UserError(f"{source} holds no audio file ({' '.join(AUDIO_SUFFIXES)}). Check the path.")
    return corpus


def _fingerprint(corpus: Corpus) -> str:
    digest = hashlib.sha256(ascii(corpus.rejected).encode())
    for split, utterances in corpus.splits.items():
        for utterance in utterances:
            status = utterance.path.stat() if utterance.path.exists() else None
            digest.update(ascii((split, utterance, status and (status.st_size, status.st_mtime_ns))).encode())
    return digest.hexdigest()


def _audit(corpus: Corpus) -> tuple[dict[str, list[tuple[Utterance, AudioFacts]]], dict[str, str]]:
    def check(utterance: Utterance) -> AudioFacts | str:
        try:
            return audit(utterance.path)
        except UnreadableAudio as error:
            return str(error)

    ids = Counter(utterance.id for utterances in corpus.splits.values() for utterance in utterances)
    if repeated := [id for id, count in ids.items() if count > 1]:
        raise UserError(
            f"Several audio files are named {some_of(repeated)}. Keep one of each, or rename them."
        )
    usable: dict[str, list[tuple[Utterance, AudioFacts]]] = {}
    rejected = {str(path): reason for path, reason in corpus.rejected.items()}
    for split, utterances in corpus.splits.items():
        results = prefetch(check, utterances, workers=min(16, os.cpu_count() or 1))
        shown = tqdm(results, f"Checking {split}", len(utterances), unit="file", disable=None, leave=False)
        for utterance, result in zip(utterances, shown, strict=True):
            if isinstance(result, str):
                rejected[str(utterance.path)] = result
            else:
                usable.setdefault(split, []).append((utterance, result))
    return usable, rejected


def _subsets(source: list[tuple[Utterance, AudioFacts]]) -> dict[str, list[tuple[Utterance, AudioFacts]]]:
    """The same on every machine, and each holds the smaller ones."""
    shuffled = sorted(source, key=lambda item: hashlib.sha256(item[0].id.encode()).digest())
    ends = list(accumulate(facts.frames / facts.rate / 3600 for _, facts in shuffled))
    return {
        name: shuffled[: bisect(ends, hours)]
        for name, hours in _SUBSET_HOURS.items()
        if ends and ends[0] <= hours < ends[-1]
    }


def _write_rejections(manifest_dir: Path) -> None:
    """One table for all the corpora in the folder."""
    with (
        atomic.replacing(manifest_dir / "rejected.tsv") as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        table = csv.writer(file, delimiter="\t", lineterminator="\n")
        table.writerow(["path", "reason"])
        for stamp in sorted(manifest_dir.glob(f"*{_STAMP_SUFFIX}")):
            table.writerows(json.loads(stamp.read_text())["rejected"].items())
