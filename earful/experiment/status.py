"""How a run ended, and whether a later stage may build on it."""

from pathlib import Path

from earful.errors import UserError
from earful.experiment.folder import LAST, METRICS, STATUS
from earful.experiment.health import UNUSABLE, final_problems
from earful.experiment.metrics import read_metrics

_LONGEST_TRIAL = 200  # Updates. So short a run tries the commands out, and nobody expects it to learn.


def read_status(folder: Path) -> str:
    """The `status` file says whether a run has ended. Its metrics say whether it is usable."""
    if not (folder / STATUS).is_file():
        return "unknown"
    status = (folder / STATUS).read_text(errors="replace").strip()
    return "unusable" if status == "finished" and _faults(folder) else status


def refuse_bad_run(folder: Path, strict: bool = True) -> None:
    """Refuse the folder of a run that failed or is unusable. Any other path passes, such as a checkpoint's.

    Unless `strict`, so does a short trial, and a recogniser that emits only blanks: neither can mislead.
    """
    status = read_status(folder)
    reasons: list[str] = []
    if status == "failed":
        reasons = ["Its log has the cause, and its own command resumes it."]
    elif status == "unusable" and (strict or not _is_trial(folder)):
        reasons = [warning for name, warning in _faults(folder).items() if strict or name != "blanks"]
    if reasons:
        raise UserError(
            f"The run in {folder} has the status {status}. {' '.join(reasons)} To use it all the same, name "
            f"one of its checkpoints, such as {folder / LAST}."
        )


def _is_trial(folder: Path) -> bool:
    updates = max((line["update"] for line in read_metrics(folder / METRICS)), default=0)
    return updates <= _LONGEST_TRIAL and "non-finite" not in _faults(folder)


def _faults(folder: Path) -> dict[str, str]:
    found = final_problems(read_metrics(folder / METRICS))
    return {name: warning for name, warning in found.items() if name in UNUSABLE}
