"""The kernels for a linear map give what torch gives."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import hodsl
from hodsl.backends.linear import project
from hodsl.backends.numba import products


@pytest.fixture(autouse=True, params=["AVX512"])
def registers(request, monkeypatch):
    """Either setting runs on any processor, since LLVM splits vectors that are too wide."""
    monkeypatch.setattr(products, "_registers", lambda: products._REGISTERS[request.param])
    monkeypatch.setattr(products, "_LEAST_WORK", 1)
    for name in ("_multiplying", "_correlating"):
        monkeypatch.setattr(products, name, functools.cache(getattr(products, name).__wrapped__))


def whole(*shape, dtype=torch.float32):
    """Sums of these are exact in any order."""
    return torch.randint(-4, 5, shape).to(dtype)


@pytest.mark.parametrize("registers", products._REGISTERS, indirect=True)
@pytest.mark.parametrize(
    ("depths", "width", "dtype"),
    [((1,), 1, torch.float32), ((5, 1, 16), 83, torch.float32), ((131,), 7, torch.float64), ((3,), 37, torch.float64)],
)
def test_odd_widths_and_numbers_of_rows(depths, width, dtype):
    for rows in (1, 2, 7, 96, 97, 1001):
        sources = [whole(rows, depth, dtype=dtype) for depth in depths]
        matrix, bias, joined = (
            whole(sum(depths), width, dtype=dtype),
            whole(1, width, dtype=dtype),
            torch.cat(sources, 1),
        )
        assert torch.equal(result := products.multiply(sources, matrix, None), joined @ matrix)
        assert torch.equal(products.multiply(sources, matrix, bias), result + bias)
        assert_close(products.correlate(joined, result), (joined.T @ result, joined.sum(0)), rtol=0, atol=0)


LAYOUTS = {
    "transposed": lambda rows, width: whole(width, rows).T,
    "strided": lambda rows, width: whole(2 * rows, 3 * width)[::2, ::3],
    "unaligned": lambda rows, width: whole(rows * width + 1)[1:].view(rows, width),
    "expanded": lambda rows, width: whole(1, 1).expand(rows, width),
    "negated": lambda rows, width: torch.complex(whole(rows, width), whole(rows, width)).conj().imag,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_with_overlapping_and_unused_columns(layout):
    make = LAYOUTS[layout]
    weight, bias, *sources = leaves = [
        make(*shape).requires_grad_() for shape in ((16, 30), (1, 16), (50, 16), (50, 16))
    ]
    found = project(weight, bias, sources, (9, 2))
    expected = F.linear(sources[0], weight[:, 9:25], bias[0]) + F.linear(sources[1], weight[:, 2:18])
    assert "Project" in found.grad_fn.name()
    gradient = make(50, 16)
    assert_close(*((result, torch.autograd.grad(result, leaves, gradient)) for result in (found, expected)))


@pytest.mark.parametrize(("rows", "width"), [(13_000, 16), (13_000, 37)])
def test_the_number_of_threads_changes_no_bit(rows, width):
    source, matrix, before, found = torch.randn(rows, width), torch.randn(width, width), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            found.append((result := products.multiply([source], matrix, None), *products.correlate(result, source)))
    finally:
        torch.set_num_threads(before)
    assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)


def test_nan_stays_in_its_row():
    source = whole(20, 16)
    source[-1, -1] = torch.nan
    assert products.multiply([source], whole(16, 16), None).isnan().any(1).tolist() == [False] * 19 + [True]


@pytest.mark.parametrize(("trained", "calls"), [("weight", ["correlate"]), ("source", ["multiply"]), ("bias", [])])
def test_only_the_gradients_that_are_asked_for_are_computed(trained, calls, monkeypatch):
    tensors = {"weight": whole(16, 16), "bias": whole(1, 16), "source": whole(20, 16)}
    leaf = tensors[trained].requires_grad_()
    result = project(tensors["weight"], tensors["bias"], [tensors["source"]], (0,))
    made = []
    for name in ("multiply", "correlate"):
        kernel = getattr(products, name)
        monkeypatch.setattr(
            products, name, lambda *given, name=name, kernel=kernel: made.append(name) or kernel(*given)
        )
    expected = F.linear(tensors["source"], tensors["weight"], tensors["bias"][0])
    assert_close(torch.autograd.grad(result.sum(), leaf), torch.autograd.grad(expected.sum(), leaf))
    assert made == calls


def test_a_weight_that_is_converted_before_the_backward_pass_is_refused():
    weight = whole(16, 16).requires_grad_()
    result = project(weight, None, [whole(20, 16).requires_grad_()], (0,))
    weight.data = weight.data.double()
    with pytest.raises(hodsl.HodslError, match="converted"):
        result.sum().backward()
