"""Where a decoding's results go, so that none replaces another."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from earful.disk import locks
from earful.disk.identity import digest_of
from earful.disk.ownership import OwnFiles
from earful.experiment.scores import SCORES, read_scores

FILES = ("hypotheses.txt", "errors.txt", SCORES)


class Input(NamedTuple):
    path: Path
    identity: str | None


def usual_folder(home: Path, method: str, inputs: dict[str, Input]) -> Path:
    """Named after the split. If other inputs have that folder, also after the corpus, or else their hash."""
    corpus, _, split = inputs["cuts"].path.name.partition(".jsonl")[0].rpartition("_cuts_")
    names = [f"{split}-{method}", *([f"{corpus}-{split}-{method}"] if corpus else [])]
    names.append(f"{names[-1]}-{digest_of(each.identity for each in inputs.values())[:8]}")
    return next((home / name for name in names if _is_for(home / name, inputs)), home / names[-1])


def _is_for(folder: Path, inputs: dict[str, Input]) -> bool:
    """An input that was moved is the same, and so is one that was changed in its place."""
    scores = read_scores(folder / SCORES)
    if not scores or "settings" not in scores:
        return True
    for name, (path, identity) in inputs.items():
        before = Path(scores["settings"].get(name) or "")
        # Older files have no identities.
        moved = scores["inputs"].get(name) == identity if "inputs" in scores else before.name == path.name
        if not moved and before.resolve() != path.resolve():
            return False
    return True


@contextmanager
def writing_results(folder: Path) -> Iterator[OwnFiles]:
    scores = folder / SCORES  # Where the report looks for it, even a damaged one is ours.
    known = "settings" in (read_scores(scores) or {}) or (
        folder.parent.name == "decode" and all((folder / name).exists() for name in FILES)
    )
    files = OwnFiles(folder, "--out-dir", FILES, known)
    files.check(FILES)
    with locks.exclusive(folder / ".decode.lock", "`earful decode`", "--out-dir"):
        yield files
