"""Train a subgraph GNN, written as hodsl rules, to predict a property of molecules.

X[i,j] is the state of atom j in the subgraph around atom i.
"""

import argparse
import math
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import tqdm

import hodsl
from examples.molecules import ATOM_TYPES, BOND_TYPES, Batch, Molecules, load_molecules

HOPS = 3

EMBED = "X[i,j] = root(atom[i]) + member(atom[j]) + distance(D[i,j]) on D[i,j]"
LAYER = "H[i,j] = X[i,j] + mlp(X[i,j] + sum_k relu(X[i,k] + bond(A[k,j]))) on X[i,j]"
POOL = """
h[i] = mean_j X[i,j]
y[] = head(sum_i h[i])
"""


def mlp(width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(width, width, bias=False),
        nn.BatchNorm1d(width),
        nn.ReLU(),
        nn.Linear(width, width, bias=False),
        nn.BatchNorm1d(width),
        nn.ReLU(),
    )


def head(width: int) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm1d(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))


class SubgraphGNN(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embed = hodsl.compile(
            EMBED,
            root=nn.Embedding(ATOM_TYPES, width),
            member=nn.Embedding(ATOM_TYPES, width),
            distance=nn.Embedding(HOPS + 1, width),
        )
        self.layers = nn.ModuleList(
            hodsl.compile(LAYER, mlp=mlp(width), bond=nn.Embedding(BOND_TYPES, width)) for _ in range(layers)
        )
        self.pool = hodsl.compile(POOL, head=head(width))

    def forward(self, graphs: Batch) -> Tensor:
        nodes = len(graphs.atoms)
        A = hodsl.SparseTensor(graphs.edge_index, graphs.bonds, shape=(nodes, nodes), batch=graphs.batch)
        X = self.embed(atom=graphs.atoms, D=hodsl.data.k_hop(A, HOPS))
        for layer in self.layers:
            X = layer(X=X, A=A)
        return self.pool(X=X).squeeze(1)


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, graphs: Batch) -> float:
    model.train()
    optimizer.zero_grad()
    loss = nn.functional.l1_loss(model(graphs), graphs.y)
    loss.backward()
    optimizer.step()
    return loss.item()


@torch.no_grad()
def mean_absolute_error(model: nn.Module, molecules: Molecules, batch_size: int) -> float:
    model.eval()
    predictions = [model(molecules.collate(ids)) for ids in torch.arange(len(molecules)).split(batch_size)]
    return nn.functional.l1_loss(torch.cat(predictions), molecules.y).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds train.npz, val.npz and test.npz")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    train, validation, test = (load_molecules(args.folder, split) for split in ("train", "val", "test"))
    steps = math.ceil(len(train) / args.batch_size)
    model = SubgraphGNN(args.width, args.layers)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.learning_rate, total_steps=args.epochs * steps)

    for epoch in range(1, args.epochs + 1):
        start, loss = time.perf_counter(), 0.0
        # Even batches: BatchNorm cannot train on a last batch of one graph.
        for ids in tqdm(torch.randperm(len(train)).tensor_split(steps), desc=f"epoch {epoch}", leave=False):
            loss += train_step(model, optimizer, train.collate(ids)) / steps
            schedule.step()
        seconds = time.perf_counter() - start
        error = mean_absolute_error(model, validation, args.batch_size)
        print(f"epoch {epoch:3}  {seconds:5.1f} s  training loss {loss:.4f}  validation error {error:.4f}")
    print(f"test error {mean_absolute_error(model, test, args.batch_size):.4f}")


if __name__ == "__main__":
    main()
