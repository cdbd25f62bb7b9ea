"""Getting the most out of the hardware at hand."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.utils.deterministic

from earful.errors import UserError
from earful.settings import Settings, setting

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


@dataclass(frozen=True)
class DeviceConfig(Settings):
    """Hardware"""

    device: str = setting(
        "auto",
        "auto: a GPU if the machine has one; one that torch cannot use is an error",
        choices=("auto", "cpu", "cuda"),
    )


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        fast_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        if precision == "bf16" and not fast_bf16:
            raise UserError("This GPU has no bf16. Use --precision fp16.")
        return _DTYPES.get(precision, torch.bfloat16 if fast_bf16 else torch.float16)
    fast_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return _DTYPES.get(precision, torch.bfloat16 if fast_bf16 else torch.float32)


def tune_for_training(device: torch.device) -> None:
    tune(device)
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32, which cuDNN's convolutions use by default.


def tune(device: torch.device) -> None:
    if device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each shape. Flash attention does not.
    elif device.type == "cpu":
        keep_heap()


@contextmanager
def deterministic_algorithms() -> Iterator[None]:
    """Enter it before the first product on a GPU, which is when cuBLAS reads its setting."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def keep_heap() -> None:
    """Have glibc reuse freed memory. Otherwise every large CPU tensor is faulted in page by page."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def seed_generators(seed: int, device: torch.device) -> None:
    """`torch.manual_seed` for this device alone, which is far cheaper."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
