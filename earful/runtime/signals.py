"""A signal only sets a flag. The ranks compare flags between updates, and stop together."""

import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup a closed terminal must not stop the run.
    STOP_SIGNALS.append(signal.SIGHUP)


@contextmanager
def handling(signals: Iterable[signal.Signals], handler: Callable[[int], None]) -> Iterator[None]:
    before = {number: signal.signal(number, lambda number, _: handler(number)) for number in signals}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


class StopRequest:
    def __init__(self) -> None:
        self._received: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._received)

    def receive(self, number: int) -> None:
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait for the checkpoint.
        self._received.add(number)
