"""Locks on folders. The system lifts one when its process ends, however it ends."""

import errno
import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from earful.errors import UserError

logger = logging.getLogger(__name__)

_TAKEN = (errno.EACCES, errno.EAGAIN)


@contextmanager
def exclusive(lock: Path, holder: str, flag: str) -> Iterator[None]:
    """Keep a second `holder` out of the lock's folder, which `flag` names."""
    folder = lock.parent
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            file = stack.enter_context(lock.open("a"))
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in _TAKEN:
                    raise
                raise UserError(f"Another {holder} is using {folder}. Stop it, or change {flag}.") from None
        except OSError as error:
            if os.access(folder, os.W_OK):  # In a read-only folder there is nothing to protect.
                logger.warning(
                    "%s cannot be locked (%s). Start no second %s in it.", folder, error.strerror, holder
                )
        yield


@contextmanager
def shared(lock: Path) -> Iterator[None]:
    """Show `is_free` that this process is alive. It needs no permission to write."""
    with ExitStack() as stack:
        with suppress(OSError):
            fcntl.lockf(stack.enter_context(lock.open()), fcntl.LOCK_SH)
        yield


def is_free(lock: Path, of_readers: bool = False) -> bool:
    """Whether the lock exists and, as far as this host can see, no other process holds it."""
    try:
        with lock.open("r+" if of_readers else "r") as file:
            if of_readers:  # Testing shows only writers.
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            else:
                os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError:
        return False
    return True
