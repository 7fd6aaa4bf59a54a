"""Subgraph GNNs. `X[i,j]` is the state of node j in the subgraph of node i, and the result has X's tuples.

`A` is the adjacency. It holds nothing, a weight, or a feature as wide as the messages that it multiplies.
"""

from torch import nn

from hodsl.nn.layer import Layer, MakeMLP, check_conv, mlp


class NGNNConv(Layer):
    """Message passing inside each subgraph. Called with `X` and `A`.

    Zhang and Li, "Nested Graph Neural Networks", NeurIPS 2021.
    """

    def __init__(
        self, in_channels: int, out_channels: int, aggr: str = "sum", *, mlp: MakeMLP = mlp, **options: str
    ) -> None:
        check_conv(in_channels, out_channels, mlp, aggr=aggr)
        rules = f"H[i,j] = {aggr}_k mlp(X[i,k]) * A[k,j] on X[i,j]"
        super().__init__(rules, {"mlp": mlp(in_channels, out_channels)}, **options)


class I2Conv(Layer):
    """Message passing inside the subgraph of each edge `(i, j)`. Called with `X`, of order three, and `A`.

    Huang, Peng, Ma and Zhang, "Boosting the Cycle Counting Power of Graph Neural Networks with I2-GNNs", ICLR 2023.
    """

    def __init__(
        self, in_channels: int, out_channels: int, aggr: str = "sum", *, mlp: MakeMLP = mlp, **options: str
    ) -> None:
        check_conv(in_channels, out_channels, mlp, aggr=aggr)
        rules = f"H[i,j,k] = {aggr}_l mlp(X[i,j,l]) * A[l,k] on X[i,j,k]"
        super().__init__(rules, {"mlp": mlp(in_channels, out_channels)}, **options)


class SSWLConv(Layer):
    """Message passing inside each subgraph, and across the subgraphs of adjacent roots. Called with `X` and `A`.

    Zhang, Feng, Du, He and Wang, "A Complete Expressiveness Hierarchy for Subgraph GNNs via Subgraph
    Weisfeiler-Lehman Tests", ICML 2023.
    """

    def __init__(
        self, in_channels: int, out_channels: int, aggr: str = "sum", *, mlp: MakeMLP = mlp, **options: str
    ) -> None:
        check_conv(in_channels, out_channels, mlp, aggr=aggr)
        rules = f"""
            inside[i,j] = {aggr}_k X[i,k] * A[k,j] on X[i,j]
            across[i,j] = {aggr}_k A[i,k] * X[k,j] on X[i,j]
            H[i,j] = mlp(cat(X[i,j], inside[i,j], across[i,j]))
        """
        super().__init__(rules, {"mlp": mlp(3 * in_channels, out_channels)}, **options)


class DSSGNNConv(Layer):
    """Message passing inside each subgraph, and on the graph that pools them all. Called with `X` and `A`.

    Bevilacqua, Frasca, Lim and others, "Equivariant Subgraph Aggregation Networks", ICLR 2022.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        aggr: str = "sum",
        pool: str = "mean",
        *,
        mlp: MakeMLP = mlp,
        **options: str,
    ) -> None:
        check_conv(in_channels, out_channels, mlp, aggr=aggr, pool=pool)
        rules = f"""
            inside[i,j] = {aggr}_k X[i,k] * A[k,j] on X[i,j]
            context[j] = {pool}_i X[i,j]
            shared[j] = {aggr}_k A[j,k] * context[k]
            H[i,j] = mlp(cat(inside[i,j], shared[j]))
        """
        super().__init__(rules, {"mlp": mlp(2 * in_channels, out_channels)}, **options)


class GNNAKConv(Layer):
    """Message passing inside each subgraph, then its subgraph, centroid and context encodings. Called with `X` and `A`.

    Zhao, Jin, Akoglu and Shah, "From Stars to Subgraphs: Uplifting Any GNN with Local Structure Awareness", ICLR 2022.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        aggr: str = "sum",
        pool: str = "mean",
        *,
        mlp: MakeMLP = mlp,
        **options: str,
    ) -> None:
        check_conv(in_channels, out_channels, mlp, aggr=aggr, pool=pool)
        rules = f"""
            inside[i,j] = {aggr}_k message(X[i,k]) * A[k,j] on X[i,j]
            subgraph[i] = {pool}_j inside[i,j]
            centroid[i] = inside[i,i]
            context[j] = {pool}_i inside[i,j]
            H[i,j] = mlp(cat(subgraph[i], centroid[i], context[j])) on X[i,j]
        """
        modules = {"message": mlp(in_channels, in_channels), "mlp": mlp(3 * in_channels, out_channels)}
        super().__init__(rules, modules, **options)


class SUNConv(Layer):
    """Mixes seven equivariant terms, with one set of weights for roots and one for the rest. Called with `X` and `A`.

    Frasca, Bevilacqua, Bronstein and Maron, "Understanding and Extending Subgraph GNNs by Rethinking Their
    Symmetries", NeurIPS 2022.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        aggr: str = "sum",
        pool: str = "mean",
        *,
        mlp: MakeMLP = mlp,
        **options: str,
    ) -> None:
        check_conv(in_channels, out_channels, mlp, aggr=aggr, pool=pool)
        rules = f"""
            inside[i,j] = {aggr}_k message(X[i,k]) * A[k,j] on X[i,j]
            root[i] = X[i,i]
            context[j] = {pool}_i X[i,j]
            subgraph[i] = {pool}_j X[i,j]
            shared[j] = {pool}_i inside[i,j]
            Z[i,j] = cat(X[i,j], root[i], root[j], inside[i,j], context[j], subgraph[i], shared[j])
            H[i,j] = mlp(diagonal(Z[i,j]) if i == j else other(Z[i,j]))
        """
        modules = {
            "message": mlp(in_channels, in_channels),
            "diagonal": nn.Linear(7 * in_channels, in_channels),
            "other": nn.Linear(7 * in_channels, in_channels),
            "mlp": mlp(in_channels, out_channels),
        }
        super().__init__(rules, modules, **options)
