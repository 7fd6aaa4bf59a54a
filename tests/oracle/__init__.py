"""The language as slow, plain loops over one graph. It shares only the parser with the compiler."""

from tests.oracle.interpreter import run
from tests.oracle.tensors import Tensor

__all__ = ["Tensor", "run"]
