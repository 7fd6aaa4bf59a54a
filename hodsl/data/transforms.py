"""A sampler as a PyG transform."""

import copy
from collections.abc import Callable
from typing import Any

from hodsl.errors import HodslError
from hodsl.packed import pack
from hodsl.tables.axes import describe
from hodsl.tensors import SparseTensor


class Sample:
    """A transform that stores `sampler(data, **options)` as `data[name]`, as in `Sample("X", k_hop, hops=3)`.

    On one graph it stores the packed form, which PyG can collate and save. On a Batch it stores the SparseTensor.
    """

    def __init__(self, name: str, sampler: Callable[..., SparseTensor], /, **options: Any) -> None:
        if not isinstance(name, str) or not name.isidentifier() or not callable(sampler):
            raise HodslError('Sample takes a name and a sampler, as in Sample("X", hodsl.data.k_hop, hops=3)')
        self.name, self.sampler, self.options = name, sampler, options

    def __call__(self, data: Any) -> Any:
        tensor = self.sampler(data, **self.options)
        if not isinstance(tensor, SparseTensor):
            raise HodslError(f"{self!r} must give a SparseTensor, but gave {describe(tensor)}")
        batched = hasattr(data, "num_graphs")
        if batched and all(axis.counts is None for axis in tensor.pattern.axes):
            raise HodslError(f"{self!r} was given a Batch, so it must pass batch= to the SparseTensor that it makes")
        data = copy.copy(data)
        data[self.name] = tensor if batched else pack(tensor)
        return data

    def __repr__(self) -> str:
        """PyG compares this with the one that a processed data set was made with."""
        options = [f"{name}={value!r}" for name, value in self.options.items()]
        return (
            f"Sample({', '.join([repr(self.name), getattr(self.sampler, '__name__', repr(self.sampler)), *options])})"
        )
