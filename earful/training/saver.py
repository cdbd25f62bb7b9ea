"""Writing checkpoints while training goes on, and saving a run that is about to fail."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict

from earful.errors import UserError, explain
from earful.experiment.checkpoint import Checkpoint, read_checkpoint
from earful.experiment.folder import LAST, Experiment
from earful.experiment.snapshot import Snapshots
from earful.io import atomic
from earful.training.state import RunState

logger = logging.getLogger(__name__)

_LONGEST_WRITE = 300  # Seconds. A rank that holds the claim for longer is taken to have died.


class Saver:
    """Every rank has one. Only the main rank's writes, unless another has to rescue the run."""

    def __init__(self, experiment: Experiment, state: RunState) -> None:
        self.experiment, self._state = experiment, state
        self._is_main = state.stepper.world.is_main
        # It exists while a rank writes. The first rank to exit ends the job, so none may exit meanwhile.
        self._claim = experiment.folder / f".saving{atomic.PARTIAL_SUFFIX}"
        self._snapshots = Snapshots()
        self._writer: threading.Thread | None = None
        self._failure: Exception | None = None
        self._written: object = None

    def save(self, names: Sequence[str]) -> None:
        """Returns once the state is copied. A state that is on disk already only gets the names."""
        if not self._is_main:
            return
        self.wait()
        version = self._state.progress, self._state.awaiting_validation
        self._take_claim()
        try:
            checkpoint = (
                None if version == self._written else self._snapshots.take(self._state.to_checkpoint())
            )
        except Exception:
            self._claim.unlink()
            raise
        self._written = version
        # A daemon, as a second Ctrl-C does not wait for the checkpoint.
        self._writer = threading.Thread(target=self._write, args=(checkpoint, names), daemon=True)
        self._writer.start()

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if failure := self._failure:
            self._failure = None
            raise failure

    def wait(self) -> None:
        if self._writer:
            self._writer.join()
        self.check()

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """However the block fails, a write that is under way ends first."""
        try:
            yield
        except Exception:
            try:
                self.wait()
            except Exception as failure:
                logger.warning("%s", explain(failure) or f"The last checkpoint is not written: {failure!r}")
            if not self._is_main:
                with suppress(OSError), self._claimed():
                    pass
            raise
        self.wait()

    def rescue(self, names: Sequence[str]) -> None:
        """Save from this rank, now. All ranks hold the same state, and the others may be stuck waiting."""
        self.wait()
        with self._claimed():
            with suppress(UserError):
                stored = read_checkpoint(self.experiment.folder / LAST, verify=False)
                if stored["progress"] == asdict(self._state.progress):
                    return
            self._store(self._state.to_checkpoint(), names)

    def _write(self, checkpoint: Checkpoint | None, names: Sequence[str]) -> None:
        try:
            try:
                self._store(checkpoint, names)
            finally:
                self._claim.unlink(missing_ok=True)
        except Exception as error:
            self._failure = error

    def _store(self, checkpoint: Checkpoint | None, names: Sequence[str]) -> None:
        self.experiment.save(checkpoint, names)
        logger.info("Saved %s.", ", ".join(str(self.experiment.folder / name) for name in names or [LAST]))

    def _take_claim(self) -> None:
        deadline = time.monotonic() + _LONGEST_WRITE
        while time.monotonic() < deadline:
            with suppress(FileExistsError):
                self._claim.touch(exist_ok=False)
                return
            time.sleep(0.1)

    @contextmanager
    def _claimed(self) -> Iterator[None]:
        self._take_claim()
        try:
            yield
        finally:
            self._claim.unlink(missing_ok=True)
