"""A job in which the first rank decides everything, and the others only take a part of its work."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import torch.distributed as dist

from earful.runtime.prefetch import prefetch
from earful.runtime.world import World, leave

Item = TypeVar("Item")
Result = TypeVar("Result")
_Order = tuple[Callable[[Any], Any], list[Any]]


class WorkerPool:
    def __init__(self, world: World, workers: int) -> None:
        """`workers` are this rank's threads."""
        self._world = world
        self._workers = workers
        self._in_round = False

    def map(
        self, work: Callable[[Item], Result], items: Iterable[Item], per_thread: int
    ) -> Generator[Result, None, None]:
        """On the first rank. The work, items and results are pickled. A round has `per_thread` items each."""
        size = self._world.size
        items = iter(items)
        if size == 1:
            yield from prefetch(work, items, self._workers, per_thread * self._workers, writes=True)
        while taken := list(islice(items, size * self._workers * per_thread)):
            ends = [len(taken) * rank // size for rank in range(size + 1)]
            for results in self._round([(work, taken[ends[n] : ends[n + 1]]) for n in range(size)]) or ():
                if isinstance(results, Exception):
                    raise results
                yield from results

    @contextmanager
    def leading(self) -> Iterator[None]:
        """On the first rank. The others end with this block, also if it fails."""
        try:
            yield
        finally:
            if self._world.size > 1 and not self._in_round:
                self._round([None] * self._world.size)
                leave(self._world)

    def serve(self) -> None:
        """On the others."""
        while self._round(None) is not None:
            pass
        leave(self._world)

    def _round(self, orders: list[_Order] | list[None] | None) -> list[Any] | None:
        """Each rank's results or its failure, on the first rank. `None` at the end."""
        world = self._world
        self._in_round = True
        mine: list[Any] = [None]
        dist.scatter_object_list(mine, orders, group=world.control)
        if mine[0] is None:
            return None
        work, items = mine[0]
        results: object
        try:
            results = list(prefetch(work, items, self._workers, len(items), writes=True))
        except Exception as error:
            results = error
        gathered = [results] * world.size
        dist.gather_object(results, gathered if world.is_main else None, group=world.control)
        self._in_round = False
        return gathered
