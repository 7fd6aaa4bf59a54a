"""Lets tests that are written for a CPU check Triton kernels: on a GPU if there is one, else in the interpreter."""

import importlib.util
import itertools
import os

import pytest
import torch
from torch.utils._pytree import tree_map

import hodsl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_TRITON = importlib.util.find_spec("triton") is not None

needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="there is no GPU")
TRITON = pytest.param("triton", marks=needs_triton)


def skip_in_the_interpreter(backend):
    if backend == "triton" and DEVICE == "cpu":
        pytest.skip("too large for Triton's interpreter; it runs on a GPU")


def moved(tree, device):
    return tree_map(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, tree)


def run_on(layer, device):
    """Makes the layer take tensors from any device, compute on `device`, and give its results on the CPU."""

    def forward(data=None, /, **tensors):
        del layer.forward
        try:
            state = moved(dict(itertools.chain(layer.named_parameters(), layer.named_buffers())), device)
            result = torch.func.functional_call(layer, state, (moved(data, device),), moved(tensors, device))
        finally:
            layer.forward = forward
        return moved(result, "cpu")

    layer.forward = forward
    return layer


def compiling_for(device, compile=hodsl.compile):
    """`hodsl.compile`, but Triton layers run on `device`."""

    def compile_for_device(source, **options):
        layer = compile(source, **options)
        return run_on(layer, device) if options.get("backend") == "triton" else layer

    return compile_for_device


def set_up_triton():
    if DEVICE == "cpu":
        os.environ.setdefault("TRITON_INTERPRET", "1")  # before Triton is imported
    if folder := os.environ.get("HODSL_TEST_KERNELS"):
        importlib.import_module("tests.triton_binaries").note_launches(folder)
