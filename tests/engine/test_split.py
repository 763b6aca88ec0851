"""Split matmuls, and choosing a kernel by its error. On a CPU, upcasting both sides stands in for tensor cores."""

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import tokens

import mechprobe as mp
from mechprobe.engine.devices import select_device
from mechprobe.engine.kernels import selection, split
from mechprobe.engine.kernels.matmul import Kernel, Matmul
from mechprobe.engine.kernels.selection import KernelError

TWO, TWO_SHORT, THREE, STOCK = (
    Kernel("two terms"),
    Kernel("two terms", 512, 512),
    Kernel("three terms"),
    Kernel("stock"),
)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(select_device())


@given(st.integers(0, 99), st.integers(-20, 20))
def test_three_terms_are_the_number_and_two_have_16_bits_of_it(seed, exponent):
    x = normal(5, 7, seed=seed) * 10.0**exponent
    assert torch.equal(split.split_terms(x, 3).double().sum(0), x.double())
    assert ((split.split_terms(x, 2).double().sum(0) - x).abs() <= 2**-16 * x.abs()).all()


@pytest.mark.parametrize("rows", [3, 300])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("kernel", "bound"), [(TWO, 1e-5), (TWO_SHORT, 1e-5), (THREE, 4e-6)])
def test_a_product_against_float64(rows, stored, kernel, bound):
    x, weight, bias = normal(1, rows, 5000), normal(40, 5000, seed=1).to(stored), normal(40, seed=2)
    linear, exact = Matmul(kernel), x.double() @ weight.double().T + bias
    linear(2 * x, weight, bias)  # the terms of an earlier input must not be used again
    assert (linear(x, weight, bias) - exact).norm() <= bound * exact.norm()
    assert (x.bfloat16().double() @ weight.double().T + bias - exact).norm() > 100 * bound * exact.norm()


H200, EXACT = KernelError(3.1e-4, 4e-5, 2e-5), KernelError(1e-4, 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("short_seconds", "errors", "expected"),
    [
        (3.0, [H200, EXACT, EXACT], TWO),
        (2.1, [H200, EXACT, EXACT], Kernel("two terms", 512, 4096)),
        (3.0, [H200._replace(token=6e-4), EXACT, H200], TWO_SHORT),
        (3.0, [H200._replace(mean=2e-4), H200._replace(state=2e-4), H200], THREE),
        (3.0, [H200._replace(token=float("nan"))] * 3, STOCK),
    ],
)
def test_the_most_exact_of_the_fast_acceptable_kernels_is_selected(short_seconds, errors, expected):
    seconds = {TWO: 2.0, TWO_SHORT: short_seconds, THREE: 4.0, STOCK: 10.0}
    by_kernel = dict(zip(seconds, [*errors, EXACT], strict=True))
    assert selection.select_exact_kernel(seconds, by_kernel.get)[0] == expected


def test_kernel_errors_are_measured_on_the_model(tmp_path):
    model = mp.load(tiny.build(tmp_path, dtype=torch.bfloat16), weights="half")
    kernel, errors = model.engine.select_exact_kernel({TWO: 1.0, THREE: 1.1, STOCK: 9.0}, [tokens(300)], "packed")
    assert kernel == THREE and 0 < 2 * errors[THREE].token < errors[TWO].token and errors[TWO].mean < errors[TWO].token
    model.engine.configure(kernel=kernel)
    tiny.assert_matches(model, tiny.oracle(tmp_path), [tokens(300), tokens(4, 1)], [[tokens(9, 2)]] * 2)
