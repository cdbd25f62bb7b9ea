"""The manifests that adapting reads. Every choice is made on one dev manifest of short, transcribed cuts."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from earful.batch import SAMPLE_RATE
from earful.data.cuts import CutTable, read_cuts
from earful.data.holdout import hold_out, of_leaving_speakers, unvalidated
from earful.data.leaks import describe_leaks, find_leaks, record_no_leaks
from earful.data.manifest import LONG, find_manifests, read_manifest, write_manifest
from earful.data.splits import LONGEST_UNCUT, SplitConfig, split_manifests
from earful.errors import UserError
from earful.io.identity import digest_of, file_digest
from earful.io.ownership import OwnFiles

_DEV_SHARE = 0.1  # Of the transcribed audio of a corpus without a dev split.
_MOST_DEV_SECONDS = 1800  # It is decoded several times.


class Splits(NamedTuple):
    train: list[Path]
    dev: Path
    scored: list[Path]  # The test manifests, or else those of dev.


def transcribed(manifests: Sequence[Path]) -> CutTable:
    cuts = read_cuts(manifests)
    return cuts.take(~cuts.texts.empty)


def _references(manifests: Sequence[Path]) -> CutTable:
    cuts = read_cuts(manifests)
    return cuts.take(cuts.scorable)


def find_splits(manifest_dir: Path, out_dir: Path) -> Splits:
    """The manifests that it derives go into `out_dir`."""
    train, dev = split_manifests(SplitConfig(manifest_dir))
    dev = [path for path in dev if _references([path])]
    test = [path for path in find_manifests(manifest_dir, "test") if _references([path])]
    if len(_short(_references(train))) < 2:
        remedy = "To continue pretraining alone, use `earful pretrain --init-from`."
        if transcribed(train).automatic.any():
            remedy = "Automatic transcripts do not count, since they are never scored against."
        elif transcribed(train) or find_manifests(manifest_dir, LONG):
            remedy = "Cut long ones into clips with `earful align --segment 1` and a public recogniser."
        raise UserError(
            f"--init-from needs transcripts, and {manifest_dir} has fewer than two transcribed training cuts "
            f"of up to {LONGEST_UNCUT:g} s. {remedy}"
        )
    if leaks := find_leaks(train, dev + test):
        raise UserError(f"{describe_leaks(leaks)} Prepare the corpus again, into another --data-dir.")
    folder = out_dir / digest_of(map(file_digest, train + dev))[:8]
    rest = folder / "rest_cuts_train.jsonl.gz"
    held_out = folder / "held-out_cuts_dev.jsonl.gz"
    if not rest.exists():
        _derive(train, dev, rest, held_out)
    record_no_leaks(manifest_dir, [rest], [held_out, *dev, *test])
    record_no_leaks(folder, [rest], [held_out])
    return Splits([rest], held_out, test or dev or [held_out])


def _derive(train: list[Path], dev: list[Path], rest: Path, held_out: Path) -> None:
    """A corpus without short dev cuts gives up some of its training speakers."""
    everything = read_cuts(train)
    cuts = _short(_references(train))
    given = _short(_references(dev)) if dev else None
    leaving, validating = hold_out(cuts, unvalidated(cuts, given), share=_DEV_SHARE)
    given_ids = _first_ids(given, _MOST_DEV_SECONDS) if given else set()
    _write(train + dev, given_ids.union(cuts.take(validating).ids), held_out)

    left = set(cuts.take(leaving).ids)
    # Their other audio would favour continued pretraining, and self-training.
    left.update(everything.ids[of_leaving_speakers(everything, cuts, leaving, 2 * _DEV_SHARE)])
    if left:
        left.update(leak.cut for leak in find_leaks(train, [held_out]))
    _write(train, set(everything.ids) - left, rest)


def first_hours(manifests: Sequence[Path], seconds: float, out_dir: Path) -> list[Path]:
    """At most so much of the transcribed audio."""
    cuts = transcribed(manifests)
    if cuts.seconds <= seconds:
        return list(manifests)
    ids = _first_ids(cuts, seconds)
    path = out_dir / digest_of([*map(file_digest, manifests), seconds])[:8] / "part_cuts_train.jsonl.gz"
    if not path.exists():
        _write(manifests, ids, path)
    return [path]


def _short(cuts: CutTable) -> CutTable:
    """Those that need no segmenting."""
    return cuts.take(cuts.samples <= LONGEST_UNCUT * SAMPLE_RATE)


def _first_ids(cuts: CutTable, seconds: float) -> set[str]:
    """In the order of their hashes, and automatic transcripts last."""
    cuts = cuts.take(np.lexsort([cuts.numbers("id_key"), cuts.automatic]))
    return set(cuts.take(cuts.samples.cumsum() <= seconds * SAMPLE_RATE).ids)


def _write(manifests: Sequence[Path], ids: Collection[str], path: Path) -> None:
    cuts = (cut for manifest in manifests for cut in read_manifest(manifest, dict) if cut["id"] in ids)
    with OwnFiles(path.parent, "--data-dir").replacing([path.name]) as scratch:
        write_manifest(scratch[path.name], cuts)
