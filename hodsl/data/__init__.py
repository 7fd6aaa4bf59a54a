"""Tuple samplers, and the ways to load their results. Only a running `Loader` imports torch_geometric."""

from hodsl.data.graphs import adjacency
from hodsl.data.loader import Loader
from hodsl.data.samplers import all_pairs, edge_rooted, k_hop, resistance
from hodsl.data.transforms import Sample
from hodsl.packed import pack, unpack

__all__ = ["Loader", "Sample", "adjacency", "all_pairs", "edge_rooted", "k_hop", "pack", "resistance", "unpack"]
