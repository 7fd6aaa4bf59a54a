"""SparseTensor, MaskedTensor and torch.sparse operands."""

import itertools
from math import nan

import pytest
import torch

from hodsl import MaskedTensor, SparseTensor
from tests.small import close, entries, random_sparse, refusal, rule, sparse, tuples

INDICES = torch.tensor([[2, 0, 1], [0, 1, 1]])
MASK = torch.tensor([[[True, False], [False, False]], [[True, True], [True, True]]])


def test_a_sparse_tensor_keeps_what_it_is_given():
    values = torch.randn(3, 4, 2)
    X = SparseTensor(INDICES, values, shape=(3, 2))
    assert torch.equal(X.indices, INDICES) and X.values is values and X.shape == (3, 2)
    expected = torch.zeros(3, 2, 4, 2)
    expected[INDICES[0], INDICES[1]] = values
    close(X.to_dense(), expected)


def test_without_values_it_holds_one():
    A = SparseTensor(INDICES.int(), shape=(3, 2))
    assert A.values is None
    close(A.to_dense(), [[0, 1], [0, 1], [1, 0]])


def test_with_values_keeps_the_tuples():
    A = SparseTensor(INDICES, shape=(3, 2))
    assert entries(A.with_values(torch.arange(3))) == {(2, 0): 0, (0, 1): 1, (1, 1): 2}
    assert A.values is None
    assert "[3, *features]" in refusal(A.with_values, torch.ones(2))


def test_at_reads_zero_where_a_tuple_is_missing():
    values = torch.tensor([5.0, 6.0, 7.0], requires_grad=True)
    X = SparseTensor(INDICES, values, shape=(3, 2))
    found = X.at(torch.tensor([[1, 0, 2, 1], [1, 0, 0, 1]]))
    close(found, [7, 0, 5, 7])
    found.sum().backward()
    close(values.grad, [1, 0, 2])
    close(sparse({}).at(INDICES), [0, 0, 0])
    assert "out of range" in refusal(X.at, torch.tensor([[0], [2]]))


def test_to_changes_the_values_and_not_the_indices():
    X = random_sparse((3, 3), 2)
    assert (X.to(torch.float64).values.dtype, X.to(torch.float64).indices.dtype) == (torch.float64, torch.int64)
    assert X.to_masked().to(torch.float64).data.dtype == torch.float64
    assert X.with_values(None).to("cpu").values is None


def test_editing_indices_afterwards_changes_nothing():
    indices = INDICES.clone()
    A = SparseTensor(indices, shape=(3, 2))
    indices.fill_(99)
    A.indices.fill_(99)
    close(rule("h[j] = sum_i A[i,j]")(A=A), [1, 2])


@pytest.mark.parametrize(("reduce", "merged"), [("sum", 12), ("mean", 4), ("max", 8), ("min", 1), ("first", 3)])
def test_repeated_tuples_are_merged_where_they_first_occur(reduce, merged):
    indices, values = torch.tensor([[1, 0, 1, 1], [2, 0, 2, 2]]), torch.tensor([3.0, 5.0, 1.0, 8.0])
    X = SparseTensor(indices, values, shape=(3, 3), reduce=reduce)
    assert list(entries(X).items()) == [((1, 2), merged), ((0, 0), 5)]


def test_summing_repeats_without_values_counts_them():
    assert entries(sparse([(0, 1), (2, 2), (0, 1)], reduce="sum")) == {(0, 1): 2, (2, 2): 1}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"indices": torch.tensor([[0, 0], [1, 1]])}, "reduce="),
        ({"indices": torch.tensor([[0], [-1]])}, "-1 is out of range on axis 1"),
        ({"shape": (2, 2)}, "2 is out of range on axis 0"),
        ({"shape": (3, 2, 4)}, "leaves out the features"),
        ({"shape": 3}, "shape must"),
        ({"shape": (3, -2)}, "shape must"),
        ({"indices": INDICES.float()}, "integer tensor"),
        ({"indices": INDICES.t()}, "[3, 2]"),
        ({"indices": INDICES.tolist()}, "integer tensor"),
        ({"values": torch.ones(2, 3)}, "[2, 3]"),
        ({"values": torch.ones(3, device="meta")}, "meta"),
        ({"reduce": "add"}, "sum, mean, max, min, first"),
        ({"batch": torch.tensor([1, 0, 0])}, "sorted"),
        ({"batch": torch.tensor([0.0, 0.0, 0.0])}, "integers"),
        ({"batch": torch.tensor([0, 0, 0, 0])}, "[3, 2]"),
        ({"batch": [torch.tensor([0, 0, 1]), torch.tensor([0, 0])]}, "graph"),
    ],
)
def test_a_bad_sparse_tensor_is_refused(change, words):
    assert words in refusal(SparseTensor, **{"indices": INDICES, "shape": (3, 2)} | change)


def test_a_masked_tensor_hides_its_padding():
    data = torch.tensor([[[1, nan], [nan, nan]], [[2, 3], [4, 5]]], requires_grad=True)
    X = MaskedTensor(data, MASK)
    close(X.data, [[[1, 0], [0, 0]], [[2, 3], [4, 5]]])
    assert torch.equal(X.mask, MASK) and X.sizes.tolist() == [1, 2]
    assert entries(X.to_sparse()) == {(0, 0): 1, (1, 1): 2, (1, 2): 3, (2, 1): 4, (2, 2): 5}
    rule("y[] = sum_{i,j} X[i,j] ** 2")(X=X).sum().backward()
    close(data.grad, 2 * X.data)


def test_sizes_may_differ_by_axis_and_include_isolated_nodes():
    X = MaskedTensor(torch.ones(2, 2, 2), MASK, sizes=[torch.tensor([2, 2]), torch.tensor([1, 2])])
    assert X.to_sparse().shape == (4, 3)
    found = rule("h[i] = count_j X[i,j]")(X=X)
    close(found.data, [[1, 0], [2, 2]])
    assert found.mask.all()


def test_sparse_to_masked_and_back():
    X = sparse({(2, 1): 1.0, (0, 0): 2.0}, batch=torch.tensor([0, 1, 1]))
    masked = X.to_masked()
    close(masked.data, [[[2, 0], [0, 0]], [[0, 0], [1, 0]]])
    assert masked.sizes.tolist() == [1, 2] and int(masked.mask.sum()) == 2
    assert entries(masked.to_sparse()) == entries(X)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"mask": MASK.float()}, "boolean"),
        ({"mask": MASK[0, 0]}, "[graphs, n, ..., n]"),
        ({"data": torch.ones(2, 3, 2)}, "[2, 2, 2]"),
        ({"mask": torch.eye(2, dtype=torch.bool).expand(2, 2, 2)}, "sizes="),
        ({"sizes": torch.tensor([1, 1])}, "graph 1"),
        ({"sizes": torch.tensor([3, 2])}, "graph 0"),
        ({"sizes": torch.tensor([2])}, "2 integers"),
    ],
)
def test_a_bad_masked_tensor_is_refused(change, words):
    assert words in refusal(MaskedTensor, **{"data": torch.ones(2, 2, 2), "mask": MASK} | change)


STORAGES = {
    "sparse": lambda X: X,
    "masked": SparseTensor.to_masked,
    "plain": SparseTensor.to_dense,
    "coo": lambda X: X.to_dense().to_sparse(),
    "csr": lambda X: X.to_dense().to_sparse_csr(),
}


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize(("first", "second"), list(itertools.combinations_with_replacement(STORAGES, 2)))
def test_storages_mix_freely(first, second):
    A, B = random_sparse((3, 4)), random_sparse((4, 2))
    found = rule("H[i,j] = sum_k A[i,k] * B[k,j]")(A=STORAGES[first](A), B=STORAGES[second](B))
    kind = MaskedTensor if "masked" in (first, second) else torch.Tensor if first == second == "plain" else SparseTensor
    assert isinstance(found, kind)
    close(found.data[0] if kind is MaskedTensor else found.to_dense(), A.to_dense() @ B.to_dense())


def test_a_coo_tensor_may_have_features_repeats_and_gradients():
    values = torch.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], requires_grad=True)
    X = torch.sparse_coo_tensor([[1, 0, 1], [0, 1, 0]], values, (2, 2, 2), check_invariants=True)
    found = rule("H[i,j] = X[i,j] ** 2")(X=X)
    assert tuples(found) == [(0, 1), (1, 0)]
    close(found.values, [[9, 16], [36, 64]])
    found.values.sum().backward()
    close(values.grad, [[12, 16], [6, 8], [12, 16]])


@pytest.mark.parametrize(
    ("operand", "words"),
    [([[1.0]], "list"), (sparse([(0,)], (3,)), "2 indices"), (torch.ones(2, 2, dtype=torch.complex64), "complex")],
)
def test_a_bad_operand_is_refused(operand, words):
    assert words in refusal(rule("h[i] = sum_j X[i,j]"), X=operand)
