"""The training and dev manifests of `run.sh --init-from`, which needs transcribed dev cuts to choose on."""

import gzip
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from earful.batch import SAMPLE_RATE
from earful.data.cuts import CutTable, read_cuts
from earful.data.holdout import hold_out
from earful.data.leaks import find_leaks, record_no_leaks
from earful.data.manifest import find_manifests, read_manifest
from earful.data.splits import SplitConfig, split_manifests
from earful.errors import UserError
from earful.io.identity import digest_of, file_digest
from earful.io.ownership import OwnFiles

_DEV_SHARE = 0.1  # Of the transcribed audio. A language model's weights are tuned on it.


class Splits(NamedTuple):
    train: list[Path]
    dev: list[Path]
    test: list[Path]


def transcribed(manifests: Sequence[Path]) -> CutTable:
    cuts = read_cuts(manifests)
    return cuts.take(~cuts.texts.empty)


def find_splits(manifest_dir: Path, out_dir: Path) -> Splits:
    """If no dev cut has a transcript, some speakers of the training split become a dev split in `out_dir`."""
    train, dev = split_manifests(SplitConfig(manifest_dir))
    dev = [path for path in dev if transcribed([path])]
    test = [path for path in find_manifests(manifest_dir, "test") if transcribed([path])]
    cuts = transcribed(train)
    if len(cuts) < 2:
        raise UserError(
            f"--init-from makes a recogniser, so it needs transcripts, and {manifest_dir} has {len(cuts)} "
            "training cuts with one. To continue pretraining alone, use `earful pretrain --init-from`."
        )
    if dev:
        return Splits(train, dev, test)
    folder = out_dir / digest_of(map(file_digest, train))[:8]
    rest = folder / "rest_cuts_train.jsonl.gz"
    held_out = folder / "held-out_cuts_dev.jsonl.gz"
    if not rest.exists():
        leaving, validating = hold_out(cuts, [np.arange(len(cuts))], share=_DEV_SHARE)
        _write(train, set(cuts.take(validating).ids).__contains__, held_out)
        left = {*cuts.take(leaving).ids, *(leak.cut for leak in find_leaks(train, [held_out]))}
        _write(train, lambda id: id not in left, rest)
        record_no_leaks(folder, [rest], [held_out])
    return Splits([rest], [held_out], test)


def first_hours(manifests: Sequence[Path], seconds: float, out_dir: Path) -> list[Path]:
    """So much of the transcribed audio, chosen by the hashes of the cuts' ids."""
    cuts = transcribed(manifests)
    if cuts.seconds <= seconds:
        return list(manifests)
    cuts = cuts.take(np.argsort(cuts.numbers("id_key")))
    ids = set(cuts.take(cuts.samples.cumsum() <= seconds * SAMPLE_RATE).ids)
    return [
        _write(manifests, ids.__contains__, out_dir / digest_of(sorted(ids))[:8] / "part_cuts_train.jsonl.gz")
    ]


def _write(manifests: Sequence[Path], is_taken: Callable[[str], bool], path: Path) -> Path:
    with (
        OwnFiles(path.parent, "--data-dir").replacing([path.name]) as scratch,
        scratch[path.name].open("wb") as raw,
        gzip.GzipFile("", "wb", fileobj=raw, mtime=0) as file,  # The same cuts give the same bytes.
    ):
        for manifest in manifests:
            for cut in read_manifest(manifest, dict):
                if is_taken(cut["id"]):
                    file.write(json.dumps(cut).encode() + b"\n")
    return path
