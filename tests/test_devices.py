"""Which backend each device gets, and that no stage assumes a CPU."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hodsl.backends import choice
from hodsl.backends.choice import choose_backend
from tests.devices import needs_triton
from tests.small import refusal

CUDA = torch.device("cuda", 0)


@pytest.fixture
def machine(monkeypatch):
    def pretend(triton=True, capability=(9, 0), hip=None):
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: object() if triton else None)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(choice, "_has_compiler", lambda: True)

    return pretend


@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (12, 0)], ids=str)
def test_cuda_gets_fused_kernels(machine, capability):
    machine(capability=capability)
    assert choose_backend("auto", CUDA) == ("triton", "the inputs are on cuda")
    assert choose_backend("scatter", CUDA) == ("scatter", "forced")
    assert "Numba runs on the CPU" in refusal(choose_backend, "numba", CUDA)


@pytest.mark.parametrize(
    ("lack", "why"),
    [({"triton": False}, "not installed"), ({"capability": (7, 5)}, "capability 8.0"), ({"hip": "6.4"}, "NVIDIA")],
    ids=["missing", "old card", "amd"],
)
def test_cuda_falls_back_to_scatter_and_says_why(machine, lack, why):
    machine(**lack)
    backend, reason = choose_backend("auto", CUDA)
    assert backend == "scatter" and why in reason
    assert reason in refusal(choose_backend, "triton", CUDA)


def test_mps_gets_scatter(machine):
    machine()
    mps = torch.device("mps")
    assert choose_backend("auto", mps) == ("scatter", "no fused backend runs on mps")
    assert all("the inputs are on mps" in refusal(choose_backend, fused, mps) for fused in ("numba", "triton"))


def passes_alone(file, **environment):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", file]
    run = subprocess.run(
        command, cwd=Path(__file__).parent, env=os.environ | environment, capture_output=True, text=True
    )
    print(run.stdout, run.stderr)
    return run.returncode == 0


@pytest.mark.skipif(torch.accelerator.is_available(), reason="torch takes one kind of accelerator, and has a real one")
def test_no_stage_assumes_a_cpu():
    assert passes_alone("on_accelerator.py")


@needs_triton
def test_launches_go_through_the_real_dispatch():
    assert passes_alone("on_idle_card.py", TRITON_INTERPRET="0")


def test_without_a_c_compiler_a_card_gets_scatter(machine, monkeypatch):
    machine()
    monkeypatch.setattr(choice, "_has_compiler", lambda: False)
    backend, reason = choose_backend("auto", CUDA)
    assert backend == "scatter" and "C compiler" in reason
