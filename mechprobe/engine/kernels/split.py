"""Float32 matmuls on bfloat16 tensor cores, which are over ten times as fast as a GPU's float32 units.

A float32 number is the sum of three bfloat16 terms, and two give it to 16 bits. A bfloat16 weight is one term as it
stands. Products of terms are exact, and are summed in float32.
"""

import torch
from jaxtyping import BFloat16, Float
from torch import Tensor

FEW_ROWS = 256  # below this, reading the weights takes longer than multiplying by them


def split_terms(x: Float[Tensor, "row column"], term_count: int) -> BFloat16[Tensor, "term row column"]:
    """Return terms that sum to `x`, the largest first."""
    terms = x.new_empty((term_count, *x.shape), dtype=torch.bfloat16)
    terms[0] = x
    for index in range(1, term_count - 1):
        x = x - terms[index - 1]
        terms[index] = x
    torch.sub(x, terms[-2], out=terms[-1])
    return terms


def multiply_terms(terms: Tensor, weight: Tensor, chunk_size: int) -> Tensor:
    """Return `terms.sum(0) @ weight.T` in float32. Products below the size of the last term are omitted."""
    if weight.dtype == torch.bfloat16 and terms.shape[1] < FEW_ROWS:  # all terms share one read of the weight
        return _add_chunks(None, terms.flatten(0, 1), weight, chunk_size).unflatten(0, terms.shape[:2]).sum(0)
    weight_terms = weight[None] if weight.dtype == torch.bfloat16 else split_terms(weight, len(terms))
    total = None
    for order in range(len(terms) - 1, 0, -1):  # the smallest products first
        for weight_order, weight_term in enumerate(weight_terms[: order + 1]):
            total = _add_product(total, terms[order - weight_order], weight_term)
    return _add_chunks(total, terms[0], weight_terms[0], chunk_size)


def _add_chunks(total: Tensor | None, x: Tensor, weight: Tensor, chunk_size: int) -> Tensor:
    for x_chunk, weight_chunk in zip(x.split(chunk_size, 1), weight.split(chunk_size, 1), strict=True):
        total = _add_product(total, x_chunk, weight_chunk)
    assert total is not None
    return total


def _add_product(total: Tensor | None, x: Tensor, weight: Tensor) -> Tensor:
    if x.is_cpu:  # which has no such kernel, but gives its value
        product = x.float() @ weight.float().T
        return product if total is None else total.add_(product)
    if total is None:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return torch.addmm(total, x, weight.T, out_dtype=torch.float32, out=total)
