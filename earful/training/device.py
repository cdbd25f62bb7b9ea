"""Getting the most out of the hardware at hand."""

import ctypes
import platform

import torch

from earful.errors import UserError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        fast_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        if precision == "bf16" and not fast_bf16:
            raise UserError("This GPU has no bf16. Use --precision fp16.")
        return _DTYPES.get(precision, torch.bfloat16 if fast_bf16 else torch.float16)
    fast_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return _DTYPES.get(precision, torch.bfloat16 if fast_bf16 else torch.float32)


def tune_for_training(device: torch.device) -> None:
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32, which cuDNN's convolutions use by default.
    elif device.type == "cpu":
        keep_heap()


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
