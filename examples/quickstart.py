"""Learn to count triangles, which ordinary message passing cannot do.

Every node here has four neighbours, so to a GNN with one state for each node all these graphs look the same. A
state for each pair of nodes tells them apart.
"""

import torch
from torch import Tensor, nn

import hodsl

NODES = 12
WIDTH = 16

TRIANGLES = "t[] = sum_{i,j,k} A[i,j] * A[j,k] * A[k,i]"
MODEL = """
X[i,j] = embed(D[i,j])
H[i,j] = relu(X[i,j] + sum_k message(X[i,k]) * A[k,j]) on X[i,j]
h[i] = sum_j H[i,j]
y[] = head(mean_i h[i])
"""


def random_regular_graph() -> Tensor:
    """The edges of two random tours of all the nodes, drawn until they share none."""
    while True:
        tours = torch.rand(2, NODES).argsort()
        edges = torch.stack([tours.flatten(), tours.roll(1, dims=1).flatten()])
        edges = torch.cat([edges, edges.flip(0)], dim=1).unique(dim=1)
        if edges.shape[1] == 4 * NODES:
            return edges


def random_batch(graphs: int) -> hodsl.SparseTensor:
    edge_index = torch.cat([random_regular_graph() + graph * NODES for graph in range(graphs)], dim=1)
    batch = torch.arange(graphs).repeat_interleave(NODES)
    return hodsl.SparseTensor(edge_index, shape=(len(batch), len(batch)), batch=batch)


def main() -> None:
    torch.manual_seed(0)
    A, held_out_A = random_batch(64), random_batch(64)

    # A rule with no weights makes the labels. It meets each triangle in all six orders.
    count_triangles = hodsl.compile(TRIANGLES)
    y, held_out_y = count_triangles(A=A) / 6, count_triangles(A=held_out_A) / 6

    # The model has a state for each pair of nodes at most two hops apart, and starts from their distance.
    D, held_out_D = hodsl.data.k_hop(A, 2), hodsl.data.k_hop(held_out_A, 2)
    model = hodsl.compile(
        MODEL, embed=nn.Embedding(3, WIDTH), message=nn.Linear(WIDTH, WIDTH), head=nn.Linear(WIDTH, 1)
    )
    print(model.plan(A=A, D=D), end="\n\n")

    steps = 300
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03, betas=(0.9, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(A=A, D=D).squeeze(1), y).backward()
        optimizer.step()
        schedule.step()
        if step == 1 or step % 50 == 0:
            with torch.no_grad():
                error = nn.functional.l1_loss(model(A=held_out_A, D=held_out_D).squeeze(1), held_out_y)
            print(f"step {step:3}  held-out error {error:.3f} triangles")

    best_constant_error = (held_out_y - held_out_y.median()).abs().mean()
    print(f"ordinary message passing gives every graph one answer, and errs by at least {best_constant_error:.3f}")


if __name__ == "__main__":
    main()
