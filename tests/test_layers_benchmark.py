"""The layer benchmark runs, and refuses a contender that computes something else."""

import numpy as np
import pytest
import torch

from benchmarks import layers
from benchmarks.layer_cases import CASES, Setting
from benchmarks.layer_graphs import generated_molecules
from benchmarks.layer_steps import make_steps

SMALL = ["--widths", "4", "--rounds", "1", "--no-memory", "--peers", "plain", "pygho", "einsum", "pyg"]


@pytest.mark.parametrize("mode", [[], ["--inference"]], ids=["training", "inference"])
def test_every_layer_agrees_with_its_peers(capsys, mode):
    layers.main(["--layers", "all", "--graphs", "2", *SMALL, *mode])
    printed = capsys.readouterr().out
    assert [name for name in CASES if f"| {name} | 4 |" not in printed] == []
    assert "Geometric mean" in printed


def test_one_graph_from_a_folder_and_a_case_that_is_too_large(capsys, tmp_path):
    (tmp_path / "facebook").mkdir()
    np.savez(tmp_path / "facebook/facebook.npz", edges=np.array([[0, 0, 1], [1, 2, 2]], np.int16), num_nodes=1000)
    layers.main([str(tmp_path), "--data", "facebook", "--layers", "ngnn", "edge-transformer", *SMALL])
    printed = capsys.readouterr().out
    assert "| ngnn | 4 |" in printed
    assert "Left out: edge-transformer" in printed


def test_disagreement_is_refused():
    workload = CASES["ngnn"](Setting(generated_molecules(2), 4, torch.device("cpu"), 1e9))
    workload.layer.register_forward_hook(lambda layer, inputs, H: H.with_values(1.01 * H.values))
    with pytest.raises(AssertionError, match="hodsl disagrees with plain"):
        make_steps(workload, ["plain"], training=True)
