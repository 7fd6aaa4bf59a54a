"""A tensor as a dict from index tuples to features."""

import itertools
from dataclasses import dataclass

import torch


def all_tuples(shape):
    return itertools.product(*map(range, shape))


@dataclass
class Tensor:
    shape: tuple
    entries: dict  # in the order of storage
    zero: torch.Tensor  # what a missing tuple reads as
    plain: bool = False
    valueless: bool = False
    present_everywhere: bool = False

    @classmethod
    def from_tuples(cls, shape, tuples, values=None):
        stored = torch.ones(len(tuples), dtype=torch.int64) if values is None else values
        entries = dict(zip(map(tuple, tuples), stored))
        return cls(tuple(shape), entries, stored.new_zeros(stored.shape[1:]), valueless=values is None)

    @classmethod
    def from_plain(cls, data, order):
        shape = tuple(data.shape[:order])
        return cls(shape, {at: data[at] for at in all_tuples(shape)}, data.new_zeros(data.shape[order:]), plain=True)

    @property
    def tuples(self):
        return list(self.entries)

    @property
    def values(self):
        return stack(self.entries.values(), self.zero)

    def read(self, at):
        return self.entries.get(at, self.zero)


def stack(features, like):
    """One row a feature; `like` gives the shape and dtype when there are none."""
    features = list(features)
    return torch.stack(features) if features else like.new_zeros(0, *like.shape)
