"""Lets tests that are written for a CPU check Triton kernels: on a GPU if there is one, else in the interpreter."""

import contextlib
import importlib.util
import os

import pytest
import torch
from torch.nn.utils.stateless import _reparametrize_module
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


@contextlib.contextmanager
def visiting(layer, device):
    """The layer's weights are on `device`, and still get their gradients and running statistics where they live."""
    buffers = dict(layer.named_buffers())
    state = moved(dict(layer.named_parameters()) | buffers, device)
    lowered = torch.is_autocast_enabled("cpu")
    autocast = torch.autocast(torch.device(device).type, torch.get_autocast_dtype("cpu"), enabled=lowered)
    with _reparametrize_module(layer, state, tie_weights=True), autocast:
        yield
    for name, buffer in buffers.items():
        buffer.data.copy_(state[name].detach())


def run_triton_layers_on(device, monkeypatch):
    """Layers with backend="triton" then take tensors from the CPU, compute on `device`, and give results on the CPU."""

    def there(method):
        def wrapper(layer, /, *data, **tensors):
            if layer._rules["backend"] != "triton":
                return method(layer, *data, **tensors)
            with visiting(layer, device):
                return moved(method(layer, *moved(data, device), **moved(tensors, device)), "cpu")

        return wrapper

    for name in ("forward", "plan"):
        monkeypatch.setattr(hodsl.Module, name, there(getattr(hodsl.Module, name)))


def set_up_triton():
    if DEVICE == "cpu":
        os.environ.setdefault("TRITON_INTERPRET", "1")  # before Triton is imported
    if folder := os.environ.get("HODSL_TEST_KERNELS"):
        importlib.import_module("tests.triton_binaries").note_launches(folder)
