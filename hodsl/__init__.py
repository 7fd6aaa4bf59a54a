"""A compiler for high-order graph message passing."""

from hodsl import data, nn
from hodsl.backends.numba.memory import release_memory
from hodsl.errors import HodslError
from hodsl.module import Module, compile
from hodsl.plan import Plan
from hodsl.tensors import MaskedTensor, SparseTensor

__all__ = ["HodslError", "MaskedTensor", "Module", "Plan", "SparseTensor", "compile", "data", "nn", "release_memory"]
