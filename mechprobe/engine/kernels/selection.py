"""Timing the matmul kernels, and choosing among them by speed and by error against float64."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from mechprobe.engine.devices import CPU, has_bfloat16_matmul, has_float64
from mechprobe.engine.kernels.matmul import CHUNK_SIZES, Kernel, measure_matmul_seconds

TOLERANCE = 1e-4  # of a mean log-probability, and of a state relative to its norm
TOKEN_TOLERANCE = 5e-4  # of one token's log-probability
_SIMILAR_TIME = 1.15  # the ratio of times below which two kernels count as equally fast
_STOCK = Kernel("stock")


class KernelError(NamedTuple):
    """The worst errors against float64 matmuls."""

    token: float
    mean: float
    state: float

    @property
    def relative_to_tolerance(self) -> float:
        """At most 1 if the kernel is acceptable."""
        ratios = torch.tensor([self.token / TOKEN_TOLERANCE, self.mean / TOLERANCE, self.state / TOLERANCE], device=CPU)
        return float(ratios.nan_to_num(torch.inf).max())


@cache
def select_cpu_kernel(weight_shape: tuple[int, int], weight_dtype: torch.dtype) -> Kernel:
    """Return oneDNN unless the stock routine is clearly faster on a long pass, since oneDNN is faster on short ones."""
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return _STOCK
    weight = torch.ones(min(weight_shape[0], 768), min(weight_shape[1], 768), dtype=weight_dtype, device=CPU)
    x, onednn = torch.ones(128, weight.shape[1], device=CPU), Kernel("onednn")
    rounds = [
        [measure_matmul_seconds(kernel, x, weight, repeat_count=1) for kernel in (_STOCK, onednn)] for _ in range(12)
    ]
    stock_seconds, onednn_seconds = map(min, zip(*rounds, strict=True))
    return _STOCK if _SIMILAR_TIME * stock_seconds < onednn_seconds else onednn


def measure_kernels(weights: Sequence[Tensor], row_count: int) -> dict[Kernel, float]:
    """Return the seconds that each candidate takes for `weights`, in order of speed. The last one needs no test."""
    device = weights[0].device
    native = select_cpu_kernel(tuple(weights[0].shape), weights[0].dtype) if device == CPU else _STOCK
    candidates = [native]
    if has_bfloat16_matmul(device) and has_float64(device):  # without float64, errors cannot be measured
        chunk_sizes = [size for size in CHUNK_SIZES[1:] if size < max(weight.shape[1] for weight in weights)]
        for size in (CHUNK_SIZES[0], *chunk_sizes):
            candidates += [Kernel("two terms", size, size), Kernel("three terms", size, size)]
    seconds = dict.fromkeys(candidates, 0.0)
    for weight in weights:
        x = torch.ones(row_count, weight.shape[1], device=device)
        for kernel in candidates:
            seconds[kernel] += measure_matmul_seconds(kernel, x, weight, repeat_count=3)
    faster = [kernel for kernel in candidates if _SIMILAR_TIME * seconds[kernel] < seconds[native]]
    return {kernel: seconds[kernel] for kernel in (*sorted(faster, key=seconds.__getitem__), native)}


def select_exact_kernel(
    seconds: Mapping[Kernel, float], measure_error: Callable[[Kernel], KernelError]
) -> tuple[Kernel, dict[Kernel, KernelError]]:
    """Of the acceptable kernels that are about as fast as the fastest acceptable one, return the most exact.

    `seconds` is as from `measure_kernels`. Also returns the errors that were measured.
    """
    *candidates, native = seconds
    errors: dict[Kernel, KernelError] = {}
    acceptable: list[Kernel] = []
    for kernel in candidates:
        if acceptable and seconds[kernel] > _SIMILAR_TIME * seconds[acceptable[0]]:
            break
        errors[kernel] = measure_error(kernel)
        if errors[kernel].relative_to_tolerance <= 1:
            acceptable.append(kernel)
    errors[native] = measure_error(native)
    if not acceptable:
        return native, errors
    best = min(acceptable, key=lambda kernel: errors[kernel].relative_to_tolerance)
    longest_chunk = max(kernel.chunk_size for kernel in acceptable if kernel.name == best.name)
    return replace(best, few_rows_chunk_size=longest_chunk), errors
