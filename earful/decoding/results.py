"""Where a decoding's results go, so that none replaces another."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from earful.experiment.scores import SCORES, read_scores
from earful.io import locks
from earful.io.identity import digest_of
from earful.io.ownership import OwnFiles
from earful.settings import Settings

FILES = ("hypotheses.txt", "errors.txt", SCORES)


class Input(NamedTuple):
    path: Path
    identity: str | None


def describe_inputs(inputs: dict[str, Input]) -> dict[str, Any]:
    """For scores.json: a hash of what each holds, and one of where it lies."""
    return {
        "inputs": {name: each.identity for name, each in inputs.items()},
        "places": {name: _place(each.path) for name, each in inputs.items()},
    }


def describe_settings(*parts: Settings) -> dict[str, Any]:
    """People pass scores.json on, so of an absolute path it has only the name."""
    values = {name: value for part in parts for name, value in part.to_values().items()}
    paths = {name: getattr(part, name) for part in parts for name in part.rules() if part.kind(name) is Path}
    return values | {name: path.name for name, path in paths.items() if path and path.is_absolute()}


def _place(path: Path) -> str:
    return digest_of([str(path.resolve())])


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
        # Older files have no identities, and paths for places.
        moved = scores["inputs"].get(name) == identity if "inputs" in scores else before.name == path.name
        if not moved and scores.get("places", {}).get(name, _place(before)) != _place(path):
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
