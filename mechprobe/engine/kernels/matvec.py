"""One row times a matrix on a CPU, which is bound by the bytes read."""

import logging
from collections.abc import Callable
from functools import cache
from math import gcd

import torch
from torch import Tensor

log = logging.getLogger("mechprobe")


def compute_threaded_matvec(x: Tensor, weight: Tensor) -> Tensor:
    """Return `F.linear(x, weight)` for an `x` with one row, as a batch. On AMD processors, MKL threads only that."""
    blocks = weight.unflatten(0, (gcd(len(weight), torch.get_num_threads()), -1))
    output = x.new_empty(*x.shape[:-1], len(weight))  # not a view, which autograd would forbid writing to
    torch.bmm(x.reshape(1, 1, -1).expand(len(blocks), 1, -1), blocks.mT, out=output.view(len(blocks), 1, -1))
    return output


def compute_matvec(x: Tensor, weight: Tensor) -> Tensor:
    """The same for a half-precision `weight`, upcast in registers. Requires `can_compile_matvec`."""
    return _compile_matvec()(x.reshape(-1).detach(), weight.detach()).view(*x.shape[:-1], -1)


def _multiply_and_sum(x: Tensor, weight: Tensor) -> Tensor:
    return (weight.float() * x).sum(-1)


@cache
def _compile_matvec() -> Callable[[Tensor, Tensor], Tensor]:
    return torch.compile(_multiply_and_sum, dynamic=True)


@cache
def can_compile_matvec() -> bool:
    """Return whether `torch.compile` works here and gives the right result. It needs a C++ compiler."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(shape, generator=generator, device="cpu") for shape in [(2048,), (4096, 2048)])
    try:
        error = compute_matvec(x, weight.bfloat16()) - weight.bfloat16().float() @ x
    except Exception as failure:  # the compiler stack has no common exception type
        log.info("torch.compile failed, so decoding uses the eager matmul: %.200s", failure)
        return False
    return bool(error.abs().max() < 1e-3)
