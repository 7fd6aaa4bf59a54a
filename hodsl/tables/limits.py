"""Refuses a table that cannot fit, before it is allocated."""

import functools
import os

import torch

MOST_ROWS = 2**31 - 1  # kernels hold row numbers in 32 bits


class TableError(Exception):
    """A table cannot be built: the cause and a fix. The step that asked for it adds its place in the rule."""


@functools.cache
def _memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else float("inf")


def check_size(rows: int, row_bytes: int, device: torch.device) -> None:
    if rows > MOST_ROWS or rows * row_bytes > _memory(device):
        raise TableError(
            f"this needs {rows:,} tuples and {rows * row_bytes / 1e9:,.1f} GB, which is more than {device} can hold",
            "limit the tuples with `on` or `if`, or use a smaller batch",
        )
