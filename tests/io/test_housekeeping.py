"""All commands in a random order, between moves, touches, damage, quotas and kills."""

import os
import random
import signal
from contextlib import nullcontext

import pytest
from kit import assert_same_weights, contents, quota
from processes import start

from earful.cli.main import main

COMMANDS = ["prepare", "label", "bpe", "pretrain", "finetune", "decode", "extract", "report"]
LENGTH = 8
FOREIGN = "manifests/converted/talks/a.flac labels/notes.json decoded/a.txt features/a.npy pretrain/a.pt"
# What a message may ask for, and the commands that do it.
REMEDIES = {
    "`earful prepare`": ["prepare"],
    "Prepare the corpus again": ["prepare"],
    "Restore the file": ["prepare"],
    "`earful label`": ["label"],
    "Undo": ["label"],
}


class Housekeeper:
    def __init__(self, tree, rng, capsys):
        self.tree, self.rng, self.capsys = tree, rng, capsys
        self.updates = {"pretrain": 1, "finetune": 1}

    def command(self, name, **changes):
        tree = self.tree
        own = {
            "label": {"seed": 42},
            "finetune": {"bpe_model": tree / "bpe.model", "pretrained_dir": tree / "source/last.pt"},
        }
        if name in self.updates:
            changes = {"max_updates": self.updates[name], "save_every_n": 1} | changes
        return [*map(str, tree.command(name, **own.get(name, {}) | changes))]

    def attempt(self, command, limit=None):
        """Return the error message, if it fails. A traceback fails the test."""
        self.capsys.readouterr()
        try:
            with quota(limit) if limit else nullcontext():
                main(command)
        except SystemExit:
            return self.capsys.readouterr().err.rpartition("Error: ")[2]
        return None

    def insist(self, name, tried=(), **changes):
        """Do what the messages ask for. None may ask for the same twice."""
        asked = set()
        while message := self.attempt(self.command(name, **changes)):
            remedy = next((words for words in REMEDIES if words in message), None)
            assert remedy and remedy not in asked and name not in tried, message
            asked.add(remedy)
            for other in REMEDIES[remedy]:
                self.insist(other, (*tried, name))

    def work(self, name, trouble):
        rng = self.rng
        changes = {"label": {"seed": rng.choice([42, 7])}, "bpe": {"vocab_size": rng.choice([20, 15])}}.get(
            name, {}
        )
        if name in self.updates:
            self.updates[name] = min(LENGTH - 1, self.updates[name] + 2)
        if trouble == "kill":
            process = start(self.command(name, **changes), PLANT=f"killed_at {rng.randint(1, 16)}")
            output, _ = process.communicate(60)
            assert process.returncode in (0, 1, -signal.SIGKILL) and "Traceback" not in output, output
        elif trouble == "quota":
            self.attempt(self.command(name, **changes), round(10 ** rng.uniform(2, 5.5)))
        else:
            self.insist(name, **changes)

    def disturb(self, step):
        tree, how = self.tree, self.rng.choice(["move", "rename", "touch", "damage"])
        if how == "move":
            tree.move(f"place {step}")
        elif how == "rename":
            for path in tree.root.glob(f"manifests/{tree.corpus}[._]*"):  # As its refusal asks.
                path.unlink()
            tree.corpus = (tree / tree.corpus).rename(tree / f"talks{step}").name
            self.insist("prepare")  # Its manifest has another name now.
        elif how == "touch":
            for path in sorted(tree.root.rglob("*")):
                os.utime(path, (1e9, self.rng.uniform(1e9, 2e9)))
        else:
            path = self.rng.choice(
                sorted([*tree.root.glob("labels/[!.n]*.*"), *tree.root.glob("manifests/*.gz")])
            )
            os.truncate(path, path.stat().st_size // 2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("EARFUL_TEST_SEEDS", 2))))
def test_runs_end_with_the_same_weights_and_no_foreign_file_changes(tree, capsys, tmp_path, seed):
    for name in FOREIGN.split():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_text(name)
    audio, rng = contents(tree / "talks"), random.Random(seed)
    keeper = Housekeeper(tree, rng, capsys)
    tree("prepare", "label", "bpe", "pretrain", exp_dir=tree / "source")
    for name in keeper.updates:
        keeper.insist(name, exp_dir=tmp_path / f"whole-{name}", max_updates=LENGTH)
        keeper.insist(name)

    for step in range(40):
        if rng.random() < 0.35:
            keeper.disturb(step)
        keeper.work(rng.choice(COMMANDS), rng.choices(["kill", "quota", None], [1, 2, 3])[0])

    for name in keeper.updates:
        keeper.insist(name, max_updates=LENGTH)
        assert_same_weights(tree / name / "last.pt", tmp_path / f"whole-{name}/last.pt")
    assert contents(tree / tree.corpus) == audio
    assert [(tree / name).read_text() for name in FOREIGN.split()] == FOREIGN.split()
