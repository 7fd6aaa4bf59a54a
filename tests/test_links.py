"""The link prediction example and the sampling benchmark run, small, on generated graphs."""

import re

import numpy as np
import torch

from benchmarks import sampling
from examples import links


def test_links_are_learnt(capsys):
    links.main(["--nodes", "1000", "--steps", "40", "--width", "8"])
    (first_loss, _), *_, (last_loss, area) = re.findall(r"loss (\S+)  held-out AUC (\S+)", capsys.readouterr().out)
    assert float(last_loss) < 0.7 * float(first_loss) and float(area) > 0.85


def test_a_folder_may_list_each_link_once_or_twice(tmp_path, capsys):
    edges, printed = links.random_links(100).numpy(), []
    for key, array in {"edges": edges, "edge_index": np.hstack([edges, edges[::-1]])}.items():
        np.savez(tmp_path / f"{tmp_path.name}.npz", **{key: array.astype(np.int8)})
        links.main([str(tmp_path), "--steps", "2", "--width", "8"])
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] and "step    2" in printed[0]


def test_ties_count_half():
    assert links.area_under_curve(torch.tensor([1.0, 3.0]), torch.tensor([1.0, 2.0])) == 0.625


def test_the_sampling_benchmark_agrees_with_its_peers(tmp_path, capsys):
    np.savez(tmp_path / "one.npz", num_nodes=4, edges=[[0, 1, 2], [1, 2, 3]])
    np.savez(tmp_path / "many.npz", num_nodes=[2, 2], num_edges=[2, 1], edge_index=[[0, 1, 0], [1, 0, 1]])
    sampling.main(["--graphs", "3", "--rounds", "1", "--scale", str(tmp_path / "one.npz"), str(tmp_path / "many.npz")])
    printed = capsys.readouterr().out
    assert all(row in printed for row in ("| SciPy |", "| 4 nodes | 2 | 14 |", "| 2 graphs | 3 | 7 |"))
