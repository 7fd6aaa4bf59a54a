"""Train on several processes with torch's own DistributedDataParallel.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/distributed.py

The model learns to count triangles. Each process draws graphs of its own, and builds its own index tables.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import hodsl

WIDTH = 16

MODEL = """
X[i,j] = embed(D[i,j])
H[i,j] = relu(X[i,j] + sum_k message(X[i,k]) * A[k,j]) on X[i,j]
y[] = head(mean_i sum_j H[i,j])
"""

count_triangles = hodsl.compile("y[] = sum_{i,j,k} A[i,j] * A[j,k] * A[k,i] / 6")


def make_model() -> nn.Module:
    return hodsl.compile(MODEL, embed=nn.Embedding(3, WIDTH), message=nn.Linear(WIDTH, WIDTH), head=nn.Linear(WIDTH, 1))


def random_graph(number: int) -> Tensor:
    nodes = 8 + number % 5
    upper = (torch.rand(nodes, nodes, generator=torch.Generator().manual_seed(number)) < 0.3).triu(1)
    return upper | upper.t()


def loss_on(model: nn.Module, numbers: range, device: torch.device) -> Tensor:
    graphs = [random_graph(number) for number in numbers]
    batch = torch.repeat_interleave(torch.tensor([len(graph) for graph in graphs]))
    A = hodsl.SparseTensor(torch.block_diag(*graphs).nonzero().t(), shape=(len(batch),) * 2, batch=batch).to(device)
    predicted = model(A=A, D=hodsl.data.k_hop(A, 2))
    return (predicted.squeeze(1) - count_triangles(A=A)).square().mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--graphs", type=int, default=16, help="in each process's batch")
    parser.add_argument("--cuda", action="store_true", help="use a GPU for each process")
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun; see --help")

    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if options.cuda else "cpu")
    if options.cuda:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if options.cuda else "gloo")
    rank, processes = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = DistributedDataParallel(make_model().to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(options.steps):
        first = (step * processes + rank) * options.graphs
        optimizer.zero_grad()
        loss = loss_on(model, range(first, first + options.graphs), device)
        loss.backward()  # averages the gradients over the processes
        optimizer.step()
        if step % 50 == 0 or step == options.steps - 1:
            dist.all_reduce(total := loss.detach())
            if rank == 0:
                print(f"step {step + 1:3}  loss {total / processes:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
