"""Trying a model on noise, to see what an update costs."""

import re
import resource
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from earful.batch import FRAME_HOP, Batch
from earful.objective import Objective


def synthetic_batch(objective: Objective, rows: int, samples: int, classes: int, seed: int = 0) -> Batch:
    rng = np.random.default_rng(seed)
    audio = 0.1 * rng.standard_normal((rows, samples), dtype=np.float32)
    labels = list(rng.integers(classes, size=(rows, samples // FRAME_HOP)))
    return Batch(torch.from_numpy(audio), objective.target_drawer()(audio, labels, rng), seed)


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def peak_memory(device: torch.device) -> int:
    """Bytes: those of a GPU's tensors, or all of the process's on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError):  # On Linux, getrusage would count the parent process too.
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
