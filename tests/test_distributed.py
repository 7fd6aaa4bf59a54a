"""Two processes under torchrun, on loopback, against one. Run as a script, this file is such a process."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import hodsl
from examples import distributed

pytestmark = pytest.mark.skipif(not dist.is_available() or not dist.is_gloo_available(), reason="torch has no gloo")

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")
RULE = "H[i,j] = w * (sum_k softmax_k(f(X[i,k])) * X[k,j]) on X[i,j]"
CASES = [(backend, masked) for backend in ("scatter", "numba") for masked in (False, True)]


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    loopback = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | ({"GLOO_SOCKET_IFNAME": loopback} if loopback else {})
    command += [f"--master-port={port}", *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def gradients(backend, masked, numbers, wrap=lambda layer: layer):
    """Of two steps, since DDP notices a parameter that it lost track of only in the second."""
    torch.manual_seed(0)
    layer = hodsl.compile(RULE, backend=backend, f=nn.Linear(2, 2), w=nn.Parameter(torch.ones(2)), idle=nn.Linear(1, 1))
    graphs = [distributed.random_graph(number) for number in numbers]
    batch = torch.repeat_interleave(torch.tensor([len(graph) for graph in graphs]))
    values = torch.cat([graph.nonzero().float().sin() for graph in graphs])
    X = hodsl.SparseTensor(torch.block_diag(*graphs).nonzero().t(), values, shape=(len(batch),) * 2, batch=batch)
    model = wrap(layer)
    for _ in range(2):
        result = model(X=X.to_masked()).data if masked else model(X=X).values
        (result.square().sum() / len(graphs)).backward()
    return {name: parameter.grad for name, parameter in layer.named_parameters()}


def test_two_processes_give_the_gradients_of_one(tmp_path):
    torchrun(__file__, tmp_path)
    expected = [gradients(*case, range(6)) for case in CASES]
    assert all(each["f.weight"].any() and each["idle.weight"] is None for each in expected)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, rtol=1e-4, atol=1e-5)


def test_the_example_trains_as_one_process_would():
    printed = torchrun(ROOT / "examples" / "distributed.py", "--steps=4", "--graphs=3")
    torch.manual_seed(0)
    model = distributed.make_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for step in range(4):
        optimizer.zero_grad()
        (loss := distributed.loss_on(model, range(6 * step, 6 * step + 6), CPU)).backward()
        optimizer.step()
    assert float(printed.split()[-1]) == pytest.approx(loss.item(), rel=1e-3)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    mine = range(dist.get_rank(), 6, 2)

    def parallel(layer):
        return DistributedDataParallel(layer, find_unused_parameters=True)

    torch.save([gradients(*case, mine, parallel) for case in CASES], Path(sys.argv[1], f"{dist.get_rank()}.pt"))
    dist.destroy_process_group()
