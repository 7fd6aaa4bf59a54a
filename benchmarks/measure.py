"""Measure the time and the peak memory of a step."""

import ctypes
import platform
import random
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

import hodsl

M_MMAP_THRESHOLD = -3  # from glibc's malloc.h


def median_seconds(steps: Mapping[str, Callable[[], object]], rounds: int, device: torch.device) -> dict[str, float]:
    """The steps take turns, so that a slow spell of the machine falls on all of them.

    Each turn starts with an untimed call, so that no step pays for the heap and caches that another left.
    """
    rng = random.Random(0)
    synchronize = torch.get_device_module(device).synchronize
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in rng.sample(list(steps.items()), len(steps)):
            step()
            synchronize(device)
            start = time.perf_counter()
            step()
            synchronize(device)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples) for name, samples in seconds.items()}


def can_measure_memory(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and _has_glibc() and Path("/proc/self/clear_refs").exists())


def release_freed_blocks() -> None:
    """Make resident memory follow live memory. This slows allocation for the rest of the process."""
    if _has_glibc():
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 64 * 1024)


def peak_bytes(step: Callable[[], object], device: torch.device) -> int:
    """How far a warm step raises memory use: its results and temporaries, but not its operands or tables."""
    step()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    # Resident memory counts the pages of any allocator, where torch's profiler sees only its own.
    hodsl.release_memory()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _peak_resident_bytes()
    step()
    return _peak_resident_bytes() - before


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def _peak_resident_bytes() -> int:
    kibibytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return 1024 * int(kibibytes)
