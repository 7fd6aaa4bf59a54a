"""Runs a kernel on the OpenMP threads that torch already has.

Numba's own thread pool would compete with them, alter torch's thread count, and not survive a fork.
"""

import ctypes
import functools
import os
from collections.abc import Callable

import torch

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True  # the parent's pool has no threads here, and waiting for them would hang


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@functools.cache
def _openmp() -> Callable | None:
    parallel = getattr(ctypes.CDLL(None), "GOMP_parallel", None) if os.name == "posix" else None
    if parallel:
        parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


def available() -> int:
    return 1 if _forked or _openmp() is None else torch.get_num_threads()


@functools.cache
def _function(address: int) -> Callable:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)


def run(kernel: int, job: int, threads: int) -> None:
    """Calls the function at `kernel` with the address `job` on each thread, and waits for them all."""
    if threads > 1 and (parallel := _openmp()):
        parallel(kernel, job, threads, 0)
    else:
        _function(kernel)(job)
