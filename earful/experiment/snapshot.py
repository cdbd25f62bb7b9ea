"""A copy of a run's state in CPU memory, which is written to disk while training goes on."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from earful.experiment.checkpoint import Checkpoint


class Snapshots:
    """Each snapshot overwrites the one before: fresh memory costs more than the copying does."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []

    def take(self, checkpoint: Checkpoint) -> Checkpoint:
        """Storage by storage, so that tensors which share one still do."""
        spare: dict[int, list[Tensor]] = defaultdict(list)
        for buffer in self._buffers:
            spare[len(buffer)].append(buffer)
        copies: dict[tuple[torch.device, int], Tensor] = {}

        def copy(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            key = tensor.device, storage.data_ptr()
            size = storage.nbytes()
            if key not in copies:
                buffer = spare[size].pop() if spare[size] else torch.empty(size, dtype=torch.uint8)
                copies[key] = buffer.copy_(tensor.new_empty(0, dtype=torch.uint8).set_(storage))
            return torch.empty(0, dtype=tensor.dtype).set_(
                copies[key].untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
            )

        snapshot = tree_map_only(Tensor, copy, checkpoint)
        self._buffers = list(copies.values())
        return snapshot
