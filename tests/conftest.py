import gc
import os
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from kit import CLUSTERS, as_flags, finetune_flags, melody, pretrain_flags, settings, write_audio, write_talks

from earful.cli.main import main
from earful.config.model import ModelSettings
from earful.experiment.checkpoint import write_checkpoint


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_collection_modifyitems(items):
    """Files are dealt out to the cores in this order, and the longest must not come last."""
    if os.environ.get("PYTEST_XDIST_WORKER"):
        slow = Counter(item.path for item in items if item.get_closest_marker("slow"))
        items.sort(key=lambda item: (item.path.name != "test_compile.py", not slow[item.path]))


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Trial passes collect garbage, which would walk all that earlier tests have imported and traced."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def on_the_cpu(request, monkeypatch):
    """Exact repeatability is promised on a CPU only."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(scope="session")
def shared():
    if not os.environ.get("EARFUL_TEST_DATA"):
        pytest.skip("EARFUL_TEST_DATA does not name the folder of real speech and reference outputs")
    return Path(os.environ["EARFUL_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Prepared and labelled, and with arbitrary words in transcribed/.

    It has 24 clips of 2 to 20 s, some of equal length so that they share batches.
    """
    lhotse, root = pytest.importorskip("lhotse"), tmp_path_factory.mktemp("corpus")
    lengths = [*np.geomspace(2, 20, 10), *[2.1, 2.5, 3] * 4, 5, 5]
    for number, seconds in enumerate(lengths):
        write_audio(root / f"audio/clip{number:02}.wav", melody(seconds, number))
    folders = ["--manifest-dir", str(root / "manifests")]
    main(["prepare", str(root / "audio"), *folders])
    main(["label", *folders, "--label-dir", str(root / "labels"), "--num-clusters", str(CLUSTERS)])
    cuts = list(lhotse.load_manifest(root / "manifests/audio_cuts_train.jsonl.gz"))
    rng = np.random.default_rng(0)
    for cut in cuts:
        cut.supervisions[0].text = " ".join(rng.choice(["DO", "RE", "MI", "FA", "SOL"], int(cut.duration)))
    (root / "transcribed").mkdir()
    lhotse.CutSet(cuts).to_file(root / "transcribed/audio_cuts_train.jsonl.gz")
    shutil.copy(root / "manifests/.audio.fingerprints.jsonl", root / "transcribed")
    return root


@pytest.fixture
def cli(capsys):
    """Run a command in this process. A traceback fails the test, and so does an unexpected status."""

    def run(*arguments, fails=False):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
            status = 0
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        assert bool(status) == fails, out + err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture
def exp(tmp_path):
    return tmp_path / "exp"


@pytest.fixture
def prepare(cli, tmp_path):
    """Prepare into tmp_path/out. The result also has the cuts, as plain lhotse loads them, by id."""
    import lhotse  # Deferred: the GPU tests run without it.

    def run(*arguments, fails=False):
        result = cli("prepare", *arguments, "--manifest-dir", tmp_path / "out", fails=fails)
        result.splits = {path.name: lhotse.load_manifest(path) for path in tmp_path.glob("out/*.jsonl.gz")}
        result.cuts = {cut.id: cut for cuts in result.splits.values() for cut in cuts}
        result.texts = {id: cut.supervisions[0].text for id, cut in result.cuts.items()}
        result.speakers = {id: cut.supervisions[0].speaker for id, cut in result.cuts.items()}
        return result

    return run


@pytest.fixture
def tree(cli, tmp_path):
    """A small corpus in tree/talks, and the commands for it. `root` and `corpus` follow a move."""

    class Tree:
        root, corpus = tmp_path / "tree", "talks"

        def command(self, name, **changes):
            folders = {"manifest_dir": self.root / "manifests"}
            if name in ("pretrain", "finetune"):
                flags = pretrain_flags if name == "pretrain" else finetune_flags
                own = folders | {"max_duration": 5, "max_updates": 1} | changes
                return flags(self.root, own.pop("exp_dir", self.root / name), **own)
            model = {"checkpoint": self.root / "finetune/last.pt"}
            cuts = {"cuts": self.root / f"manifests/{self.corpus}_cuts_train.jsonl.gz"}
            words, usual = {
                "prepare": ([self.root / self.corpus], folders),
                "label": ([], folders | {"label_dir": self.root / "labels", "num_clusters": 5}),
                "bpe": ([], folders | {"bpe_model": self.root / "bpe.model", "vocab_size": 20}),
                "decode": ([], model | cuts | {"out_dir": self.root / "decoded"}),
                "extract": ([], model | cuts | {"out_dir": self.root / "features"}),
                "report": ([self.root], {}),
            }[name]
            return [name, *words, *as_flags(usual | changes)]

        def __call__(self, *names, fails=False, **changes):
            """`changes` and `fails` are for the last command."""
            for name in names[:-1]:
                cli(*self.command(name))
            return cli(*self.command(names[-1], **changes), fails=fails)

        def __truediv__(self, name):
            return self.root / name

        def move(self, name="moved"):
            self.root = self.root.rename(tmp_path / name)

    write_talks(Tree.root / "talks")
    return Tree()


@pytest.fixture
def save(tmp_path):
    """Write a micro model whose weights are all perturbed: norms and biases at 1 and 0 would hide mix-ups."""

    def write(vocabulary=None, **changes):
        model = ModelSettings.from_values(settings(**changes))
        torch.manual_seed(0)
        weights = model.build(vocabulary).state_dict()
        checkpoint = {
            "model": {name: w + 0.05 * torch.randn_like(w) for name, w in weights.items()},
            "settings": model.to_values(),
            "progress": {"updates": 1},
            "data": {"train": {"description": "1 cut"}},
        }
        if vocabulary:
            checkpoint["data"]["vocabulary"] = vocabulary.to_stored()
        write_checkpoint(tmp_path / "saved.pt", checkpoint)
        return tmp_path / "saved.pt"

    return write


@pytest.fixture
def train(cli, corpus, exp):
    def run(exp_dir=exp, data=corpus, fails=False, **changes):
        return cli(*pretrain_flags(data, exp_dir, **changes), fails=fails)

    return run


@pytest.fixture
def finetune(cli, corpus, exp):
    def run(exp_dir=exp, fails=False, **changes):
        return cli(*finetune_flags(corpus, exp_dir, **changes), fails=fails)

    return run
