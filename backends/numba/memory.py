"""Allocates a kernel's results."""

import ctypes
import functools
import mmap
from collections.abc import Callable

import torch

_CPU = torch.device("cpu")
_HUGE_PAGE = 2 << 20


@functools.cache
def _madvise() -> Callable:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return madvise


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Asks Linux for huge pages, as NumPy does: faulting in small ones can take longer than the kernel itself."""
    tensor = torch.empty(shape, dtype=dtype, device=_CPU)
    if tensor.nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise()(tensor.data_ptr() + skipped, tensor.nbytes - mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
    return tensor
