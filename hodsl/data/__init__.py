"""Tuple samplers, and the ways to load their results. torch_geometric is imported only by `Loader`."""

from hodsl.data.graphs import adjacency
from hodsl.data.samplers import all_pairs, edge_rooted, k_hop, resistance

__all__ = ["adjacency", "all_pairs", "edge_rooted", "k_hop", "resistance"]
