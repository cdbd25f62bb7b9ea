"""The processes of a job, and the little they say to each other besides gradients."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from earful.errors import UserError

Value = TypeVar("Value")


@dataclass(frozen=True)
class Place:
    """Where a process stands in its job."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    rendezvous: str = "env://"


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    control: Any = None  # A gloo group: messages between hosts never wait for a GPU.

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, *numbers: float) -> list[float]:
        totals = torch.tensor(numbers, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(totals, group=self.control)
        return totals.tolist()

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.control)
        return values


def join(place: Place, patience: timedelta = timedelta(minutes=30)) -> World:
    device = _choose_device(place)
    if "OMP_NUM_THREADS" not in os.environ and place.local_size > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // place.local_size))
    if place.size == 1:
        return World(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, place.rendezvous, rank=place.rank, world_size=place.size)
    return World(device, place.rank, place.size, dist.new_group(backend="gloo", timeout=patience))


def leave(world: World) -> None:
    """For a clean end only. In an error path a collective would hide the cause, and hang."""
    if world.size > 1:
        world.sum(0)
        dist.destroy_process_group()


def _choose_device(place: Place) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    bound_by_slurm = visible == 1 and "SLURM_LOCALID" in os.environ and place.rendezvous == "env://"
    if place.local_size > visible and not bound_by_slurm:
        raise UserError(
            f"{place.local_size} processes run on this machine, but it shows {visible} GPUs. "
            "Lower --world-size, or check CUDA_VISIBLE_DEVICES."
        )
    device = torch.device("cuda", place.local_rank % visible)
    torch.cuda.set_device(device)
    return device
