"""The settings that torch reads from the environment, once. Whatever the user has set there stays."""

import os

_ALLOCATOR = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
_WAITING = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")


def configure_torch() -> None:
    """Call it before torch is imported, or at least before it uses a GPU.

    Processes that this one starts inherit the settings.
    """
    if not any(name in os.environ for name in _ALLOCATOR):
        # Batches of many shapes fragment segments of a fixed size: a run could reserve half as much again.
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    if not any(name in os.environ for name in _WAITING):
        # An idle thread soon sleeps. Spinning, it would keep the thread that it waits for off a busy CPU.
        os.environ["GOMP_SPINCOUNT"] = "2000"
