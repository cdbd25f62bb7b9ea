"""`earful label`: make or import the labels of a manifest folder."""

import logging
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from earful.audio.members import file_of
from earful.data.balance import BalanceConfig
from earful.data.cuts import CutTable, read_cuts
from earful.data.label_folder import (
    FILES,
    INFO,
    BadLabels,
    own_files,
    read_centroids,
    read_labels,
    refresh,
    stored_info,
    write_labels,
)
from earful.data.labels import MOST_CLUSTERS
from earful.data.manifest import LONG, find_manifests
from earful.data.splits import without_sample
from earful.errors import UserError
from earful.evaluation.phones import Alignments, phone_scores, read_alignments
from earful.experiment.status import refuse_bad_run
from earful.inference import InferenceConfig
from earful.io import locks
from earful.io.identity import Stamp, digest_of, file_digest, stamp
from earful.io.journal import Journal
from earful.labeling.best_layer import BEST, best_layer, parse_layer
from earful.labeling.clustering import Clustering
from earful.labeling.fairseq_labels import read_fairseq_labels
from earful.labeling.features import Features, mfcc_features, model_features, refuse_model_flags
from earful.migrations.labels import upgrade
from earful.runtime.launch import launch
from earful.runtime.prefetch import prefetch
from earful.runtime.world import Place, World, join, leave
from earful.settings import Settings, setting

logger = logging.getLogger(__name__)

_MOST_SHARDS = 2**17  # Whose stamps are remembered, since each holds many cuts.
_CLUSTERING = ("k-means, which --from-fairseq replaces", lambda settings: not settings.from_fairseq)


@dataclass(frozen=True)
class LabelConfig(Settings):
    """Labels"""

    manifest_dir: Path = setting(Path("data/manifests"), "every *_cuts_* manifest here is labelled")
    label_dir: Path = setting(Path("data/labels"), "where the labels go")
    checkpoint: Path | None = setting(None, "cluster a layer of this model; none: MFCC", needs=_CLUSTERING)
    layer: int | str | None = setting(
        None,
        "layer or Zipformer stack, from 1, or from -1 for the last; best: as `earful probe` "
        "finds; none: the middle one",
        parse=parse_layer,
        needs=("--checkpoint", lambda settings: settings.checkpoint),
    )
    normalize_features: bool = setting(
        False,
        "normalise within each cut, so that clusters follow phones more and speakers less",
        needs=_CLUSTERING,
    )
    num_clusters: int | None = setting(
        None, "k of k-means; none: 100 for MFCC, 500 for a model", at_least=2, at_most=MOST_CLUSTERS
    )
    fit_duration: float = setting(3600.0, "seconds of training audio to fit on", above=0, needs=_CLUSTERING)
    seed: int = setting(42, "for the sample and for k-means", at_least=0, below=2**32, needs=_CLUSTERING)
    world_size: int = setting(
        1, "processes to share the labelling, one per GPU", at_least=1, at_most=4096, needs=_CLUSTERING
    )
    num_workers: int | None = setting(
        None,
        "threads that compute MFCC; none: the process's cores less one, from 2 to 8",
        at_least=0,
        at_most=1024,
        needs=("MFCC", lambda s: not s.checkpoint and not s.from_fairseq),
    )
    from_fairseq: tuple[Path, ...] = setting((), "import NAME.tsv and the NAME.km beside it", repeatable=True)
    label_rate: float | None = setting(
        None,
        "their rate in Hz; none: 50 or 100, whichever fits",
        above=0,
        needs=("--from-fairseq", lambda s: s.from_fairseq),
    )
    phones: Path | None = setting(None, "phone alignments (CTM) to report PNMI and purity against")

    def check(self) -> None:
        if self.layer == 0:
            raise UserError("There is no --layer 0: the first is 1, and the last -1.")

    @property
    def feature_kind(self) -> str:
        if self.from_fairseq:
            return "fairseq"
        return "model" if self.checkpoint else "mfcc"


def label(config: LabelConfig, inference: InferenceConfig, balance: BalanceConfig) -> None:
    if config.from_fairseq:
        balance.refuse(balance.rules(), _CLUSTERING[0])
    if config.checkpoint:
        refuse_bad_run(config.checkpoint)
    else:
        refuse_model_flags(inference, "--checkpoint")
    info = stored_info(config.label_dir)
    kind = info.get("source", {}).get("features")
    if "label_dir" not in config.typed and kind not in (None, config.feature_kind):
        raise UserError(
            f"{config.label_dir} holds {kind} labels, which a run may need. Name a folder with --label-dir."
        )
    if kind == config.feature_kind and not config.from_fairseq:  # A run may depend on how those were made.
        config = config.with_defaults({"num_clusters": info["num_clusters"], **info["source"]})
        balance = balance if balance.typed else balance.with_defaults(info["source"])
    launch(partial(_run_rank, config, inference, balance), config.world_size, None)


def _run_rank(config: LabelConfig, inference: InferenceConfig, balance: BalanceConfig, place: Place) -> None:
    long = find_manifests(config.manifest_dir, LONG)  # Their pieces are labelled.
    manifests = [path for path in find_manifests(config.manifest_dir) if path not in long]
    if not manifests:
        raise UserError(
            f"{config.manifest_dir} has no *_cuts_*.jsonl.gz manifest. Run `earful prepare` first."
        )
    cuts = read_cuts(manifests)
    train = read_cuts(without_sample(find_manifests(config.manifest_dir, "train") or manifests))
    alignments = read_alignments(config.phones, cuts) if config.phones else None
    # The others wait while one rank fits k-means.
    world = join(place, inference.device if config.checkpoint else "cpu").with_long_timeout()
    lock = locks.exclusive(config.label_dir / ".label.lock", "`earful label`", "--label-dir")
    if config.from_fairseq:
        store = read_fairseq_labels(config.from_fairseq, cuts, config.label_rate, config.num_clusters)
        cuts = cuts.take(store.covers(cuts))
        store.check_usable(train, cuts)
    else:
        if config.checkpoint and config.layer == BEST:
            probed = find_manifests(config.manifest_dir, "train") + find_manifests(config.manifest_dir, "dev")
            data = read_cuts(without_sample(probed or manifests))
            best = world.is_main and best_layer(
                config.checkpoint, data, alignments or {}, config.label_dir, inference, world.device
            )
            config = replace(config, layer=world.gather(best)[0])
        features = _features(config, inference, place, world)
    with lock if world.is_main else nullcontext():
        if config.from_fairseq:
            labelled = ((cut_id, store[cut_id]) for cut_id in cuts.ids)
            write_labels(config.label_dir, labelled, store.info, audio_keys=cuts.numbers("audio_key"))
            _announce(config.label_dir, store.info, cuts)
        else:
            _cluster(config, balance, features, cuts, train, place, world)
        if alignments is not None and world.is_main:
            _score(config.label_dir, alignments)
    leave(world)


def _features(config: LabelConfig, inference: InferenceConfig, place: Place, world: World) -> Features:
    if not config.checkpoint:
        workers = place.readers() if config.num_workers is None else config.num_workers
        return mfcc_features(workers, config.normalize_features)
    assert not isinstance(config.layer, str)
    return model_features(
        config.checkpoint, config.layer or "middle", inference, world.device, config.normalize_features, place
    )


def _cluster(
    config: LabelConfig,
    balance: BalanceConfig,
    features: Features,
    cuts: CutTable,
    train: CutTable,
    place: Place,
    world: World,
) -> None:
    folder = config.label_dir
    audio = _audio_digest(cuts, folder, place.readers()) if world.is_main else ""
    audio = world.gather(audio)[0]
    source = features.source | {"cuts": cuts.identity(), "audio": audio, "fitted_on": train.identity()}
    if balance.balances:
        source |= balance.to_values()
    info = {
        "num_clusters": config.num_clusters or (500 if config.checkpoint else 100),
        "label_rate": features.rate,
        "source": source | {"fit_duration": config.fit_duration, "seed": config.seed},
    }
    centroids = None
    done = False
    if world.is_main:
        stored = upgrade(stored_info(folder), audio, _stamps(cuts))
        if info.items() <= stored.items():
            with suppress(BadLabels):  # From the same centroids, damaged labels come out as they were.
                centroids = read_centroids(folder)
                done = bool(read_labels(folder))
        if done:
            refresh(folder, info, cuts.numbers("audio_key"))
        else:
            own_files(folder).check(FILES)
    if world.gather(done)[0]:
        logger.info("The labels in %s are up to date.", folder)
    else:
        Clustering(features, folder, info, world, balance).run(train, cuts, centroids)
        _announce(folder, info, cuts)


def _audio_digest(cuts: CutTable, folder: Path, workers: int) -> str:
    """Of the files' content. Reading them all is skipped for as long as none is touched."""
    journal = Journal(folder / ".audio-fingerprint")
    key = digest_of(zip(cuts.paths, _stamps(cuts), strict=True))
    if known := journal.finished([key]):
        return known[key]
    logger.info("Reading the audio, to tell whether it is new.")
    files = dict.fromkeys(map(file_of, cuts.paths))
    digests = dict(zip(files, prefetch(file_digest, files, workers), strict=True))

    def digest_of_clip(path: str) -> str | None:
        file = file_of(path)
        return digests[file] if file == path else f"{digests[file]}{path.removeprefix(file)}"

    digest = digest_of(map(digest_of_clip, cuts.paths))
    with suppress(OSError):  # It only saves time.
        journal.finish(key, digest)
    return digest


def _stamps(cuts: CutTable) -> Iterator[Stamp | None]:
    return map(lru_cache(_MOST_SHARDS)(stamp), map(file_of, cuts.paths))


def _score(folder: Path, alignments: Alignments) -> None:
    store = read_labels(folder)
    scores = phone_scores(store, alignments)
    own_files(folder).write({INFO: store.info | scores})
    logger.info(
        "PNMI %(pnmi).3f and phone purity %(phone_purity).3f, on %(aligned_cuts)d aligned cuts.", scores
    )


def _announce(folder: Path, info: dict[str, Any], cuts: CutTable) -> None:
    logger.info(
        f"{folder}: {info['num_clusters']} clusters at {info['label_rate']:g} Hz, for {cuts.describe()}."
    )
