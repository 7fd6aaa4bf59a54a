"""Published high-order layers. Each is a few lines of rules, which `print(layer)` shows."""

from hodsl.nn.attention import EdgeTransformer, SubgraphAttention, TriangleAttention
from hodsl.nn.layer import mlp
from hodsl.nn.pairs import DRFWLConv, IGNConv, PPGNConv, TriangleMultiplication
from hodsl.nn.subgraphs import DSSGNNConv, GNNAKConv, I2Conv, NGNNConv, SSWLConv, SUNConv

__all__ = [
    "DRFWLConv",
    "DSSGNNConv",
    "EdgeTransformer",
    "GNNAKConv",
    "I2Conv",
    "IGNConv",
    "NGNNConv",
    "PPGNConv",
    "SSWLConv",
    "SUNConv",
    "SubgraphAttention",
    "TriangleAttention",
    "TriangleMultiplication",
    "mlp",
]
